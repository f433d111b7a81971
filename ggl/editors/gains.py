"""A few learned dials for each image, set from its statistics.

Gain and offset come before the denoiser, whose normalisation hides both from it. The focus comes
after: rewards can set five dials long before they can teach a network the same thing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.data.filters import THUMBNAIL, blurred, resized
from ggl.nets.fine_detail import FineDetail
from ggl.nets.restorer import Lens

_STATISTICS, _HIDDEN = 12, 64
_MAX_LOG_GAIN = 3.0
_BLURS = (0.6, 1.2, 2.4)  # in pixels
_FOCUS_RANGES = (1.0, 0.5, 1.0, 2.0, 4.0)  # undoing, then each of `details`; blur spares the coarse


def details(images: Tensor) -> list[Tensor]:
    """The colour, and three bands of detail from coarse to fine."""
    fine, middle, coarse = (blurred(images, sigma) for sigma in _BLURS)
    centred = images - images.mean((2, 3), keepdim=True)
    return [centred - centred.mean(1, keepdim=True), middle - coarse, fine - middle, images - fine]


def _statistics(images: Tensor) -> Tensor:
    """Level, spread and fine detail, scaled to be about 0 +- 1 for ordinary photos."""
    small = resized(images, THUMBNAIL)
    low, high = small.flatten(1).aminmax(dim=1)
    spreads = [*small.std((2, 3)).unbind(1), (high - low) / 4]
    for x in (small, F.avg_pool2d(small, 2)):
        spreads.append(
            4 * (x.diff(dim=2).abs().mean((1, 2, 3)) + x.diff().abs().mean((1, 2, 3))) / 2
        )
    levels = [*(small.mean((2, 3)) - 0.5).unbind(1), low, high - 1, small.std(1).mean((1, 2))]
    return torch.cat([(5 * torch.stack(spreads, 1) + 0.02).log(), 4 * torch.stack(levels, 1)], 1)


class Tone(nn.Module):
    """Starts as the identity."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.hidden = nn.Parameter(0.3 * torch.randn(_HIDDEN, _STATISTICS, generator=generator))
        self.bias = nn.Parameter(-torch.rand(_HIDDEN, generator=generator))
        self.out = nn.Parameter(torch.zeros(2, _HIDDEN))
        self.focus: nn.Parameter | None = None
        self.fine: FineDetail | None = None
        self.lens: Lens | None = None

    def add_focus(self) -> None:
        if self.focus is None:
            self.focus = nn.Parameter(torch.zeros(len(_FOCUS_RANGES), _HIDDEN))

    def _dials(self, images: Tensor, weight: Tensor) -> Tensor:
        hidden = F.relu(F.linear(_statistics(images), self.hidden, self.bias))
        return F.linear(hidden, weight).T[:, :, None, None, None]

    def refocused(self, images: Tensor, before: Tensor, change: Tensor) -> Tensor:
        """The denoiser's `change` to `before`, partly undone, and with colour and detail reset."""
        if self.focus is None:
            return change
        undo, *gains = self._dials(
            images, self.focus * self.focus.new_tensor(_FOCUS_RANGES)[:, None]
        )
        change = change * (1 - undo.tanh())
        return change + sum(g * d for g, d in zip(gains, details(before + change), strict=True))

    def forward(self, images: Tensor) -> Tensor:
        log_gain, offset = self._dials(images, self.out)
        gain = torch.exp(_MAX_LOG_GAIN * torch.tanh(log_gain / _MAX_LOG_GAIN))
        means = images.mean((2, 3), keepdim=True)
        return images + (gain - 1) * (images - means) + 0.1 * offset
