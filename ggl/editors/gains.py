"""Gains that a small network sets for each image, from its statistics (--tone).

Exposure gains act before the denoiser, whose normalisation layers hide contrast and level from it.
Detail gains act after it: rewards can set five numbers long before they can teach a UNet.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.data.filters import blurred
from ggl.editors.editor import Whole

_STATISTICS, _HIDDEN = 12, 64
_MAX_LOG_GAIN = 3.0
_BLURS = (0.6, 1.2, 2.4)  # in pixels
_DETAIL_RANGES = (1.0, 0.5, 1.0, 2.0, 4.0)  # for undoing the change, then for each of `details`


def details(images: Tensor) -> list[Tensor]:
    """The colour, and three bands of detail from coarse to fine."""
    fine, middle, coarse = (blurred(images, sigma) for sigma in _BLURS)
    centred = images - images.mean((2, 3), keepdim=True)
    return [centred - centred.mean(1, keepdim=True), middle - coarse, fine - middle, images - fine]


def _statistics(small: Tensor) -> Tensor:
    """[B, 12]: a thumbnail's level, spread and detail, about 0 +- 1 for ordinary photos."""
    low, high = small.flatten(1).aminmax(dim=1)
    spreads = [*small.std((2, 3)).unbind(1), (high - low) / 4]
    for x in (small, F.avg_pool2d(small, 2)):
        spreads.append(
            4 * (x.diff(dim=2).abs().mean((1, 2, 3)) + x.diff().abs().mean((1, 2, 3))) / 2
        )
    levels = [*(small.mean((2, 3)) - 0.5).unbind(1), low, high - 1, small.std(1).mean((1, 2))]
    return torch.cat([(5 * torch.stack(spreads, 1) + 0.02).log(), 4 * torch.stack(levels, 1)], 1)


class Gains(nn.Module):
    """Starts as the identity."""

    def __init__(self, source: torch.Generator | None = None, detail: bool = False) -> None:
        super().__init__()
        self.hidden = nn.Parameter(0.3 * torch.randn(_HIDDEN, _STATISTICS, generator=source))
        self.bias = nn.Parameter(-torch.rand(_HIDDEN, generator=source))
        self.exposure = nn.Parameter(torch.zeros(2, _HIDDEN))
        self.detail = nn.Parameter(torch.zeros(len(_DETAIL_RANGES), _HIDDEN)) if detail else None

    def _gains(self, whole: Whole, weight: Tensor) -> Tensor:
        """[gains, B, 1, 1, 1]"""
        hidden = F.relu(F.linear(_statistics(whole.thumbnail), self.hidden, self.bias))
        return F.linear(hidden, weight).T[:, :, None, None, None]

    def expose(self, images: Tensor, whole: Whole) -> Tensor:
        """Scale the contrast about the whole image's mean, and shift the level."""
        log_gain, offset = self._gains(whole, self.exposure)
        gain = torch.exp(_MAX_LOG_GAIN * torch.tanh(log_gain / _MAX_LOG_GAIN))
        return images + (gain - 1) * (images - whole.mean) + 0.1 * offset

    def adjust(self, before: Tensor, change: Tensor, whole: Whole) -> Tensor:
        """The denoiser's `change` to `before`, partly undone, with colour and detail rescaled."""
        if self.detail is None:
            return change
        ranges = self.detail.new_tensor(_DETAIL_RANGES)[:, None]
        undo, *gains = self._gains(whole, self.detail * ranges)
        change = change * (1 - undo.tanh())
        return change + sum(g * d for g, d in zip(gains, details(before + change), strict=True))
