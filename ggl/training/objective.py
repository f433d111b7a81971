"""What the loop asks of a way of training."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ggl.data.dataset import Batch

Metrics = dict[str, float]


class Progress(NamedTuple):
    update: int  # how many are done
    share: float  # of the whole run, from 0 to 1


class UpdateBatch(Protocol):
    """The images of one update: a Batch, or photos of several sizes."""

    @property
    def ids(self) -> list[int]: ...

    def own_parts(self, size: int) -> Iterable[Batch]: ...


class Objective(Protocol):
    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        """Accumulate gradients, call `step` to apply them, and return the metrics to log.

        Under torchrun each process gets the whole batch and works on `batch.own_parts`.
        `step` sums the processes' gradients.
        """
