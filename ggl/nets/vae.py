"""Stable Diffusion's autoencoder."""

import torch
from torch import Tensor, nn

from ggl.nets.attention import PixelAttention
from ggl.nets.blocks import Conv3x3, Downsample, ResnetBlock, Stage, Upsample, stage_list
from ggl.nets.config import VAEConfig
from ggl.ops.group_norm import group_norm_silu

EPS = 1e-6


class Middle(Stage):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.resnets.extend(ResnetBlock(width, width, groups, EPS) for _ in range(2))
        self.attentions.append(PixelAttention(width, 1, groups, EPS))

    def forward(self, x: Tensor) -> Tensor:
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class Level(Stage):
    def __init__(self, inputs: int, outputs: int, layers: int, groups: int) -> None:
        super().__init__()
        for width in [inputs] + [outputs] * (layers - 1):
            self.resnets.append(ResnetBlock(width, outputs, groups, EPS))

    def forward(self, x: Tensor) -> Tensor:
        for layer in (*self.resnets, *self.downsamplers, *self.upsamplers):
            x = layer(x)
        return x


def levels(widths: tuple[int, ...], layers: int, groups: int) -> list[Stage]:
    pairs = zip((widths[0], *widths[:-1]), widths, strict=True)
    return stage_list([Level(inputs, outputs, layers, groups) for inputs, outputs in pairs])


class Encoder(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv_in = Conv3x3(3, widths[0])
        self.down_blocks = levels(widths, config.layers, config.groups)
        for level, width in zip(self.down_blocks, widths[:-1], strict=False):
            level.downsamplers.append(Downsample(width, padding=0))
        self.mid_block = Middle(widths[-1], config.groups)
        self.conv_norm_out = nn.GroupNorm(config.groups, widths[-1], EPS)
        self.conv_out = Conv3x3(widths[-1], 2 * config.latent_channels)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.conv_in, *self.down_blocks, self.mid_block):
            x = layer(x)
        return self.conv_out(group_norm_silu(x, self.conv_norm_out))


class Decoder(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        widths = config.widths[::-1]
        self.conv_in = Conv3x3(config.latent_channels, widths[0])
        self.mid_block = Middle(widths[0], config.groups)
        self.up_blocks = levels(widths, config.layers + 1, config.groups)
        for level, width in zip(self.up_blocks, widths[:-1], strict=False):
            level.upsamplers.append(Upsample(width))
        self.conv_norm_out = nn.GroupNorm(config.groups, widths[-1], EPS)
        self.conv_out = Conv3x3(widths[-1], 3)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.conv_in, self.mid_block, *self.up_blocks):
            x = layer(x)
        return self.conv_out(group_norm_silu(x, self.conv_norm_out))


class VAE(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.quant_conv = nn.Conv2d(2 * config.latent_channels, 2 * config.latent_channels, 1)
        self.post_quant_conv = nn.Conv2d(config.latent_channels, config.latent_channels, 1)

    def _as_input(self, x: Tensor) -> Tensor:
        return x.to(self.quant_conv.weight.dtype).contiguous(memory_format=torch.channels_last)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and standard deviation, for pixels in [-1, 1]."""
        moments = self.quant_conv(self.encoder(self._as_input(x))).to(x.dtype)
        mean, log_variance = moments.chunk(2, dim=1)
        return mean, torch.exp(0.5 * log_variance.clamp(-30, 20))

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(self._as_input(z))).to(z.dtype)
