"""The one-pass denoiser: add no noise, and let the prior take the damage for noise."""

from torch import Tensor

from ggl.data.filters import resized
from ggl.editors.configs import DenoiseConfig
from ggl.editors.diffusion import DiffusionEditor, Start
from ggl.editors.editor import Context
from ggl.editors.gains import Gains
from ggl.nets.fine_detail import FineDetail
from ggl.priors.loading import Prior


class Denoise(DiffusionEditor):
    def encode(self, images: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        x0 = self.prior.codec.encode(images)
        return self.prior.schedule.noised(x0, self.times[0]).mean, x0

    def change(self, x: Tensor, start: Start) -> Tensor:
        """What the prior did to the image, at the prior's size."""
        change = self.run_decoder(x) - self.run_decoder(start.x0)
        if self.gains:
            return self.gains.adjust(resized(start.images, change.shape[2:]), change, start.whole)
        return change

    def decode(self, x: Tensor, start: Start) -> Tensor:
        # Only the difference is applied, so neither the VAE nor the prior's size costs detail.
        return start.images + resized(self.change(x, start), start.images.shape[2:])


class FineDenoise(Denoise):
    """For tiles that are shrunk for the prior: a small network mends what shrinking hid from it."""

    def __init__(
        self, config: DenoiseConfig, prior: Prior, gains: Gains | None, fine_detail: FineDetail
    ) -> None:
        super().__init__(config, prior, gains)
        self.fine_detail = fine_detail

    def decode(self, x: Tensor, start: Start) -> Tensor:
        change, size = self.change(x, start), start.images.shape[2:]
        small = resized(start.images, change.shape[2:])
        before, after = resized(small, size), resized(small + change, size)
        return self.fine_detail(before, after, start.images - before)
