"""PPO's probability ratios, and what a round logs about them."""

import torch
from torch import Tensor

from ggl.runtime import distributed
from ggl.training.objective import Metrics


class Ratios:
    def __init__(self, clip: float) -> None:
        self.clip = clip
        self.gaps: list[Tensor] = []  # log-ratios of the first epoch, which only rounding moves
        self.log_ratios: list[Tensor] = []  # of the later epochs

    def measure(self, log_prob: Tensor, old_log_prob: Tensor, epoch: int) -> Tensor:
        """The ratio. In the first epoch, `old_log_prob` is overwritten with the replay's value.

        The weights haven't moved by then, and rounding must not trip a clip as narrow as 1e-4.
        """
        measured = self.gaps if epoch == 0 else self.log_ratios
        measured.append((log_prob.detach() - old_log_prob).cpu())
        if epoch == 0:
            old_log_prob.copy_(log_prob.detach())
        return (log_prob - old_log_prob).exp()

    def metrics(self) -> Metrics:
        gaps, log_ratios = (
            torch.cat([x for own in distributed.gathered(each) for x in own])
            for each in (self.gaps, self.log_ratios)
        )
        return {
            "ratio": float(log_ratios.exp().mean()),
            "clip_fraction": float((log_ratios.expm1().abs() > self.clip).float().mean()),
            "kl": float(0.5 * log_ratios.square().mean()),
            "replay_gap": float(gaps.expm1().abs().max()),
        }
