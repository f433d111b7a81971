"""The detail that is too fine for a prior that works on shrunken tiles.

It may be texture, to keep, or noise, to drop. A small network decides pixel by pixel, and sharpens
what the prior drew.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_INPUTS, _WIDTH = 40, 48


def _energy(x: Tensor) -> Tensor:
    """Log mean magnitude, nearby and over the whole tile: [B, 2, H / 2, W / 2], about 0 +- 1."""
    nearby = F.avg_pool2d(x.detach().abs().mean(1, keepdim=True), 6, 2, 2, count_include_pad=False)
    overall = nearby.mean((2, 3), keepdim=True).expand_as(nearby)
    return (torch.cat([nearby, overall], 1) + 0.002).log() + 4


class FineDetail(nn.Module):
    def __init__(self, generator: torch.Generator | None = None) -> None:
        super().__init__()

        def kernel(inputs: int) -> nn.Parameter:
            draws = torch.randn(_WIDTH, inputs, 3, 3, generator=generator)
            return nn.Parameter(draws / (9 * inputs) ** 0.5)

        self.first, self.second = kernel(_INPUTS), kernel(_WIDTH)
        self.bias = nn.Parameter(torch.zeros(2, _WIDTH))
        self.out = nn.Parameter(torch.zeros(16, _WIDTH, 3, 3))

    def forward(self, before: Tensor, after: Tensor, fine: Tensor) -> Tensor:
        """`before` and `after` are the prior's input and output, enlarged to the tile's size.

        `fine` is what shrinking took from the tile. Returns the finished tile.
        """
        edges = after - F.avg_pool2d(after, 5, 1, 2, count_include_pad=False)
        pixels = F.pixel_unshuffle(torch.cat([4 * fine, 2 * after - 1, 16 * edges], 1), 2)
        h = torch.cat([pixels, _energy(fine), _energy(after - before)], 1)
        h = F.silu(F.conv2d(h, self.first, self.bias[0], padding=1))
        h = h + F.silu(F.conv2d(h, self.second, self.bias[1], padding=1))
        out = F.pixel_shuffle(F.conv2d(h, self.out, padding=1), 2)
        return after + out[:, :1].sigmoid() * fine + 0.02 * out[:, 1:]
