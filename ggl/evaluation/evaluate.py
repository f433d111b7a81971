"""Wires an evaluation: the classifier alone, the untuned prior and each run, on one test set."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.classifiers.pseudo_labels import with_pseudo_labels
from ggl.config import EvaluateConfig
from ggl.data.copies import merged
from ggl.data.dataset import Dataset
from ggl.data.listing import Listing
from ggl.data.loader import Loader, make_loader
from ggl.editors.choice import keeps_own_size, load_size
from ggl.editors.configs import EditorConfig
from ggl.evaluation.baselines import baselines
from ggl.evaluation.candidates import candidates, fingerprint, key_of
from ggl.evaluation.folder import checked_ledger
from ggl.evaluation.plan import Plan, make_plan
from ggl.evaluation.report import report
from ggl.evaluation.scoring import Candidate, Outcome, Scorer
from ggl.evaluation.statistics import summarise
from ggl.evaluation.verdicts import Row
from ggl.glasses.gate import Gate
from ggl.runtime import devices, distributed
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.files import locked
from ggl.runtime.hub import model_version
from ggl.runtime.outputs import Ledger
from ggl.runtime.seeds import digest


def evaluate(
    paths: list[str],
    given: EvaluateConfig,
    listing: Listing | None = None,
    network: Callable[..., Any] | None = None,
) -> list[Row]:
    """`listing` takes the place of --data, and `network` of --classifier."""
    hardware = given.hardware
    device, dtype, compiler = devices.set_up(hardware.device, hardware.precision, hardware.compile)
    if given.baselines and distributed.world_size() > 1:
        raise UserError("--baselines runs as one process; start it without torchrun")

    # 1. Decide what to score, and load the classifier.
    plan = make_plan(paths, given, listing, network)
    config = plan.config
    editors = [row.config for row in plan.rows.values()]
    antialias = not any(editor.squashes for editor in editors)
    classifier = load_classifier(plan.spec, device, dtype, network, antialias, plan.test.side)
    say(f"classifier: {plan.spec.name}; {device}, {dtype}")
    say(f"scoring: {classifier.outputs}")

    # 2. Load the images, and label those that have no labels.
    def loader(data: Dataset, positions: dict[str, int]) -> Loader:
        is_whole = keeps_own_size(editors, config.damage)
        size = None if is_whole else _shared_size(editors, data.side, classifier)
        return make_loader(data, size, positions, device)

    if plan.spec.needs_fitting and (training := plan.training):
        plan.spec = fit_probe(classifier, plan.spec, loader(training.train, training.positions))
    test = loader(plan.test, plan.positions)
    if not plan.has_labels:
        test = with_pseudo_labels(test, classifier)
        plan.test, plan.positions = test.data, dict(test.positions)
    if compiler.pays(0):
        classifier.compile_backbone(compiler)

    # 3. The same job gets the same folder, which is how a repeated command finds its progress.
    context = _context(plan, test, classifier)
    key = _key(plan, context, test, classifier)
    job = digest(
        key, *plan.rows, *map(key_of, plan.rows.values()), *["baselines"] * config.baselines
    )
    folder, rows = config.out or Path("results", f"{job:016x}"[-8:]), []

    # 4. Score each row, and report.
    ledger = checked_ledger(folder, config)
    with locked(folder) if distributed.is_main() else nullcontext():
        chunks = folder / ".ggl-chunks"
        scorer = Scorer(
            test, hardware.micro_batch, config.damage, config.seed, chunks, key, compiler
        )
        if plan.spec.is_users_code and distributed.is_main():  # it may have been mended since
            scorer.clear()
        found = candidates(plan, classifier, scorer)
        if config.baselines:
            context["skipped"] = {}
            found = chain(found, baselines(plan, classifier, scorer, context["skipped"]))
        scored = [(_scored(candidate, plan, scorer), note) for candidate, note in found]
        if distributed.is_main():
            plan.spec = replace(plan.spec, names=tuple(classifier.outputs.names))
            rows = _report(ledger, plan, scorer, scored, context)
            scorer.clear()
    return distributed.gathered(rows)[0]


def _shared_size(editors: list[EditorConfig], side: int, classifier: Classifier) -> int:
    """Every row must see the same images."""
    sizes = {load_size(editor, side, classifier.size) for editor in editors}
    if len(sizes) > 1:
        raise UserError("the runs work at different sizes; evaluate them apart, or give --size")
    return sizes.pop() if sizes else load_size(None, side, classifier.size)


def _context(plan: Plan, test: Loader, classifier: Classifier) -> dict[str, Any]:
    """What results.json says was measured."""
    config, spec = plan.config, plan.spec
    shrinking = "then to a square no larger than the classifier wants, antialiased; "
    return {
        "data": str(config.dataset.data or "a Dataset"),
        "degrade": config.damage.degrade,
        "difficulty": config.damage.task_difficulty,
        "clean": config.damage.clean and str(config.damage.clean),
        "top1": "accuracy" if plan.has_labels else "agreement",
        "seed": config.seed,
        "size": test.size,
        "resize": f"{test}; {shrinking * classifier.antialias}{classifier.resize}",
        "classifier": spec.name,
        "template": spec.template,
        "prompts": spec.prompts,
        "score_among": "data" if spec.among else "all",
        "class_outputs": spec.outputs,
        "oracle_prompts": plan.oracle_prompts,
        "device": test.device.type if distributed.world_size() > 1 else str(test.device),
        "dtype": str(classifier.dtype),
    }


@torch.no_grad()
def _key(plan: Plan, context: dict[str, Any], test: Loader, classifier: Classifier) -> int:
    """Of everything that all rows' logits depend on."""
    spec = plan.spec
    if spec.is_users_code:  # its name says nothing of its weights, so its answers stand for them
        version = str(fingerprint({"": classifier(next(test.batches(test.spans(4))).images).cpu()}))
    else:
        version = model_version(spec.model)
    settings = str([context, spec.classes, spec.among, version])
    return digest(settings, fingerprint(spec.probe), plan.test.fingerprint())


def _scores_clean(plan: Plan) -> bool:
    """Baselines that change the classifier may harm it on clean images, so all rows show that."""
    return plan.config.baselines and plan.config.damage.leaves_clean_targets


def _scored(candidate: Candidate, plan: Plan, scorer: Scorer) -> Candidate:
    """The candidate, once its results are on disk."""
    loaded = candidate._replace(load=cache(candidate.load))
    scorer.run(loaded)
    if _scores_clean(plan):
        replace(scorer, clean=True).run(loaded)
    return candidate


def _report(
    ledger: Ledger,
    plan: Plan,
    scorer: Scorer,
    scored: list[tuple[Candidate, Row]],
    context: dict[str, Any],
) -> list[Row]:
    outcomes, notes, examples = dict[str, Outcome](), dict[str, Row](), {}

    def add(name: str, key: int, gate: Gate, note: Row) -> None:
        outcomes[name], notes[name] = scorer.outcome(key, gate), note
        if _scores_clean(plan):
            ranks = replace(scorer, clean=True).outcome(key, gate).ranks.numpy()
            note["clean_top1"] = summarise(plan.test.items, ranks, ranks)["top1"]

    for (name, key, _, gate), note in scored:
        glasses = plan.rows.get(name)
        if glasses and gate != Gate():
            add(f"{name}:edit", key, Gate(), note | {"policy": "always"})
        seen = merged([plan.probe_saw, glasses.seen if glasses else {}])
        add(name, key, gate, note | {"overlap": plan.test.overlap(seen)})
        if glasses and (name in plan.runs or not plan.runs):
            examples[name] = scorer.examples(key, outcomes[name].ranks)
    return report(ledger, plan, outcomes, notes, examples, context)
