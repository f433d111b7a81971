"""The paper's table: the classifier alone, the untuned prior, and each run."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.config import EvaluateOptions
from ggl.data.dataset import Batch, Dataset, Loader
from ggl.data.listing import Listing
from ggl.data.names import match_classes
from ggl.diffusion.noise import Noise
from ggl.editors.choice import load_size
from ggl.evaluation.page import Row
from ggl.evaluation.plan import Plan, make_plan
from ggl.evaluation.report import report
from ggl.evaluation.scoring import EditFn, Scorer, batch_for
from ggl.evaluation.testset import seen_by
from ggl.glasses.file import GlassesFile
from ggl.glasses.gate import Gate
from ggl.runtime import devices, distributed
from ggl.runtime.console import say
from ggl.runtime.files import locked
from ggl.runtime.seeds import digest


def _fingerprint(tensors: dict[str, Tensor]) -> int:
    return digest(*(tensors[name].float().numpy().tobytes() for name in sorted(tensors)))


def _key(row: GlassesFile) -> int:
    return digest(str(row.edit), str(row.policy), _fingerprint(row.lora), _fingerprint(row.tone))


def _edit_fn(adapter: GlassesFile, plan: Plan, scorer: Scorer) -> EditFn:
    """The edit of a batch. It compiles itself once its second batch shows that to be worth it."""
    options, names, device, calls = plan.options, plan.oracle_prompts, scorer.loader.device, 0
    editor = adapter.editor(device, scorer.classifier.dtype)
    if options.compile == "on":
        editor.compile()

    def edit(batch: Batch) -> Tensor:
        nonlocal calls
        calls, started = calls + 1, time.perf_counter()
        prompts = [names[label] for label in batch.labels.tolist()] if names else None
        edited = editor(batch.images, Noise(options.seed, batch.ids), prompts)
        if calls == 2 and options.compile == "auto":
            edited.sum().item()  # wait for the device
            seconds = (time.perf_counter() - started) * len(scorer.loader.data) / scorer.batch
            if devices.should_compile("auto", device, seconds):
                editor.compile()
                scorer.pads = True
        return edited

    return edit


def _overlap(test: Dataset, seen: set[int]) -> int:
    return sum(image_id in seen for image_id in test.ids)


def _report(folder: Path, plan: Plan, scorer: Scorer, context: dict[str, Any]) -> list[Row]:
    outcomes, examples = {"original": scorer.outcome(0, Gate("never"))}, {}
    notes: dict[str, Row] = {"original": {"overlap": _overlap(plan.test, plan.probe_saw)}}
    for name, row in plan.rows.items():
        key, note = _key(row), {"edit": asdict(row.edit), "leaks_label": bool(plan.oracle_prompts)}
        if row.policy != Gate():
            outcomes[f"{name}:edit"] = scorer.outcome(key, Gate())
            notes[f"{name}:edit"] = note | {"policy": "always"}
        outcomes[name] = scorer.outcome(key, row.policy)
        overlap = _overlap(plan.test, seen_by(row, "images"))
        notes[name] = note | {"policy": str(row.policy), "overlap": overlap}
        if name in plan.runs or not plan.runs:
            examples[name] = scorer.examples(key, outcomes[name].ranks)
    return report(folder, plan, outcomes, notes, examples, context)


def evaluate(
    paths: list[str],
    given: EvaluateOptions,
    listing: Listing | None = None,
    network: Callable[..., Any] | None = None,
) -> list[Row]:
    """`listing` takes the place of --data, and `network` of --classifier."""
    device = devices.pick_device(given.device)
    compiles = devices.should_compile(given.compile, device, 0)
    devices.keep_freed_memory()
    plan = make_plan(paths, given, listing, network)
    options, spec, dtype = plan.options, plan.spec, devices.pick_dtype(device, given.precision)
    classifier = load_classifier(spec, device, dtype, network)
    say(f"classifier: {spec.name}; {device}, {dtype}")

    def loader(data: Dataset, positions: dict[str, int]) -> Loader:
        edit = next((row.edit for row in plan.rows.values()), None)
        return Loader(data, load_size(edit, data.side, classifier.size), positions, device)

    if plan.probe_images:
        positions = match_classes(spec.classes, spec.classes)
        spec = fit_probe(classifier, spec, loader(plan.probe_images, positions))
    if compiles:
        classifier.compile_backbone()
    test = loader(plan.test, plan.positions)
    context = {
        "data": str(options.data or "a Dataset"),
        "degrade": options.degrade,
        "difficulty": options.task_difficulty,
        "seed": options.seed,
        "size": test.size,
        "classifier": spec.name,
        "template": spec.template,
        "device": device.type if distributed.world_size() > 1 else str(device),
        "dtype": str(dtype),
    }
    key = digest(str([context, spec.classes, plan.oracle_prompts]), _fingerprint(spec.probe))
    key = digest(key, plan.test.fingerprint())
    if spec.is_users_code:  # its name says nothing of its weights, so its answers have to
        with torch.no_grad():
            key = digest(key, _fingerprint({"": classifier(test(test.spans(4)[0]).images).cpu()}))
    # The same job gets the same folder, which is how a repeated command finds its progress.
    job = digest(key, *plan.rows, *map(_key, plan.rows.values()))
    folder, rows = options.out or Path("results", f"{job:016x}"[-8:]), []
    with locked(folder) if distributed.is_main() else nullcontext():
        batch, chunks = batch_for(test, options.micro_batch), folder / ".chunks"
        scorer = Scorer(test, classifier, batch, options, chunks, key, compiles)
        scorer.run("original", 0, lambda: lambda batch: batch.images)
        for name, row in plan.rows.items():
            scorer.run(name, _key(row), partial(_edit_fn, row, plan, scorer), row.policy)
        if distributed.is_main():
            rows = _report(folder, plan, scorer, context)
            scorer.clear()
    return distributed.gathered(rows)[0]
