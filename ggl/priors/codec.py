"""Between images in [0, 1] and the space in which the prior works."""

from collections.abc import Callable

from torch import Tensor, nn

from ggl.nets.vae import VAE

Draw = Callable[[Tensor], Tensor]


class PixelCodec(nn.Module):
    lossless = True
    scale = 1  # image pixels to a side of one state cell

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        self.is_grey = channels == 1

    def encode(self, images: Tensor, noise: Draw | None = None) -> Tensor:
        return 2 * (images.mean(1, keepdim=True) if self.is_grey else images) - 1

    def decode(self, x: Tensor) -> Tensor:
        return (x.expand(-1, 3, -1, -1) + 1) / 2


class LatentCodec(nn.Module):
    lossless = False

    def __init__(self, vae: VAE) -> None:
        super().__init__()
        self.vae = vae
        self.scale = 2 ** (len(vae.config.widths) - 1)

    def encode(self, images: Tensor, noise: Draw | None = None) -> Tensor:
        """A sample of the posterior, or its mean when there is no `noise`."""
        mean, std = self.vae.encode(2 * images - 1)
        return self.vae.config.scaling_factor * (mean + std * noise(mean) if noise else mean)

    def decode(self, x: Tensor) -> Tensor:
        return (self.vae.decode(x / self.vae.config.scaling_factor) + 1) / 2
