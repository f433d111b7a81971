"""What the loop needs to know about the thing that it trains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ggl.config import LoopOptions
from ggl.data.dataset import Batch
from ggl.runtime.archive import Groups

# Given a batch and its number, accumulate gradients, call the last argument to apply them,
# and return the figures to log. Under torchrun each process gets the whole batch and works on
# its `distributed.share`; the gradients are summed.
Update = Callable[[Batch, int, Callable[[], None]], dict[str, float]]


class Validation(NamedTuple):
    score: float  # higher is better
    figures: dict[str, Any]  # for the log
    summary: str  # for the user
    save: Callable[[Path], None]  # writes the weights that were scored


class Task(Protocol):
    folder: Path
    best_file: str  # where the weights that validate best are kept
    fingerprint: int  # of the data; a checkpoint keeps it
    done: float  # the share of the run that is behind us; the loop sets it
    queries: int  # images shown to a black box so far, by this process

    @property
    def options(self) -> LoopOptions: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def image_count(self) -> int: ...

    def parameters(self) -> dict[str, Tensor]:
        """All that training changes. Those that require a gradient are optimised."""

    def constants(self) -> Groups:
        """Other tensors for the checkpoint to hold."""

    def batch(self, update: int) -> Batch:
        """A function of the update's number alone, so that resuming needs no random state."""

    def compile(self) -> None: ...

    def begin(self) -> None:
        """Write the run's config. Called on the main process."""

    def budget_used(self, queries: int) -> float:
        """The share of a query budget that is spent; 0 if there is none."""

    def validate(self, update: int) -> Validation: ...
