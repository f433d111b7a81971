"""The loop that every trainer shares: optimiser, validation, checkpoints and the log."""

import math
import time
from itertools import count, groupby

import torch

from ggl.config import LENS_PREFIX
from ggl.data.dataset import ahead
from ggl.runtime import devices, distributed, runs
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.training.checkpoint import Snapshot, State, restore
from ggl.training.log import Log
from ggl.training.soap import Soap
from ggl.training.task import Task, Update

MAX_SKIPPED_IN_A_ROW = 3
_VALIDATION_SHARE = 0.15  # of a run that is limited by time
_DRY_UPDATES, _DRY_SECONDS = 4, 30
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class Loop:
    def __init__(self, task: Task) -> None:
        self.task, self.options = task, task.options
        trained = {name: p for name, p in task.parameters().items() if p.requires_grad}
        self.parameters = list(trained.values())
        groups = [
            {"params": [trained[name] for name in names], "highest_lr": rate}
            for rate, names in groupby(trained, self.options.rate_for)
        ]
        decay = self.options.weight_decay
        self.optimiser = (
            Soap(groups, decay)
            if any(name.startswith(LENS_PREFIX) for name in trained)
            else torch.optim.AdamW(groups, weight_decay=decay, foreach=True)
        )
        self.state: State = restore(task, self.optimiser)

    def done(self) -> float:
        """The share of the run that is behind us."""
        options, state = self.options, self.state
        images = (options.epochs or 0) * self.task.image_count
        updates = options.updates or math.ceil(images / options.batch) or math.inf
        by_clock = state.seconds / (60 * (options.minutes or math.inf))
        return min(1, max(state.update / updates, by_clock, self.task.budget_used(state.queries)))

    def step(self) -> None:
        options, state = self.options, self.state
        share = min(1, (state.update + 1) / options.warmup_updates) * (1 - self.done())
        for group in self.optimiser.param_groups:
            group["lr"] = group["highest_lr"] * (share if options.lr_decays else 1)
        distributed.sum_gradients(self.parameters)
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

    def charge(self, started: float) -> float:
        """Book the time and the queries of a piece of work. All processes book the same."""
        costs = distributed.gathered((time.perf_counter() - started, self.task.queries))
        seconds, queries = zip(*costs, strict=True)
        self.task.queries = 0
        self.state.seconds += max(seconds)
        self.state.queries += sum(queries)
        return max(seconds)

    def compile_if_it_pays(self, seconds_left: float) -> None:
        if devices.should_compile(self.options.compile, self.task.device, seconds_left):
            say("compiling; the next update will take a few minutes")
            self.task.compile()
            self.state.compiled = True

    def validation_is_due(self, done_before: float) -> bool:
        options, state = self.options, self.state
        if options.minutes and state.validation_seconds > _VALIDATION_SHARE * state.seconds:
            return self.done() == 1
        return int(self.done() * options.validations) > int(done_before * options.validations)

    def validate(self, log: Log) -> None:
        state, started = self.state, time.perf_counter()
        self.task.done = self.done()
        result = self.task.validate(state.update)
        is_best = state.best_score is None or result.score >= state.best_score
        for name in (
            [runs.LAST, self.task.best_file][: 1 + is_best] if distributed.is_main() else ()
        ):
            result.save(self.task.folder / name)
        state.best_score = result.score if is_best else state.best_score
        say(f"update {state.update}: {result.summary}")
        state.validated_at = state.update
        state.validation_seconds += self.charge(started)
        log.add(result.figures)
        log.draw()

    def dry_run(self, update: Update) -> None:
        """Time a few updates, and say what the whole run would take."""
        state, spent, paces = self.state, 0.0, list[float]()
        while len(paces) < _DRY_UPDATES and self.done() < 1 and state.seconds < _DRY_SECONDS:
            done_before, started = self.done(), time.perf_counter()
            update(self.task.batch(state.update), state.update, self.step)
            spent = self.charge(started)
            state.update += 1
            paces.append(spent / (self.done() - done_before))
        say(
            f"dry run: {spent:.2f} s an update, so about {paces[-1] / spent:,.0f} updates in "
            f"{paces[-1] / 60:,.1f} minutes, without validation; peak memory "
            f"{devices.peak_memory(self.task.device) / 2**30:.1f} GiB. Nothing was saved"
        )

    def run(self, update: Update) -> None:
        task, options, state = self.task, self.options, self.state
        if options.dry_run:
            return self.dry_run(update)
        if distributed.is_main():
            task.begin()
        second_update = state.update + 2  # the first one is always slow
        if state.update:
            say(f"resuming {task.folder} after update {state.update}")
        was_compiled, state.compiled = state.compiled, False
        self.compile_if_it_pays(math.inf if was_compiled else 0)
        snapshot, saved_at = Snapshot(task, self.optimiser, state), time.monotonic()
        snapshot.save()
        log = Log(task.folder, state, options.tensorboard)
        bar = progress("training", 1, initial=self.done(), bar_format=_BAR)
        read = map if task.device.type == "cpu" else ahead  # a CPU has no idle core to decode with
        batches = read(task.batch, count(state.update))
        try:
            while self.done() < 1 or state.validated_at < state.update:
                task.done, started = self.done(), time.perf_counter()
                if task.done < 1:
                    figures = update(next(batches), state.update, self.step)
                    spent = self.charge(started)
                    state.update += 1
                    figures["images_per_second"] = options.batch / spent
                    log.add({**figures, "skipped": state.skipped})
                    bar.set_postfix(dict(list(figures.items())[:2]), refresh=False)
                    bar.update(self.done() - bar.n)
                    if state.update == second_update and not state.compiled:
                        pace = max(self.done() - task.done, 1e-12) / spent
                        self.compile_if_it_pays((1 - self.done()) / pace)
                if due := task.done == 1 or self.validation_is_due(task.done):
                    self.validate(log)
                snapshot = Snapshot(task, self.optimiser, state)
                if due or time.monotonic() - saved_at >= 60 * options.checkpoint_minutes:
                    snapshot.save()
                    saved_at = time.monotonic()
        except BaseException:  # Ctrl-C, SIGTERM, exhausted memory: nothing finished is lost
            snapshot.state["queries"] = state.queries + task.queries  # these were paid for
            snapshot.save()
            raise
        finally:
            bar.close()
            log.close()
        asked = f", after {state.queries:,} queries" if state.queries else ""
        say(f"done: {task.folder}{asked}; the best weights are in {task.best_file}")
