"""Wires an evaluation: the classifier alone, the untuned prior and each run, on one test set."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.config import EvaluateConfig
from ggl.data.copies import Seen, count_copies, merged
from ggl.data.dataset import Batch, Dataset, Loader
from ggl.data.listing import Listing
from ggl.data.names import match_classes
from ggl.diffusion.noise import Noise
from ggl.editors.building import timesteps
from ggl.editors.choice import load_size
from ggl.editors.configs import described
from ggl.editors.editor import Context
from ggl.evaluation.folder import checked_ledger
from ggl.evaluation.page import Row
from ggl.evaluation.plan import Plan, make_plan
from ggl.evaluation.report import report
from ggl.evaluation.scoring import Candidate, Score, Scorer
from ggl.glasses.file import GlassesFile
from ggl.glasses.gate import Gate
from ggl.runtime import devices, distributed
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.files import locked
from ggl.runtime.hub import model_version
from ggl.runtime.outputs import Ledger
from ggl.runtime.seeds import digest


def _fingerprint(tensors: dict[str, Tensor]) -> int:
    return digest(*(tensors[name].float().numpy().tobytes() for name in sorted(tensors)))


def _key(row: GlassesFile) -> int:
    settings = repr(row.config), str(row.gate), model_version(getattr(row.config, "prior", ""))
    return digest(*settings, _fingerprint(row.lora), _fingerprint(row.weights))


def _load(row: GlassesFile, plan: Plan, classifier: Classifier, scorer: Scorer) -> Score:
    """Edit and classify. Under auto, the second batch shows whether compiling would pay."""
    compiler, names, calls = scorer.compiler, plan.oracle_prompts, count(1)
    editor = row.editor(scorer.loader.device, classifier.dtype)
    if is_compiled := compiler.pays(0):
        editor.compile_networks(compiler)

    def score(batch: Batch) -> tuple[Tensor, Tensor]:
        started = time.perf_counter()
        prompts = [names[label] for label in batch.labels.tolist()] if names else None
        edited = editor.edit(batch.images, Context(Noise(scorer.seed, batch.ids), prompts))
        seconds = (time.perf_counter() - started) * len(scorer.loader.data) / scorer.batch
        if next(calls) == 2 and not is_compiled and compiler.pays(seconds):
            editor.compile_networks(compiler)
        return edited, classifier(edited)

    return score


def _overlap(plan: Plan, seen: Seen) -> int:
    return count_copies(plan.test.ids, plan.test.hashes, merged([plan.probe_saw, seen]))


def _report(ledger: Ledger, plan: Plan, scorer: Scorer, context: dict[str, Any]) -> list[Row]:
    outcomes, examples = {"original": scorer.outcome(0, Gate("never"))}, {}
    notes: dict[str, Row] = {"original": {"overlap": _overlap(plan, {})}}
    for name, row in plan.rows.items():
        key = _key(row)
        note: Row = {"edit": described(row.config), "timesteps": timesteps(row.config)}
        note |= {"leaks_label": bool(plan.oracle_prompts)}
        if row.gate != Gate():
            outcomes[f"{name}:edit"] = scorer.outcome(key, Gate())
            notes[f"{name}:edit"] = note | {"policy": "always"}
        outcomes[name] = scorer.outcome(key, row.gate)
        overlap = _overlap(plan, row.seen)
        notes[name] = note | {"policy": str(row.gate), "overlap": overlap}
        if name in plan.runs or not plan.runs:
            examples[name] = scorer.examples(key, outcomes[name].ranks)
    return report(ledger, plan, outcomes, notes, examples, context)


def evaluate(
    paths: list[str],
    given: EvaluateConfig,
    listing: Listing | None = None,
    network: Callable[..., Any] | None = None,
) -> list[Row]:
    """`listing` takes the place of --data, and `network` of --classifier."""
    hardware = given.hardware
    device, dtype, compiler = devices.set_up(hardware.device, hardware.precision, hardware.compile)
    plan = make_plan(paths, given, listing, network)
    config, spec = plan.config, plan.spec
    classifier = load_classifier(spec, device, dtype, network)
    say(f"classifier: {spec.name}; {device}, {dtype}")
    say(f"scoring: {classifier.outputs}")

    def loader(data: Dataset, positions: dict[str, int]) -> Loader:
        editors = [row.config for row in plan.rows.values()]
        sizes = {load_size(editor, data.side, classifier.size) for editor in editors}
        sizes = sizes or {load_size(None, data.side, classifier.size)}
        if len(sizes) > 1:  # every row must see the same images
            raise UserError("the runs work at different sizes; evaluate them apart, or give --size")
        return Loader(data, sizes.pop(), positions, device)

    if plan.probe_images:
        positions = match_classes(spec.classes, spec.classes)
        spec = fit_probe(classifier, spec, loader(plan.probe_images, positions))
    if compiler.pays(0):
        classifier.compile_backbone(compiler)
    test = loader(plan.test, plan.positions)
    context = {
        "data": str(config.dataset.data or "a Dataset"),
        "degrade": config.damage.degrade,
        "difficulty": config.damage.task_difficulty,
        "seed": config.seed,
        "size": test.size,
        "resize": f"squashed to {test.size} px, bilinear; {classifier.resize}",
        "classifier": spec.name,
        "template": spec.template,
        "prompts": spec.prompts,
        "score_among": "data" if spec.among else "all",
        "class_outputs": spec.outputs,
        "oracle_prompts": plan.oracle_prompts,
        "device": device.type if distributed.world_size() > 1 else str(device),
        "dtype": str(dtype),
    }
    version = "" if spec.is_users_code else model_version(spec.model)
    settings = str([context, spec.classes, spec.among, version])
    key = digest(settings, _fingerprint(spec.probe), plan.test.fingerprint())
    if spec.is_users_code:  # its name says nothing of its weights, so its answers name the folder
        with torch.no_grad():
            key = digest(key, _fingerprint({"": classifier(test(test.spans(4)[0]).images).cpu()}))
    # The same job gets the same folder, which is how a repeated command finds its progress.
    job = digest(key, *plan.rows, *map(_key, plan.rows.values()))
    folder, rows = config.out or Path("results", f"{job:016x}"[-8:]), []

    def unedited(batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.images, classifier(batch.images)

    ledger = checked_ledger(folder, config)
    with locked(folder) if distributed.is_main() else nullcontext():
        chunks = folder / ".ggl-chunks"
        scorer = Scorer(
            test, hardware.micro_batch, config.damage, config.seed, chunks, key, compiler
        )
        if spec.is_users_code and distributed.is_main():  # it may have been mended since
            scorer.clear()
        scorer.run(Candidate("original", 0, lambda: unedited, Gate("never")))
        for name, row in plan.rows.items():
            load = partial(_load, row, plan, classifier, scorer)
            scorer.run(Candidate(name, _key(row), load, row.gate))
        if distributed.is_main():
            plan.spec = replace(spec, names=tuple(classifier.outputs.names))
            rows = _report(ledger, plan, scorer, context)
            scorer.clear()
    return distributed.gathered(rows)[0]
