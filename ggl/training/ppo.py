"""The paper's PPO, which is DDPO (Black et al., 2023) started from a noised image.

Each denoising step is an action, drawn from the sampler's Gaussian. A round rolls out a batch,
scores the finished edits, and makes the steps of the better rollouts likelier.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.amp import GradScaler

from ggl.config import RlOptions
from ggl.data.dataset import Batch
from ggl.diffusion.noise import in_advance
from ggl.diffusion.sampler import EpsFn, step_distribution
from ggl.diffusion.schedule import Gaussian, Schedule
from ggl.editors.diffusion import DiffusionEditor, Start
from ggl.editors.editor import Context, finite_image
from ggl.priors import lora
from ggl.runtime.console import tracked
from ggl.training.contexts import Contexts
from ggl.training.objective import Metrics, Progress, UpdateBatch
from ggl.training.optimiser import UNSCALED
from ggl.training.ratios import Ratios
from ggl.training.rewards import Reward, all_rewards, reward_metrics
from ggl.training.trajectories import Trajectories

ADVANTAGE_LIMIT = 5.0


@dataclass
class Rollout:
    """Of one micro-batch."""

    eps_fn: EpsFn  # the noise predictor, with these images' prompts
    states: list[Tensor]  # step i goes from states[i] to states[i + 1]
    log_probs: dict[int, Tensor]  # of each random step, one an image
    rewards: Tensor


def standardised(rewards: Tensor, among: Tensor) -> Tensor:
    return (rewards - among.mean(0)) / (among.std(0) + 1e-8)


def advantages_of(rewards: Tensor, among: Tensor) -> Tensor:
    return standardised(rewards, among).clamp(-ADVANTAGE_LIMIT, ADVANTAGE_LIMIT)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))


def random_steps(schedule: Schedule, times: Tensor, eta: float, options: RlOptions) -> list[int]:
    """The steps in the loss. One with no noise has no density, and a quiet one drowns the rest."""
    stds = schedule.std(times[:-1], times[1:], eta).flatten().clamp(min=options.exploration)
    return ((stds > 0) & (stds >= options.min_std)).nonzero()[:, 0].tolist()


@dataclass
class PPO:
    editor: DiffusionEditor
    reward: Reward
    options: RlOptions
    contexts: Contexts
    micro_batch: int
    trajectories: Trajectories
    scaler: GradScaler = UNSCALED

    def __post_init__(self) -> None:
        schedule, times = self.editor.prior.schedule, self.editor.times
        self.steps = random_steps(schedule, times, self.editor.config.eta, self.options)

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        parts = batch.own_parts(max(1, self.micro_batch // self.options.rollouts))
        terms = len(batch.ids) * self.options.rollouts * len(self.steps)
        if self.options.ppo_epochs == 1:  # the same gradient as below, with no replay
            rewards = self.one_pass_gradient(parts, progress, terms)
            step()
            return reward_metrics(rewards)

        # 1. Roll out, and score the edits.
        rollouts = [self.roll_out(part, progress) for part in tracked("rollouts", parts)]
        rewards = all_rewards([rollout.rewards for rollout in rollouts])

        ratios = Ratios(self.options.clip)
        for epoch in range(self.options.ppo_epochs):
            for rollout in tracked("replays", rollouts):
                # 2. A rollout's advantage is its reward, standardised over the round.
                advantages = self.advantages(rollout, rewards)
                for index in self.steps:
                    # 3. Replay the step under today's weights, and follow the clipped loss.
                    log_prob = self.replay(rollout, index)
                    ratio = ratios.measure(log_prob, rollout.log_probs[index], epoch)
                    loss = clipped_loss(ratio, advantages, self.options.clip).sum() / terms
                    self.scaler.scale(loss).backward()
            step()
        return reward_metrics(rewards) | ratios.metrics()

    def advantages(self, rollout: Rollout, rewards: Tensor) -> Tensor:
        """`rewards` are the whole round's."""
        return advantages_of(rollout.rewards, rewards)

    def begin(self, images: Tensor, context: Context) -> tuple[Start, Context]:
        """Where the rollouts start, and what their steps depend on."""
        return self.editor.start(images, context), context

    def policy(self, eps_fn: EpsFn, x: Tensor, index: int) -> Gaussian:
        """Where step `index` may go from the state `x`."""
        schedule, eta = self.editor.prior.schedule, self.editor.config.eta
        t, t_next = self.editor.times[index : index + 2]
        return step_distribution(eps_fn, schedule, x, t, t_next, eta, self.options.exploration)

    def replay(self, rollout: Rollout, index: int) -> Tensor:
        """The log-probability of a step that was taken, under the current weights."""
        policy = self.policy(rollout.eps_fn, rollout.states[index], index)
        return policy.log_prob(rollout.states[index + 1])

    @torch.no_grad()
    def roll_out(
        self, part: Batch, progress: Progress, differentiate_for: Sequence[Tensor] = ()
    ) -> Rollout:
        """The tensors in `differentiate_for` get the gradient of the summed log-probabilities."""
        start, context = self.begin(part.images, self.contexts(part, progress.share))
        editor, eps_fn = self.editor, self.editor.eps_fn(len(start.x), context)
        states, log_probs = [start.x], {}
        noise = in_advance(context.noise, start.x, len(editor.times) - 1)
        for index in range(len(editor.times) - 1):
            with torch.set_grad_enabled(bool(differentiate_for) and index in self.steps):
                policy = self.policy(eps_fn, states[-1], index)
                states.append(policy.sample(noise(states[-1])).detach())
                if index in self.steps:
                    log_prob = policy.log_prob(states[-1])
                    log_probs[index] = log_prob.detach()
                    if differentiate_for:
                        self.scaler.scale(log_prob.sum()).backward(inputs=differentiate_for)
        edited = finite_image(editor.decode(states[-1], start))
        decode = editor.prior.codec.decode
        self.trajectories.draw(progress.update, start.images, states[:-1], edited, decode)
        return Rollout(eps_fn, states, log_probs, self.reward(edited, part.images, part.labels))

    def one_pass_gradient(self, parts: Iterable[Batch], progress: Progress, terms: int) -> Tensor:
        """Accumulate the first epoch's gradient while rolling out. Returns the round's rewards.

        In the first epoch the ratio is 1, so the gradient is -sum(advantage x g) / terms, where g
        is a rollout's gradient of log-probability. The advantages aren't known until the round
        ends, but they are linear in the rewards, so sum(g) and sum(reward x g) are enough.
        """
        rollouts, sums = [], dict[Tensor, Tensor]()
        for part in tracked("rollouts", parts):
            with lora.per_image(self.editor.unet, len(part.ids)) as copies:
                rollouts.append(self.roll_out(part, progress, list(copies.values())))
            weights = torch.stack([torch.ones_like(rollouts[-1].rewards), rollouts[-1].rewards])
            for factor, copy in copies.items():
                sums[factor] = sums.get(factor, 0) + torch.tensordot(weights, copy.grad, 1)

        rewards = all_rewards([rollout.rewards for rollout in rollouts])
        mean, std = rewards.mean(), rewards.std() + 1e-8
        for factor, (plain, rewarded) in sums.items():
            factor.grad = (mean * plain - rewarded) / (std * terms)

        # The limit on advantages is not linear. The rare rollout past it is replayed to undo that.
        for rollout in rollouts:
            own = rollout.rewards
            excess = standardised(own, rewards) - advantages_of(own, rewards)
            is_past = (excess.abs() > 0).any()  # false for the NaN of a lone reward
            for index in self.steps if is_past else ():
                self.scaler.scale((excess * self.replay(rollout, index)).sum() / terms).backward()
        return rewards
