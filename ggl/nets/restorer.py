"""A small U-Net that restores a photo at its own size.

It reads and writes the bands of a Laplacian pyramid. Each band is divided by its energy, so that
faint or blurred detail reaches the network as strong as any other.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.data.filters import padded, resized
from ggl.nets.blocks import Conv3x3
from ggl.runtime.tracing import ceil_div

_WIDTHS = (32, 64, 96, 128)  # at 1/2 to 1/16 of the image's size
_CONTEXT = 64
_LARGEST_INPUT = 16  # in spreads from the mean
# Features set the gains that multiply them, so a fine pattern would grow without limit.
# Those of photos stay well below these.
_LARGEST_FEATURE, _LARGEST_CONTEXT = 64, 16
_CONDITIONED_LEVEL = 2
MULTIPLE = 2 ** len(_WIDTHS)


def _conv(inputs: int, outputs: int, side: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, padding=side // 2)


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _packed(x: Tensor) -> Tensor:
    return F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Conv3x3(width, width), Conv3x3(width, width)
        self.film = _zeroed(nn.Linear(_CONTEXT, 2 * width))
        self.first.weight.data *= 2  # keeps the variance through the activation

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        gain, offset = self.film(context)[..., None, None].chunk(2, 1)
        reuses = not torch.is_grad_enabled()  # a backward pass would need copies
        inner = F.silu(torch.addcmul(offset, self.first(h), 1 + gain), reuses)
        return F.hardtanh(self.second(inner).add_(h), -_LARGEST_FEATURE, _LARGEST_FEATURE, reuses)


class RestorerNet(nn.Module):
    """Starts as the identity. If `conditioned`, it also takes another editor's change."""

    def __init__(self, seed: int = 0, conditioned: bool = False) -> None:
        super().__init__()
        each, widths = nn.ModuleList, list(enumerate(_WIDTHS))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.context = nn.Linear(6 + 3 * len(_WIDTHS), _CONTEXT)
            self.read = each(_conv(24, width, 1 if level else 3) for level, width in widths)
            if conditioned:
                self.condition = _zeroed(_conv(12, _WIDTHS[_CONDITIONED_LEVEL], 3))
            self.shrink = each(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(_WIDTHS))
            self.down = each(map(_Block, _WIDTHS))
            self.summarise = each(nn.Linear(width, _CONTEXT) for width in _WIDTHS)
            self.middle = _Block(_WIDTHS[-1])
            self.enlarge = each(_conv(b, a, 1) for a, b in pairwise(_WIDTHS))
            self.up = each(map(_Block, _WIDTHS))
            self.write = each(_zeroed(_conv(w, 16, 3 if level < 2 else 1)) for level, w in widths)
            self.exposure = _zeroed(nn.Linear(_CONTEXT, 2))
            self.amount = _zeroed(nn.Linear(_CONTEXT, 1))  # one number can leave a tile alone
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _network(
        self, inputs: list[Tensor], statistics: Tensor, condition: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """What to add at each level, coarsest first; and each tile's gain, offset and amount."""
        context = F.silu(self.context(statistics))
        skips: list[Tensor] = []
        for level, x in enumerate(inputs):
            h = self.read[level](_packed(x))
            if level:
                h = h + self.shrink[level - 1](skips[-1])
            if level == _CONDITIONED_LEVEL and condition is not None:
                h = h + self.condition(_packed(resized(condition, x.shape[2:])))
            skips.append(self.down[level](h, context))
            context = context + 0.5 * F.silu(self.summarise[level](skips[-1].abs().mean((2, 3))))
            context = context.clamp(max=_LARGEST_CONTEXT)
        h, outputs = self.middle(skips.pop(), context), []
        for level in reversed(range(len(inputs))):
            if level < len(skips):
                h = F.interpolate(self.enlarge[level](h), scale_factor=2, mode="bilinear")
                h = h + skips[level]
            h = self.up[level](h, context)
            outputs.append(F.pixel_shuffle(self.write[level](h), 2).float())
        return outputs, torch.cat([self.exposure(context), self.amount(context)], 1).float()

    def forward(
        self, tiles: Tensor, thumbnails: Tensor, dtype: torch.dtype, change: Tensor | None = None
    ) -> Tensor:
        """Restore `tiles` [B, 3, H, W], given thumbnails of the photos that they come from."""
        height, width = tiles.shape[2:]
        mean = thumbnails.mean((2, 3), keepdim=True)
        spread = (thumbnails - mean).square().mean((1, 2, 3), keepdim=True).sqrt() + 0.005
        # A fine pattern vanishes from a thumbnail, and would be divided by almost nothing.
        spread = spread.maximum((tiles - mean).abs().amax((1, 2, 3), keepdim=True) / _LARGEST_INPUT)
        shape = [MULTIPLE * ceil_div(side, MULTIPLE) for side in (height, width)]
        levels = [padded((tiles - mean) / spread, shape)]
        for _ in _WIDTHS:
            levels.append(resized(levels[-1], [side // 2 for side in levels[-1].shape[2:]]))
        bands = [fine - resized(coarse, fine.shape[2:]) for fine, coarse in pairwise(levels)]
        energies = [band.abs().mean((2, 3), keepdim=True) + 0.002 / spread for band in bands]
        bands = [0.6 * b / x.mean(1, keepdim=True) for b, x in zip(bands, energies, strict=True)]
        scales = torch.cat([spread.expand_as(mean), *energies], 1)
        statistics = torch.cat([4 * mean - 2, scales.log() + 2], 1).flatten(1)
        inputs = [torch.cat(pair, 1) for pair in zip(levels, bands, strict=False)]
        with torch.autocast(tiles.device.type, dtype, enabled=dtype != torch.float32):
            condition = None if change is None else 30 * change
            outputs, scalars = self._network(inputs, statistics, condition)
        added = 2 * outputs[0][:, :3]  # the coarsest level has the most to move
        for output, band in zip(outputs, reversed(bands), strict=True):
            added = resized(added, band.shape[2:]) + output[:, :3] + output[:, 3:] * band
        gain, offset, amount = scalars[..., None, None].chunk(3, 1)
        added = (added + gain * levels[0] + offset)[..., :height, :width]
        return tiles + 0.1 * amount.sigmoid() * added
