"""The paper's editor: add noise, then sample it away (SDEdit; Meng et al., 2022)."""

from torch import Tensor

from ggl.data.filters import resized
from ggl.editors.diffusion import DiffusionEditor, Start
from ggl.editors.editor import Context


class SDEdit(DiffusionEditor):
    def encode(self, images: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        x0 = self.prior.codec.encode(images, context.noise)
        return self.prior.schedule.noised(x0, self.times[0]).sample(context.noise(x0)), x0

    def decode(self, x: Tensor, start: Start) -> Tensor:
        return resized(self.run_decoder(x), start.images.shape[2:])
