"""A learned gain and offset for each image. A denoiser's normalisation hides both from it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STATISTICS, _HIDDEN = 12, 64
_MAX_LOG_GAIN = 3.0


def _statistics(images: Tensor) -> Tensor:
    """Level, spread and fine detail, scaled to be about 0 +- 1 for ordinary photos."""
    small = F.interpolate(images, (32, 32), mode="bilinear", antialias=True)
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

    def forward(self, images: Tensor) -> Tensor:
        hidden = F.relu(F.linear(_statistics(images), self.hidden, self.bias))
        log_gain, offset = F.linear(hidden, self.out)[:, :, None, None, None].unbind(1)
        gain = torch.exp(_MAX_LOG_GAIN * torch.tanh(log_gain / _MAX_LOG_GAIN))
        means = images.mean((2, 3), keepdim=True)
        return images + (gain - 1) * (images - means) + 0.1 * offset
