"""Where tiles go along one side of an image, and how they fade into each other.

The arithmetic is on whole numbers, with no branch, so that it exports for any size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ggl.runtime.tracing import ceil_div, larger


class Side(NamedTuple):
    length: int  # at least a tile
    tile: int
    overlap: int  # the least that a tile shares with its neighbour

    @property
    def tiles(self) -> int:
        return 1 + ceil_div(self.length - self.tile, larger(1, self.tile - self.overlap))

    def start[Index: (int, Tensor)](self, index: Index) -> Index:
        return index * (self.length - self.tile) // larger(1, self.tiles - 1)

    def fades(self) -> Tensor:
        """Each tile's weights, [tiles, tile]. At every pixel they add up to 1."""
        within = torch.arange(self.tile)
        from_edge = torch.minimum(within, self.tile - 1 - within) + 0.5
        fade = (math.pi / 2 * (from_edge / self.overlap).clamp(max=1)).sin() ** 2
        places = self.start(torch.arange(self.tiles))[:, None] + within
        total = torch.zeros(self.length).scatter_add(
            0, places.flatten(), fade.expand_as(places).flatten()
        )
        return fade / total[places]
