"""The reward of an edit."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ggl.classifiers.functions import reward_function
from ggl.config import REWARDS
from ggl.runtime import distributed
from ggl.runtime.errors import UserError
from ggl.training.queries import Queries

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
            network = lpips.LPIPS(net="alex", pretrained=False, verbose=False).to(device)
    except OSError as error:
        raise UserError(
            "can't download AlexNet for LPIPS; copy torchvision's file into "
            f"{torch.hub.get_dir()}/checkpoints, or pass --lpips-weight 0"
        ) from error
    heads = Path(lpips.__file__).with_name("weights") / "v0.1" / "alex.pth"
    # Part of the package that was just imported, in a format too old for the restricted loader.
    network.load_state_dict(torch.load(heads, device, weights_only=False), strict=False)
    return lambda a, b: network(a, b, normalize=True).flatten()


class Reward:
    """The rise in the true class's score, or the user's own, less a penalty for drifting."""

    def __init__(
        self,
        kind: str,
        classifier: Callable[[Tensor], Tensor],
        lpips_weight: float,
        device: torch.device,
        queries: Queries,
    ) -> None:
        self.kind, self.lpips_weight = kind, lpips_weight
        self.classifier = queries.counted(classifier)
        self.function = None if kind in REWARDS else queries.counted(reward_function(kind))
        self.lpips = load_lpips(device) if lpips_weight else None

    def queries_needed(self, images: int, group: int) -> int:
        """The classifier sees each original once; a user's function gets it with the edit."""
        return images * (group + (self.function is None))

    @torch.no_grad()
    def __call__(self, edited: Tensor, originals: Tensor, labels: Tensor) -> Tensor:
        """`edited` may hold several edits of each original, one whole batch after another."""
        group = len(edited) // len(originals)
        if self.function is None:
            before = class_score(self.kind, self.classifier(originals), labels).repeat(group)
        originals, labels = originals.repeat(group, 1, 1, 1), labels.repeat(group)
        if self.function is None:
            reward = class_score(self.kind, self.classifier(edited), labels) - before
        else:
            reward = self.function(edited, originals, labels)
        if self.lpips:
            reward = reward - self.lpips_weight * LPIPS_SCALE * self.lpips(edited, originals)
        if not reward.isfinite().all():
            raise UserError("a reward is not a number; lower --lr or try --precision fp32")
        return reward if self.function else reward.clamp(-LIMIT, LIMIT)


def all_rewards(own: list[Tensor]) -> Tensor:
    """The round's, from the micro-batches of every process."""
    gathered = distributed.gathered([rewards.cpu() for rewards in own])
    everyones = torch.cat([rewards for process in gathered for rewards in process])
    return everyones.to(own[0].device) if own else everyones


def reward_metrics(rewards: Tensor) -> dict[str, float]:
    return {"reward": float(rewards.mean()), "reward_std": float(rewards.std())}
