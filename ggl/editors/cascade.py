"""The one-pass denoiser on a shrunken tile, then a restorer that is conditioned on its change."""

from torch import Tensor

from ggl.editors.configs import CascadeConfig
from ggl.editors.denoise import Denoise
from ggl.editors.diffusion import Start
from ggl.editors.editor import Context
from ggl.editors.gains import Gains
from ggl.nets.restorer import RestorerNet
from ggl.priors.loading import Prior
from ggl.runtime.tracing import larger, smaller

PRIOR_FROM = 0.9  # of training; the restorer needs many samples, and the prior makes each slow


class Cascade(Denoise):
    def __init__(self, config: CascadeConfig, prior: Prior, gains: Gains | None, seed: int) -> None:
        super().__init__(config, prior, gains)
        self.restorer = RestorerNet(seed, conditioned=True)

    def forward(self, images: Tensor, context: Context) -> Tensor:
        if context.progress < PRIOR_FROM and next(self.restorer.parameters()).requires_grad:
            thumbnails = context.whole_of(images).thumbnail
            return self.restorer(self.expose(images, context), thumbnails, self.prior.dtype)
        return super().forward(images, context)

    def decode(self, x: Tensor, start: Start) -> Tensor:
        change = self.change(x, start)
        return self.restorer(start.images, start.whole.thumbnail, self.prior.dtype, change)

    def tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Smaller for a small image, since the restorer would take wide padding for blur."""
        side = smaller(self.config.tile, larger(self.config.size, smaller(height, width)))
        return side, side
