"""Per-step PPO that compares several rollouts of each image (--rollouts).

Over a batch, a reward mostly says how hard the image is. Rollouts from one start differ only in
their actions, and taking those in opposite pairs cancels most of the luck that is left.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ggl.data.dataset import Batch
from ggl.editors.diffusion import Start
from ggl.editors.editor import Context, Whole
from ggl.priors import lora
from ggl.runtime.console import tracked
from ggl.training.objective import Progress
from ggl.training.ppo import PPO, Rollout, advantages_of
from ggl.training.rewards import all_rewards


class GroupedPPO(PPO):
    """A micro-batch holds one rollout of every image, then the next of each."""

    def begin(self, images: Tensor, context: Context) -> tuple[Start, Context]:
        count, (*states, whole) = self.options.rollouts, self.editor.start(images, context)

        def noise(like: Tensor) -> Tensor:
            half = torch.cat([context.noise(like[: len(images)]) for _ in range(count // 2)])
            return torch.cat([half, -half])

        x, x0, exposed, thumbnail, mean = (x.repeat(count, 1, 1, 1) for x in (*states, *whole))
        prompts = context.prompts and context.prompts * count
        start = Start(x, x0, exposed, Whole(thumbnail, mean))
        return start, context._replace(noise=noise, prompts=prompts)

    def advantages(self, rollout: Rollout, rewards: Tensor) -> Tensor:
        by_image = rollout.rewards.view(self.options.rollouts, -1)
        return advantages_of(by_image, by_image).flatten()

    def one_pass_gradient(self, parts: Iterable[Batch], progress: Progress, terms: int) -> Tensor:
        """Advantages are known as soon as a micro-batch ends, so they weigh its gradients then."""
        rewards = []
        for part in tracked("rollouts", parts):
            count = len(part.ids) * self.options.rollouts
            with lora.per_image(self.editor.unet, count) as copies:
                rollout = self.roll_out(part, progress, list(copies.values()))
            weights = -self.advantages(rollout, rollout.rewards) / terms
            for factor, copy in copies.items():
                gradient = torch.tensordot(weights, copy.grad, 1)
                factor.grad = gradient if factor.grad is None else factor.grad + gradient
            rewards.append(rollout.rewards)
        return all_rewards(rewards)
