"""REINFORCE with a group baseline, over a few directions in which an edit can change.

The action is the whole edit. One reward says nothing about 3,072 pixels, but it can choose among
contrast, colour and sharpness. So each image is edited once, a group of rollouts is drawn around
that edit along those directions, and a rollout's advantage is its reward among its group's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp import GradScaler

from ggl.config import LARGEST_FOR_OWN_CODE, RlOptions
from ggl.data.dataset import Batch
from ggl.data.filters import resized
from ggl.diffusion.noise import Noise
from ggl.diffusion.schedule import Gaussian
from ggl.editors.editor import Context, Editor, finite_image
from ggl.editors.gains import details
from ggl.runtime.console import tracked
from ggl.training.contexts import Contexts
from ggl.training.losses import pixel_error
from ggl.training.objective import Metrics, Progress, UpdateBatch
from ggl.training.optimiser import UNSCALED
from ggl.training.ppo import advantages_of, clipped_loss
from ggl.training.ratios import Ratios
from ggl.training.rewards import Reward, all_rewards, reward_metrics
from ggl.training.trajectories import Trajectories

OVERFLOW_WEIGHT = 3.0
_SHORTEST = 0.1  # an axis counts as at least this share of the image's contrast
_LEAST_CONTRAST = 0.02


def directions(edited: Tensor, originals: Tensor) -> Tensor:
    """[B, K, 3, H, W]: the edit's contrast, colour and bands of detail, and the way back."""
    centred = edited - edited.mean((2, 3), keepdim=True)
    return torch.stack([centred, *details(edited), originals - edited], 1)


class Subspace(NamedTuple):
    """An orthonormal basis for each image, and the spread of a rollout along each of its axes."""

    basis: Tensor  # [B, pixels, K]
    std: Tensor  # [B, K]

    @staticmethod
    def around(edited: Tensor, originals: Tensor, exploration: float) -> Subspace:
        """A rollout changes each direction by about `exploration` times what the edit has of it."""
        basis, triangle = torch.linalg.qr(directions(edited, originals).flatten(2).mT.cpu())
        lengths = triangle.diagonal(dim1=1, dim2=2).abs()
        contrast = lengths[:, :1].clamp(min=_LEAST_CONTRAST * math.sqrt(basis.shape[1]))
        std = exploration * lengths.maximum(_SHORTEST * contrast)
        return Subspace(basis.to(edited.device), std.to(edited.device))

    def coordinates(self, images: Tensor) -> Tensor:
        return torch.einsum("...bp,bpk->...bk", images.flatten(-3), self.basis)

    def moves(self, group: int, noise: Noise) -> Tensor:
        """[group, B, K], in opposite pairs."""
        half = torch.stack([noise(self.std) for _ in range(group // 2)])
        return self.std * torch.cat([half, -half])

    def draw(self, edited: Tensor, group: int, noise: Noise) -> Tensor:
        """[group, B, 3, H, W] around `edited`."""
        moves = torch.einsum("gbk,bpk->gbp", self.moves(group, noise), self.basis)
        return edited + moves.view(group, *edited.shape)

    def log_prob(self, edited: Tensor, actions: Tensor) -> Tensor:
        """The Gaussian density of coordinates `actions` [group, B, K] about the mean `edited`."""
        mean, std = (t.repeat(len(actions), 1) for t in (self.coordinates(edited), self.std))
        return Gaussian(mean, std).log_prob(actions.flatten(0, 1))

    def divergence(self, edited: Tensor, other: Tensor) -> Tensor:
        """The KL divergence, for each axis, between rollouts about two edits."""
        return (self.coordinates(edited - other) / self.std).square().mean(1) / 2


class Group(NamedTuple):
    """The rollouts of one micro-batch."""

    part: Batch
    space: Subspace
    actions: Tensor  # [group, B, K]
    log_probs: Tensor  # [group x B], as are the next two
    rewards: Tensor
    advantages: Tensor
    untuned: Tensor | None  # the edit that --kl-weight pulls towards


@dataclass
class Reinforce:
    editor: Editor
    reward: Reward
    options: RlOptions
    contexts: Contexts
    micro_batch: int
    trajectories: Trajectories
    untuned: Callable[[Tensor, Context], Tensor]  # the editor before any training
    scaler: GradScaler = UNSCALED

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        rewards = []
        for part in tracked("rollouts", batch.own_parts(self.micro_batch)):
            output = self.edit(part, progress)
            group = self.roll_out(part, output.detach(), progress)
            log_probs = group.space.log_prob(output, group.actions)
            loss = -(group.advantages * log_probs).mean() + self.penalties(group, output, progress)
            self.scaler.scale(loss * len(part.ids) / len(batch.ids)).backward()
            rewards.append(group.rewards)
        step()
        return reward_metrics(all_rewards(rewards))

    def edit(self, part: Batch, progress: Progress) -> Tensor:
        return self.shrunk(self.editor(part.images, self.contexts(part, progress.share)))

    def shrunk(self, images: Tensor) -> Tensor:
        """A large photo is edited at its own size, but explored at a smaller one."""
        scale = max(LARGEST_FOR_OWN_CODE, self.editor.config.size) / max(images.shape[2:])
        shape = [math.ceil(side * scale) for side in images.shape[2:]]
        return resized(images, shape) if scale < 1 else images

    @torch.no_grad()
    def roll_out(self, part: Batch, output: Tensor, progress: Progress) -> Group:
        """Draw a group around the editor's `output` for each image, and score it."""
        options, originals = self.options, self.shrunk(part.images)
        edited = finite_image(output)
        space = Subspace.around(output, originals, options.exploration)
        tried = space.draw(output, options.group, Noise(self.contexts.seed + 1, part.ids))
        self.trajectories.draw(progress.update, originals, list(tried), edited)
        rewards = self.reward(tried.flatten(0, 1).clamp(0, 1), originals, part.labels)
        by_image, actions = rewards.view(options.group, -1), space.coordinates(tried)
        advantages, untuned = advantages_of(by_image, by_image).flatten(), None
        if options.kl_weight:
            untuned = self.shrunk(self.untuned(part.images, self.contexts(part, progress.share)))
        log_probs = space.log_prob(output, actions)
        return Group(part, space, actions, log_probs, rewards, advantages, untuned)

    def penalties(self, group: Group, output: Tensor, progress: Progress) -> Tensor:
        """The losses that need no query."""
        part, options = group.part, self.options
        targets, known = (x if x is None else self.shrunk(x) for x in (part.targets, part.known))
        error = pixel_error(output.clamp(0, 1), part._replace(targets=targets, known=known))
        loss = options.pixel_weight * error
        # No rollout can bring back what was clipped, so rewards alone would overshoot.
        for x in (self.editor.expose(part.images, self.contexts(part, progress.share)), output):
            loss = loss + OVERFLOW_WEIGHT * F.l1_loss(x, x.detach().clamp(0, 1))
        if group.untuned is not None:
            loss = loss + options.kl_weight * group.space.divergence(output, group.untuned).mean()
        return loss


class ReplayedReinforce(Reinforce):
    """For --ppo-epochs above 1: several updates from the same groups, under PPO's clip."""

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        with torch.no_grad():
            parts = tracked("rollouts", batch.own_parts(self.micro_batch))
            groups = [self.roll_out(part, self.edit(part, progress), progress) for part in parts]
        ratios = Ratios(self.options.clip)
        for epoch in range(self.options.ppo_epochs):
            for group in tracked("replays", groups):
                output = self.edit(group.part, progress)
                log_probs = group.space.log_prob(output, group.actions)
                ratio = ratios.measure(log_probs, group.log_probs, epoch)
                loss = clipped_loss(ratio, group.advantages, self.options.clip).mean()
                loss = loss + self.penalties(group, output, progress)
                self.scaler.scale(loss * len(output) / len(batch.ids)).backward()
            step()
        rewards = all_rewards([group.rewards for group in groups])
        return reward_metrics(rewards) | ratios.metrics()
