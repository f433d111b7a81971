"""The loop that both trainers share: optimiser, validation, checkpoints and the log."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import IO

import torch

from ggl import hardware, runs
from ggl.console import progress, say
from ggl.data.dataset import Batch
from ggl.errors import UserError
from ggl.training.checkpoint import Snapshot, State, restore
from ggl.training.job import Job
from ggl.training.validation import validate

# Given a batch and its number, accumulate gradients, call the last argument to apply them,
# and return the figures to log.
Update = Callable[[Batch, int, Callable[[], None]], dict[str, float]]

MAX_SKIPPED_IN_A_ROW = 3
_WARMUP_UPDATES = 20
_VALIDATION_SHARE = 0.15  # of a run that is limited by time
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.options = job, job.options
        self.parameters = list(job.parameters().values())
        self.optimiser = torch.optim.AdamW(
            self.parameters, self.options.lr, weight_decay=self.options.weight_decay, foreach=True
        )
        self.state: State = restore(job, self.optimiser)

    def done(self) -> float:
        """The share of the run that is behind us."""
        options = self.options
        if options.minutes:
            return min(1, self.state.seconds / (60 * options.minutes))
        images = (options.epochs or 0) * len(self.job.train.data)
        return min(1, self.state.update / (options.updates or math.ceil(images / options.batch)))

    def step(self) -> None:
        options, state = self.options, self.state
        rate = options.lr
        if options.recipe == "restore":
            rate *= min(1, (state.update + 1) / _WARMUP_UPDATES) * (1 - self.done())
        self.optimiser.param_groups[0]["lr"] = rate
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, options.max_grad_norm or math.inf)
        if norm.isfinite():
            self.optimiser.step()
            state.skipped_in_a_row = 0
        else:
            state.skipped += 1
            state.skipped_in_a_row += 1
        self.optimiser.zero_grad()
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MAX_SKIPPED_IN_A_ROW} gradients in a row were not finite; the last good "
                "checkpoint is kept. Resume with --precision fp32, or start again with a lower --lr"
            )

    def compile_if_it_pays(self, seconds_left: float) -> None:
        if hardware.should_compile(self.options.compile, self.job.train.device, seconds_left):
            say("compiling; the next update will take a few minutes")
            self.job.editor.compile()
            self.job.classifier.compile_backbone()
            self.state.compiled = True

    def log(self, file: IO[bytes], figures: dict[str, object]) -> None:
        entry = {"update": self.state.update, "seconds": round(self.state.seconds, 2), **figures}
        finite = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in entry.items()
        }
        file.write(json.dumps(finite).encode() + b"\n")
        file.flush()
        self.state.metrics_bytes = file.tell()

    def validation_is_due(self, done_before: float) -> bool:
        options, state = self.options, self.state
        if options.minutes and state.validation_seconds > _VALIDATION_SHARE * state.seconds:
            return self.done() == 1
        return int(self.done() * options.validations) > int(done_before * options.validations)

    def validate(self, log: IO[bytes]) -> None:
        state, started = self.state, time.perf_counter()
        figures, policy = validate(self.job)
        adapter = self.job.adapter(policy, state.update)
        adapter.save(self.job.folder / runs.LAST)
        if figures["accuracy"] >= state.best_accuracy:
            adapter.save(self.job.folder / runs.BEST)
            state.best_accuracy = figures["accuracy"]
        say(
            f"update {state.update}: validation top-1 {figures['original']:.1f}% -> "
            f"{figures['accuracy']:.1f}% (n = {figures['n']}); policy: {policy}"
        )
        state.validated_at = state.update
        state.validation_seconds += (spent := time.perf_counter() - started)
        state.seconds += spent
        self.log(log, {f"validation_{k}": v for k, v in figures.items()} | {"policy": str(policy)})

    def run(self, update: Update) -> None:
        job, options, state = self.job, self.options, self.state
        prior, classifier = job.editor.edit.prior, options.classifier or job.spec.name
        runs.write_config(job.folder, replace(options, prior=prior, classifier=classifier))
        second_update = state.update + 2  # the first one is always slow
        if state.update:
            say(f"resuming {job.folder} after update {state.update}")
        was_compiled, state.compiled = state.compiled, False
        self.compile_if_it_pays(math.inf if was_compiled else 0)
        snapshot, saved_at = Snapshot(job, self.optimiser, state), time.monotonic()
        snapshot.save()
        log = (job.folder / runs.METRICS).open("ab")
        bar = progress("training", 1, initial=self.done(), bar_format=_BAR)
        try:
            log.truncate(min(state.metrics_bytes, log.tell()))
            while self.done() < 1 or state.validated_at < state.update:
                done_before, started = self.done(), time.perf_counter()
                if done_before < 1:
                    figures = update(job.batch(state.update), state.update, self.step)
                    state.seconds += (spent := time.perf_counter() - started)
                    state.update += 1
                    figures["images_per_second"] = options.batch / spent
                    self.log(log, {**figures, "skipped": state.skipped})
                    bar.set_postfix(dict(list(figures.items())[:2]), refresh=False)
                    bar.update(self.done() - bar.n)
                    if state.update == second_update and not state.compiled:
                        pace = max(self.done() - done_before, 1e-12) / spent
                        self.compile_if_it_pays((1 - self.done()) / pace)
                if due := done_before == 1 or self.validation_is_due(done_before):
                    self.validate(log)
                snapshot = Snapshot(job, self.optimiser, state)
                if due or time.monotonic() - saved_at >= 60 * options.checkpoint_minutes:
                    snapshot.save()
                    saved_at = time.monotonic()
        except BaseException:  # Ctrl-C, SIGTERM, exhausted memory: nothing finished is lost
            snapshot.save()
            raise
        finally:
            bar.close()
            log.close()
        say(f"done: {job.folder}, best validation top-1 {state.best_accuracy:.1f}%")
