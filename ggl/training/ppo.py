"""PPO. The editor is a Gaussian policy, and the classifier only hands out rewards.

A round draws rollouts, turns their rewards into advantages, and makes the better ones likelier.
There are two kinds of rollout. In the paper's, each denoising step is an action. In a group, the
edit itself is the action, tried several ways from one pass of the network.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import RlOptions
from ggl.data.dataset import Batch
from ggl.data.pictures import save_sheet
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import step_distribution
from ggl.editors.editor import Editor
from ggl.priors import lora
from ggl.runtime import distributed
from ggl.runtime.console import progress
from ggl.training.job import Job
from ggl.training.subspace import Subspace
from ggl.training.task import Update

ADVANTAGE_LIMIT = 5.0
OVERFLOW_WEIGHT = 3.0
PICTURE_EVERY = 10  # rounds
_PICTURE_ROWS, _PICTURE_STATES = 4, 6


@dataclass
class Action:
    log_prob: Tensor  # when it was taken
    replay: Callable[[], tuple[Tensor, Tensor | float]]  # today's, and any other loss


@dataclass
class Rollout:
    actions: list[Action]
    rewards: Tensor


def standardised(rewards: Tensor, among: Tensor) -> Tensor:
    return (rewards - among.mean(0)) / (among.std(0) + 1e-8)


def advantages_of(rewards: Tensor, among: Tensor) -> Tensor:
    return standardised(rewards, among).clamp(-ADVANTAGE_LIMIT, ADVANTAGE_LIMIT)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))


def ppo(job: Job, options: RlOptions) -> Update:
    editor, schedule, times = job.editor, job.editor.prior.schedule, job.editor.times
    eta, group, reward = editor.edit.eta, options.group, job.reward
    assert reward
    # A step with no noise has no density, so it stays out of the loss.
    stds = schedule.std(times[:-1], times[1:], eta).flatten().clamp(min=options.exploration)
    random_steps: list[int] = stds.nonzero()[:, 0].tolist()
    terms = options.batch * (group if group > 1 else len(random_steps))  # in a round's loss
    # With one update a round the ratio is 1, so the rollout's own pass gives the gradient.
    one_pass = options.ppo_epochs == 1
    editor.recomputes = group > 1 and len(times) > 2

    def score(edited: Tensor, part: Batch) -> Tensor:
        job.queries += reward.queries_needed(len(part.ids), group)
        return reward(edited, part.images, part.labels)

    def draw(picture: str | None, columns: Callable[[], list[Tensor]]) -> None:
        if picture and distributed.is_main():
            with torch.no_grad():
                save_sheet(job.folder / picture, [c[:_PICTURE_ROWS].detach() for c in columns()])

    def group_advantages(rewards: Tensor) -> Tensor:
        by_image = rewards.view(group, -1)
        return advantages_of(by_image, by_image).flatten()

    def roll_out_group(part: Batch, picture: str | None) -> Rollout:
        def edit(by: Editor = editor) -> tuple[Tensor, Tensor]:
            return by.unclamped(part.images, Noise(options.seed, part.ids), job.oracle(part.labels))

        with torch.no_grad(), lora.disabled(editor.prior.unet):
            untuned = edit(Editor(editor.prior, editor.edit))[1] if options.kl_weight else None
        with torch.set_grad_enabled(one_pass):
            toned, edited = edit()
        space = Subspace.around(edited.detach(), part.images, options.exploration)
        tried = space.draw(edited.detach(), group, Noise(options.seed + 1, part.ids))
        taken = space.coordinates(tried)
        rewards = score(tried.flatten(0, 1).clamp(0, 1), part)
        draw(picture, lambda: [part.images, edited, *tried[: _PICTURE_STATES - 1]])

        def judge(toned: Tensor, edited: Tensor) -> tuple[Tensor, Tensor | float]:
            # No rollout can bring back what was clipped, so rewards alone would overshoot.
            loss = OVERFLOW_WEIGHT * sum(
                F.l1_loss(x, x.detach().clamp(0, 1)) for x in (toned, edited)
            )
            if part.clean is not None:
                loss += options.pixel_weight * part.pixel_error(edited.clamp(0, 1))
            if untuned is not None:
                loss += options.kl_weight * space.divergence(edited, untuned).mean()
            return space.log_prob(edited, taken), loss * len(edited) / options.batch

        log_prob, loss = judge(toned, edited)
        if one_pass:
            (loss - (group_advantages(rewards) * log_prob).sum() / terms).backward()
        return Rollout([Action(log_prob.detach(), lambda: judge(*edit()))], rewards)

    # Each factor's sums of grad log-prob and of reward x grad log-prob, over the round so far.
    sums: dict[Tensor, Tensor] = {}

    def roll_out_steps(part: Batch, picture: str | None) -> Rollout:
        noise, prompts = Noise(options.seed, part.ids), job.oracle(part.labels)
        eps_fn = editor.eps_fn(len(part.ids), prompts)

        def replay(x: Tensor, index: int, x_next: Tensor) -> tuple[Tensor, float]:
            t, t_next = times[index : index + 2]
            landing = step_distribution(eps_fn, schedule, x, t, t_next, eta, options.exploration)
            return landing.log_prob(x_next), 0.0

        with torch.no_grad():
            start = editor.start(part.images, noise)
        states, actions = [start.x], []
        with lora.per_image(editor.prior.unet, len(part.ids) if one_pass else 0) as copies:
            for index in range(len(times) - 1):
                with torch.set_grad_enabled(one_pass and index in random_steps):
                    step = next(
                        editor.steps(states[-1], noise, prompts, options.exploration, index)
                    )
                    states.append(step.x_next.detach())
                    if index in random_steps:
                        log_prob = step.distribution.log_prob(states[-1])
                        if one_pass:
                            log_prob.sum().backward(inputs=list(copies.values()))
                        again = partial(replay, states[-2], index, states[-1])
                        actions.append(Action(log_prob.detach(), again))
        with torch.no_grad():
            edited = editor.finish(start, states[-1]).clamp(0, 1)
        shown = [x[:_PICTURE_ROWS] for x in states[:-1][:: -(-len(states) // _PICTURE_STATES)]]
        draw(picture, lambda: [part.images, *map(editor.prior.codec.decode, shown), edited])
        rewards = score(edited, part)
        weights = torch.stack([torch.ones_like(rewards), rewards])
        for factor, copy in copies.items():
            sums[factor] = sums.get(factor, 0) + torch.tensordot(weights, copy.grad, 1)
        return Rollout(actions, rewards)

    def learn(rollout: Rollout, advantages: Tensor, first: bool) -> tuple[Tensor, Tensor]:
        """Replay the actions under today's weights. Returns log-ratios and gaps due to rounding."""
        log_ratios, gaps = [], []
        for action in rollout.actions:
            log_prob, other_loss = action.replay()
            gaps.append((log_prob.detach() - action.log_prob) * first)
            if first:  # the weights haven't moved; rounding must not trip a clip as narrow as 1e-4
                action.log_prob = log_prob.detach()
            log_ratio = log_prob - action.log_prob
            loss = clipped_loss(log_ratio.exp(), advantages, options.clip)
            (loss.sum() / terms + other_loss).backward()
            log_ratios.append(log_ratio.detach())
        return torch.cat(log_ratios).cpu(), torch.cat(gaps).cpu()

    def settle(rollouts: list[Rollout], everyone: Tensor) -> None:
        """Advantages are linear in rewards, so two sums give the gradient. Only the rare rollout
        whose advantage was limited is replayed, to take back the excess."""
        mean, std = everyone.mean(), everyone.std() + 1e-8
        for factor, (plain, rewarded) in sums.items():
            factor.grad = (mean * plain - rewarded) / (std * terms)
        sums.clear()
        for rollout in rollouts:
            excess = standardised(rollout.rewards, everyone) - advantages_of(
                rollout.rewards, everyone
            )
            if excess.any():
                learn(rollout, -excess, first=True)

    def update(batch: Batch, number: int, step: Callable[[], None]) -> dict[str, float]:
        parts, roll_out = job.parts(batch), roll_out_group if group > 1 else roll_out_steps
        picture = f"trajectory-{number:05d}.png" if number % PICTURE_EVERY == 0 else None
        rollouts: list[Rollout] = []
        replays = [(torch.zeros(1), torch.zeros(1))] if one_pass else []
        with progress("round", len(parts) * (1 if one_pass else 1 + options.ppo_epochs)) as bar:
            for part in parts:
                rollouts.append(roll_out(part, None if rollouts else picture))
                bar.update()
            gathered = distributed.gathered([rollout.rewards.cpu() for rollout in rollouts])
            everyone = torch.cat([rewards for own in gathered for rewards in own]).to(job.device)
            if one_pass:
                settle(rollouts if group == 1 else [], everyone)
                step()
            for epoch in range(0 if one_pass else options.ppo_epochs):
                for rollout in rollouts:
                    rewards = rollout.rewards
                    advantages = (
                        group_advantages(rewards) if group > 1 else advantages_of(rewards, everyone)
                    )
                    replays.append(learn(rollout, advantages, first=epoch == 0))
                    bar.update()
                step()

        replays = [pair for own in distributed.gathered(replays) for pair in own]
        log_ratio, gaps = map(torch.cat, zip(*replays, strict=True))
        return {
            "reward": float(everyone.mean()),
            "reward_std": float(everyone.std()),
            "ratio": float(log_ratio.exp().mean()),
            "clip_fraction": float((log_ratio.expm1().abs() > options.clip).float().mean()),
            "kl": float(0.5 * log_ratio.square().mean()),
            "replay_gap": float(gaps.expm1().abs().max()),
        }

    return update
