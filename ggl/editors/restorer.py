"""A stand-alone restoration network. It loads no prior, and works at the image's own size."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggl.editors.configs import RestorerConfig
from ggl.editors.editor import Context, Editor
from ggl.nets.restorer import RestorerNet
from ggl.runtime.compiling import Compiler

_STRETCH = 1.5


class Restorer(Editor):
    def __init__(self, config: RestorerConfig, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.restorer = RestorerNet(seed)
        self.run: Callable[..., Tensor] = self.restorer.__call__

    def forward(self, images: Tensor, context: Context) -> Tensor:
        return self.run(images, context.whole_of(images).thumbnail, self.dtype)

    def tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """A side a little over a tile stays whole, since two tiles would nearly double the work."""
        tile = self.config.tile
        height, width = (side if side <= _STRETCH * tile else tile for side in (height, width))
        return height, width

    def compile_networks(self, compiler: Compiler) -> None:
        self.run = compiler(self.restorer.forward)
