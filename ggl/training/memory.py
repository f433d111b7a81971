"""How many images a pass takes: as many as a trial shows to fit, and fewer if memory runs out."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from ggl.data.dataset import Batch
from ggl.editors.diffusion import DiffusionEditor
from ggl.runtime import distributed
from ggl.runtime.console import say
from ggl.training.backprop import Backprop
from ggl.training.objective import Progress, UpdateBatch
from ggl.training.ppo import PPO
from ggl.training.subspace import Reinforce
from ggl.training.validation import Validator

_USABLE = 0.8  # of free memory; the rest is for the optimiser's state and the allocator's gaps


@dataclass
class _FirstPart:
    batch: UpdateBatch

    @property
    def ids(self) -> list[int]:
        return self.batch.ids

    def own_parts(self, size: int) -> Iterator[Batch]:
        return islice(self.batch.own_parts(size), 1)


def rehearse(objective: Backprop | PPO | Reinforce, batch: UpdateBatch, share: float = 0) -> None:
    """One micro-batch of an update at this share of the run. It leaves no gradient."""
    try:
        with distributed.alone(), warnings.catch_warnings(action="ignore"):  # one reward's spread
            objective.update(_FirstPart(batch), Progress(1, share), lambda: None)
    finally:
        objective.editor.zero_grad()


@dataclass
class Memory:
    objective: Backprop | PPO | Reinforce
    validator: Validator
    may_recompute: bool  # if even one image doesn't fit

    @property
    def _rollouts(self) -> int:
        """An image's rollouts can't be parted."""
        return self.objective.options.rollouts if isinstance(self.objective, PPO) else 1

    @property
    def images(self) -> int:
        return max(1, self.objective.micro_batch // self._rollouts)

    def _set(self, images: int) -> None:
        self.objective.micro_batch = self.validator.micro_batch = images * self._rollouts

    def _recompute(self, wanted: bool) -> bool:
        """Whether that was ours to choose, and is a change."""
        sampler = self.objective.editor.unwrapped
        if not (self.may_recompute and isinstance(sampler, DiffusionEditor)):
            return False
        was, sampler.recomputes = sampler.recomputes, wanted
        return was != wanted

    def _bytes_an_image(self, batch: UpdateBatch, device: torch.device) -> int:
        """The trial spends no query."""
        changes: dict[str, Any] = {"micro_batch": self._rollouts}
        if not isinstance(self.objective, Backprop):
            changes["reward"] = lambda edited, *_: torch.arange(len(edited)).to(edited)
        trial, before = replace(self.objective, **changes), torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        for share in (0, 1):  # guidance fades during a run, and crops grow
            rehearse(trial, batch, share)
        return max(1, torch.cuda.max_memory_allocated(device) - before)

    def _room(self, batch: UpdateBatch, device: torch.device) -> int:
        """In images."""
        room = 0
        with suppress(torch.OutOfMemoryError):
            each = self._bytes_an_image(batch, device)
            torch.cuda.empty_cache()
            room = int(_USABLE * torch.cuda.mem_get_info(device)[0] / each)
        return min(distributed.gathered(room))

    def fill(self, batch: UpdateBatch, device: torch.device) -> None:
        """On CUDA. Passes are of one size if they can be, so that one compiled graph serves."""
        self._recompute(False)
        if not (room := self._room(batch, device)) and self._recompute(True):
            room = self._room(batch, device)
        own = -(-len(batch.ids) // distributed.world_size())
        passes = -(-own // max(1, room))
        self._set(-(-own // passes))
        say(f"micro-batch: {self.objective.micro_batch}, from a trial on one image")

    def shrink(self) -> bool:
        """After running out. False if nothing is left to try, or other processes would wait."""
        if distributed.world_size() > 1:
            return False
        if self.images > 1:
            self._set(self.images // 2)
            say(f"out of memory, so the micro-batch is now {self.objective.micro_batch}")
            return True
        return self._recompute(True)
