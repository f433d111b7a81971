"""The loop that every trainer shares: updates, validation, checkpoints and the log."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import OutOfMemoryError, Tensor

from ggl.config import RunOptions
from ggl.runtime import devices, distributed, runs
from ggl.runtime.archive import check_tensors
from ggl.runtime.compiling import Compiler
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.training.batches import Batches
from ggl.training.checkpoint import Checkpoint
from ggl.training.feeding import feed
from ggl.training.log import Log
from ggl.training.memory import Memory
from ggl.training.objective import Metrics, Objective, Progress, UpdateBatch
from ggl.training.optimiser import Optimiser
from ggl.training.queries import Queries
from ggl.training.warmup import WarmupCheck

MAX_SKIPPED_IN_A_ROW = 3
_VALIDATION_SHARE = 0.15  # of a run that is limited by time
_DRY_UPDATES, _DRY_SECONDS = 4, 30
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class Validation(NamedTuple):
    score: float  # higher is better
    metrics: dict[str, Any]  # for the log
    summary: str  # for the user
    save: Callable[[Path], None]  # writes the weights that were scored


@dataclass
class Loop:
    """A run that is ready to `fit`."""

    folder: Path
    options: RunOptions
    batch: Batches
    updates_per_epoch: float
    objective: Objective
    weights: Mapping[str, Tensor]  # all that training changes
    optimiser: Optimiser
    validate: Callable[[Progress], Validation]
    checkpoint: Checkpoint  # the latest, which the loop replaces after each update
    compiler: Compiler
    compile: Callable[[], None]
    write_settings: Callable[[], None]  # called once nothing can refuse the run
    queries: Queries = field(default_factory=Queries)
    memory: Memory | None = None
    best_file: str = runs.BEST
    faster_choice: str = ""  # a flag to suggest when the run is too slow

    def __post_init__(self) -> None:
        self.state = replace(self.checkpoint.state)
        self.warmup = WarmupCheck(self.optimiser.options.warmup, self.faster_choice)
        self._load_checkpoint()

    def _load_checkpoint(self) -> None:
        if saved := self.checkpoint.weights:
            check_tensors(self.weights, saved, self.folder / runs.CHECKPOINT)
            for name, weight in self.weights.items():
                weight.data.copy_(saved[name])
            self.optimiser.load_state(self.checkpoint.optimiser)

    def fit(self) -> None:
        if self.options.dry_run:
            return self._dry_run()
        state = self.state
        if distributed.is_main():
            self.write_settings()
        if planned := self.planned_updates():
            say(f"training for {planned:,} updates")
            self.warmup.check(planned)
        if state.update:
            say(f"resuming {self.folder} after update {state.update}")
        was_compiled, state.compiled = state.compiled, False
        self._compile_if_it_pays(math.inf if was_compiled else 0)
        self._take_checkpoint().save(self.folder)
        log = Log(self.folder, state, self.options.tensorboard)
        try:
            self._train(log)
        except BaseException:  # Ctrl-C, a signal, exhausted memory: nothing finished is lost
            self.checkpoint.state.queries = state.queries + self.queries.pending  # all paid for
            self.checkpoint.save(self.folder)
            raise
        finally:
            log.close()
        asked = f", after {state.queries:,} queries" if state.queries else ""
        say(f"done: {self.folder}{asked}; the best weights are in {self.best_file}")

    def _train(self, log: Log) -> None:
        state, saved_at = self.state, time.monotonic()
        second_update = state.update + 2  # the first one is always slow
        with (
            closing(feed(self.batch, state.update)) as batches,
            progress("training", 1, initial=self.done(), bar_format=_BAR) as bar,
        ):
            while (done_before := self.done()) < 1 or state.validated_at < state.update:
                if done_before < 1:
                    metrics, seconds = self._update(batches)
                    log.add({**metrics, "skipped": state.skipped})
                    bar.set_postfix(dict(list(metrics.items())[:2]), refresh=False)
                    bar.update(self.done() - bar.n)
                    if state.update == second_update:
                        self._look_ahead(self.done() - done_before, seconds)
                if validated := done_before == 1 or self._validation_is_due(done_before):
                    self._validate(log)
                self._take_checkpoint()
                if validated or time.monotonic() - saved_at >= 60 * self.options.checkpoint_minutes:
                    self.checkpoint.save(self.folder)
                    saved_at = time.monotonic()

    def planned_updates(self) -> int:
        """0 if the clock or a query budget sets the length."""
        by_epochs = math.ceil(round((self.options.epochs or 0) * self.updates_per_epoch, 9))
        return self.options.updates or by_epochs

    def done(self) -> float:
        """The share of the run that is behind us, by whichever limit is nearest."""
        options, state = self.options, self.state
        by_updates = state.update / (self.planned_updates() or math.inf)
        by_clock = state.seconds / (60 * (options.minutes or math.inf))
        return min(1, max(by_updates, by_clock, self.queries.share_used(state.queries)))

    def step(self) -> None:
        state = self.state
        if self.optimiser.step(state.update, self.done()):
            state.skipped_in_a_row = 0
            return
        state.skipped += 1
        state.skipped_in_a_row += not self.optimiser.is_finding_its_scale
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MAX_SKIPPED_IN_A_ROW} gradients in a row were not finite; the last good "
                "checkpoint is kept. Resume with --precision fp32, or start again with a lower --lr"
            )

    @contextmanager
    def _charged(self) -> Iterator[None]:
        """Add the time and the queries of a piece of work to the state, alike in all processes."""
        started = time.perf_counter() - self.compiler.seconds
        yield
        spent = time.perf_counter() - self.compiler.seconds - started
        seconds, queries = zip(*distributed.gathered((spent, self.queries.pending)), strict=True)
        self.queries.pending = 0
        self.state.seconds += max(seconds)
        self.state.queries += sum(queries)

    def _update(self, batches: Iterator[UpdateBatch]) -> tuple[Metrics, float]:
        """One update's metrics and seconds."""
        state, before = self.state, self.state.seconds
        with self._charged():
            batch, position = next(batches), Progress(state.update, self.done())
            is_first = not (state.update or state.compiled)
            with self.warmup.watching(batch, self.options.minutes if is_first else None) as watched:
                metrics = self._within_memory(watched, position)
        state.update += 1
        seconds = max(state.seconds - before, 1e-9)
        return metrics | {"images_per_second": len(batch.ids) / seconds}, seconds

    def _within_memory(self, batch: UpdateBatch, position: Progress) -> Metrics:
        """An update that runs out of memory is undone, and made again in smaller passes."""
        while True:
            try:
                return self.objective.update(batch, position, self.step)
            except OutOfMemoryError:
                is_paid_for = self.queries.share_used(self.state.queries + self.queries.pending) < 1
                if not (is_paid_for and self.memory and self.memory.shrink()):
                    raise
            self.optimiser.inner.zero_grad()
            self._load_checkpoint()  # with several epochs, some steps may have been taken
            self._take_checkpoint()

    def _take_checkpoint(self) -> Checkpoint:
        """A copy from between updates, which can be saved whenever the run is cut short."""

        def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.detach().clone() for name, tensor in tensors.items()}

        self.checkpoint = replace(
            self.checkpoint,
            state=replace(self.state),
            weights=copied(self.weights),
            optimiser={kind: copied(tensors) for kind, tensors in self.optimiser.state().items()},
        )
        return self.checkpoint

    def _look_ahead(self, share: float, seconds: float) -> None:
        """Estimate the run's length from one update, which was `share` of it, in `seconds`."""
        updates_left = (1 - self.done()) / max(share, 1e-12)
        if not self.planned_updates():
            say(f"training for about {self.state.update + updates_left:,.0f} updates")
            self.warmup.check(self.state.update + updates_left)
        if not self.state.compiled:
            self._compile_if_it_pays(updates_left * seconds)

    def _compile_if_it_pays(self, seconds_left: float) -> None:
        if self.compiler.pays(seconds_left):
            say("compiling; the next update will take a few minutes")
            self.compile()
            self.state.compiled = True

    def _validation_is_due(self, done_before: float) -> bool:
        options, state = self.options, self.state
        if options.minutes and state.validation_seconds > _VALIDATION_SHARE * state.seconds:
            return self.done() == 1
        return int(self.done() * options.validations) > int(done_before * options.validations)

    def _validate(self, log: Log) -> None:
        state, before = self.state, self.state.seconds
        with self._charged():
            result = self.validate(Progress(state.update, self.done()))
            names = [runs.LAST]
            if state.best_score is None or result.score >= state.best_score:
                names.append(self.best_file)
                state.best_score = result.score
            for name in names if distributed.is_main() else ():
                result.save(self.folder / name)
        say(f"update {state.update}: {result.summary}")
        state.validated_at = state.update
        state.validation_seconds += state.seconds - before
        log.add(result.metrics)
        log.draw()

    def _dry_run(self) -> None:
        """Time a few updates, and say what the whole run would take."""
        state, batches = self.state, feed(self.batch, 0)
        while state.update < _DRY_UPDATES and self.done() < 1 and state.seconds < _DRY_SECONDS:
            done_before = self.done()
            _, seconds = self._update(batches)
            updates = 1 / (self.done() - done_before)
        say(
            f"dry run: {seconds:.2f} s an update, so about {updates:,.0f} updates in "
            f"{updates * seconds / 60:,.1f} minutes, without validation; peak memory "
            f"{devices.peak_memory(self.compiler.device) / 2**30:.1f} GiB. Nothing was saved"
        )
