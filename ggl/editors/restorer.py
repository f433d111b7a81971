"""A stand-alone restoration network. It loads no prior, and works at the image's own size."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggl.editors.configs import RestorerConfig
from ggl.editors.editor import Context, Editor
from ggl.editors.tiling import Side
from ggl.nets.restorer import MULTIPLE, RestorerNet
from ggl.runtime.compiling import Compiler
from ggl.runtime.tracing import ceil_div, larger, smaller

_WIDEST, _OVERLAPS = 2, 7  # a tile is up to twice --tile wide, and shares a seventh of --tile


class Restorer(Editor):
    def __init__(self, config: RestorerConfig, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.restorer = RestorerNet(seed)
        self.run: Callable[..., Tensor] = self.restorer.__call__

    def forward(self, images: Tensor, context: Context) -> Tensor:
        return self.run(images, context.whole_of(images).thumbnail, self.dtype)

    def tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """As few tiles as may be, and no wider than needed: what they share is edited twice."""
        shared, widest = self.overlap(0), MULTIPLE * ceil_div(_WIDEST * self.config.tile, MULTIPLE)

        def fitted(length: int) -> int:
            tiles = Side(larger(length, widest), widest, shared).tiles
            side = MULTIPLE * ceil_div(length + (tiles - 1) * shared, tiles * MULTIPLE)
            return smaller(length, side)

        return fitted(height), fitted(width)

    def overlap(self, side: int) -> int:
        return self.config.tile // _OVERLAPS

    def compile_networks(self, compiler: Compiler) -> None:
        self.run = compiler(self.restorer.forward)
