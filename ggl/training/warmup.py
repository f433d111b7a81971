"""Tell the user early when a run is too short to get past its warm-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Timer

from ggl.data.dataset import Batch
from ggl.runtime import distributed
from ggl.runtime.console import say
from ggl.training.objective import UpdateBatch

_FIRST_UPDATE_SLOWNESS = 1.5
_PATIENCE = 40  # seconds


@dataclass
class _Counted:
    """An update's batch that counts the images that the objective has begun."""

    batch: UpdateBatch
    begun: int = 0

    @property
    def ids(self) -> list[int]:
        return self.batch.ids

    def own_parts(self, size: int) -> Iterator[Batch]:
        for part in self.batch.own_parts(size):
            self.begun += len(part.ids) * distributed.world_size()
            yield part


@dataclass
class WarmupCheck:
    warmup: int  # updates
    faster_choice: str
    has_warned: bool = False

    def check(self, updates: float) -> None:
        if updates < self.warmup and not self.has_warned:
            self.has_warned = True
            faster = " or ".join(filter(None, [self.faster_choice, "a GPU"]))
            say(
                f"warning: this run won't get past its {self.warmup} updates of warm-up, so it "
                f"will learn little; make it longer, lower --batch, or use {faster}"
            )

    @contextmanager
    def watching(self, batch: UpdateBatch, minutes: float | None) -> Iterator[UpdateBatch]:
        """A first update may take many minutes, so a timer judges it by the images begun."""
        if not (minutes and self.warmup):
            yield batch
            return
        counted, budget = _Counted(batch), _FIRST_UPDATE_SLOWNESS * 60 * minutes
        wait = min(_PATIENCE, budget / (self.warmup - 0.5))

        def judge() -> None:
            share_begun = min(1, counted.begun / len(batch.ids))
            self.check(budget / wait * share_begun)

        timer = Timer(wait, judge)
        timer.start()
        try:
            yield counted
        finally:
            timer.cancel()
