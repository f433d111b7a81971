"""ImageDDPO: the sampler is a policy, each denoising step an action, and PPO improves it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ggl.console import progress
from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import step_distribution
from ggl.pictures import save_sheet
from ggl.rewards import Reward
from ggl.settings import RlOptions
from ggl.training.job import Job
from ggl.training.loop import Update

ADVANTAGE_LIMIT = 5.0
PICTURE_EVERY = 10  # rounds
_PICTURE_ROWS, _PICTURE_STATES = 4, 6


@dataclass
class Rollout:
    prompts: list[str] | None
    states: list[Tensor]  # one more than there are steps
    log_probs: dict[int, Tensor]  # by step, for the random ones
    rewards: Tensor


def advantages_of(rewards: Tensor) -> Tensor:
    normalised = (rewards - rewards.mean()) / (rewards.std() + 1e-8)
    return normalised.clamp(-ADVANTAGE_LIMIT, ADVANTAGE_LIMIT)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))


def ppo(job: Job, options: RlOptions) -> Update:
    editor, schedule, times = job.editor, job.editor.prior.schedule, job.editor.times
    eta, min_std = editor.edit.eta, options.exploration
    reward = Reward(options.reward, job.classifier, options.lpips_weight, editor.prior.device)
    # A step with no noise has no density, so it stays out of the loss.
    stds = schedule.std(times[:-1], times[1:], eta).flatten().clamp(min=min_std)
    random_steps: list[int] = stds.nonzero()[:, 0].tolist()

    @torch.no_grad()
    def roll_out(part: Batch, picture: str | None) -> Rollout:
        noise, prompts = Noise(options.seed, part.ids), job.prompts(part.labels)
        start = editor.start(part.images, noise)
        states, log_probs = [start.x], {}
        for index, step in enumerate(editor.steps(start.x, noise, prompts, min_std)):
            states.append(step.x_next)
            if index in random_steps:
                log_probs[index] = step.distribution.log_prob(step.x_next)
        edited = editor.finish(start, states[-1])
        if picture:
            shown = states[:-1][:: -(-len(states) // _PICTURE_STATES)]
            decoded = [editor.prior.codec.decode(x[:_PICTURE_ROWS]) for x in shown]
            columns = [part.images[:_PICTURE_ROWS], *decoded, edited[:_PICTURE_ROWS]]
            save_sheet(job.folder / picture, columns)
        return Rollout(prompts, states, log_probs, reward(edited, part.images, part.labels))

    def replay(rollout: Rollout, index: int) -> Tensor:
        """The log-probability, under today's weights, of a step that the rollout took."""
        x, x_next = rollout.states[index : index + 2]
        eps_fn, t, t_next = editor.eps_fn(len(x), rollout.prompts), times[index], times[index + 1]
        return step_distribution(eps_fn, schedule, x, t, t_next, eta, min_std).log_prob(x_next)

    def update(batch: Batch, number: int, step: Callable[[], None]) -> dict[str, float]:
        parts = batch.parts(job.micro_batch)
        picture = f"trajectory-{number:05d}.png" if number % PICTURE_EVERY == 0 else None
        with progress("round", len(parts) * (1 + options.ppo_epochs)) as bar:
            rollouts: list[Rollout] = []
            for part in parts:
                rollouts.append(roll_out(part, None if rollouts else picture))
                bar.update()
            rewards = torch.cat([rollout.rewards for rollout in rollouts])
            advantages = advantages_of(rewards).split(job.micro_batch)

            log_ratios, gaps = [], []
            for epoch in range(options.ppo_epochs):
                for rollout, advantage in zip(rollouts, advantages, strict=True):
                    for index in random_steps:
                        log_prob = replay(rollout, index)
                        if epoch == 0:
                            # The weights haven't moved, so any gap is rounding. Measuring from
                            # the replay keeps that from tripping a clip as narrow as 1e-4.
                            gaps.append(log_prob.detach() - rollout.log_probs[index])
                            rollout.log_probs[index] = log_prob.detach()
                        log_ratio = log_prob - rollout.log_probs[index]
                        loss = clipped_loss(log_ratio.exp(), advantage, options.clip)
                        (loss.sum() / (len(rewards) * len(random_steps))).backward()
                        log_ratios.append(log_ratio.detach())
                    bar.update()
                step()

        log_ratio = torch.cat(log_ratios)
        return {
            "reward": float(rewards.mean()),
            "reward_std": float(rewards.std()),
            "ratio": float(log_ratio.exp().mean()),
            "clip_fraction": float((log_ratio.expm1().abs() > options.clip).float().mean()),
            "kl": float(0.5 * log_ratio.square().mean()),
            "replay_gap": float(torch.cat(gaps).expm1().abs().max()),
        }

    return update
