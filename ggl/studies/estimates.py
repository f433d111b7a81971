"""What a table would cost: each row is set up in full, and timed on one micro-batch."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from ggl.classifiers.classifier import load_classifier
from ggl.data.loader import make_loader
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context
from ggl.evaluation.plan import Plan, make_plan
from ggl.runtime import devices
from ggl.runtime.console import say
from ggl.runtime.records import updated
from ggl.studies.study import WITH_BASE, Study
from ggl.studies.tables import Lines
from ggl.training.memory import rehearse
from ggl.training.train import assemble


class Cost(NamedTuple):
    updates: int
    update_seconds: float
    edit_seconds: float  # an image
    validated: int  # images, over the whole run


def _seconds(work: Callable[[], object]) -> float:
    """Of a second call, since the first is always slow. `work` must wait for its device."""
    work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@torch.no_grad()
def _classifying(plan: Plan, device: torch.device, dtype: torch.dtype) -> float:
    """Seconds an image."""
    classifier = load_classifier(plan.spec, device, dtype, data_side=plan.test.side)
    loader = make_loader(plan.test, classifier.size or plan.test.side, plan.positions, device)
    span = loader.spans(devices.micro_batch_for(device, loader.size, training=False))[0]
    return _seconds(lambda: classifier.features(loader(span).images).cpu()) / len(span)


def _training(study: Study, name: str) -> Cost:
    with TemporaryDirectory() as scratch:
        loop = assemble(updated(study.training(name), {"dry_run": True}), Path(scratch))
    assert loop.memory
    objective, batch = loop.memory.objective, loop.batch(0)
    part = next(iter(batch.own_parts(loop.memory.images)))
    validated = loop.options.validations * len(loop.memory.validator.loader.data)
    learning = _seconds(lambda: rehearse(objective, batch))
    with torch.no_grad():
        context = Context(Noise(0, part.ids))
        editing = _seconds(lambda: objective.editor.edit(part.images, context))
    each = learning * len(batch.ids) / len(part.ids)
    return Cost(loop.planned_updates(), each, editing / len(part.ids), validated)


def estimate(study: Study) -> Lines:
    hardware = study.options.hardware
    device, dtype, _ = devices.set_up(hardware.device, hardware.precision)
    lines, total = [["", "updates", "hours", f"peak GiB{' so far' * (device.type != 'cuda')}"]], 0.0

    def add(name: str, updates: int, seconds: float) -> None:
        nonlocal total
        total += seconds / 3600
        peak = devices.peak_memory(device) / 2**30
        lines.append([name, f"{updates:,}", f"{seconds / 3600:.2f}", f"{peak:.1f}"])
        devices.forget_peak(device)

    plan = make_plan([], study.evaluation("classifier"))
    for lora in study.options.loras:
        make_plan([str(lora)], study.evaluation("lora", lora))
    classifying = _classifying(plan, device, dtype)
    add("classifier alone", 0, classifying * len(plan.test))
    for name in study.runs:
        if study.is_scored(name):
            lines.append([name, "done", "", ""])
            continue
        say(f"\n== timing {name}")
        cost = _training(study, name)
        edits = cost.validated + (1 + (name in WITH_BASE)) * len(plan.test)
        scoring = edits * (cost.edit_seconds + 2 * classifying)
        add(name, cost.updates, cost.updates * cost.update_seconds + scoring)
    return [*lines, ["in all", "", f"{total:.2f}", ""]]
