"""What PPO is paid for."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ggl.errors import UserError

LIMIT = 10.0
LPIPS_SCALE = 6.0  # the paper's, to bring LPIPS to the size of a logit change


def class_score(kind: str, logits: Tensor, labels: Tensor) -> Tensor:
    column = labels[:, None]
    if kind == "margin":
        return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)
    scores = {"logit": logits, "log-prob": logits.log_softmax(1), "probability": logits.softmax(1)}
    return scores[kind].gather(1, column)[:, 0]


def load_lpips(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Perceptual distance between images in [0, 1]."""
    import lpips

    try:
        with warnings.catch_warnings(action="ignore"):  # it calls torchvision the old way
            network = lpips.LPIPS(net="alex", verbose=False).to(device)
    except OSError as error:
        raise UserError(
            "can't download AlexNet for LPIPS; copy torchvision's file into "
            f"{torch.hub.get_dir()}/checkpoints, or pass --lpips-weight 0"
        ) from error
    return lambda a, b: network(a, b, normalize=True).flatten()


class Reward:
    """The rise in the true class's score, less a penalty for drifting from the input."""

    def __init__(
        self,
        kind: str,
        classifier: Callable[[Tensor], Tensor],
        lpips_weight: float,
        device: torch.device,
    ) -> None:
        self.kind, self.classifier, self.lpips_weight = kind, classifier, lpips_weight
        self.lpips = load_lpips(device) if lpips_weight else None

    @torch.no_grad()
    def __call__(self, edited: Tensor, originals: Tensor, labels: Tensor) -> Tensor:
        after = class_score(self.kind, self.classifier(edited), labels)
        reward = after - class_score(self.kind, self.classifier(originals), labels)
        if self.lpips:
            reward = reward - self.lpips_weight * LPIPS_SCALE * self.lpips(edited, originals)
        if not reward.isfinite().all():
            raise UserError("a reward is not a number; lower --lr or try --precision fp32")
        return reward.clamp(-LIMIT, LIMIT)
