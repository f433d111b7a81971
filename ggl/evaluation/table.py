"""The paper's table: the classifier alone, the untuned prior, and each run."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ggl import hardware
from ggl.adapter import Adapter, choose_classifier, read_adapter
from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.classifiers.spec import ClassifierSpec
from ggl.console import say
from ggl.data.dataset import Batch, Dataset, Loader
from ggl.data.discover import discover
from ggl.data.listing import Listing
from ggl.data.names import WORDNET_ID, match_classes, prompts_for
from ggl.data.splits import for_training
from ggl.diffusion.noise import Noise
from ggl.digest import digest
from ggl.editor import check_edit, default_prior, with_flags
from ggl.errors import UserError
from ggl.evaluation.report import report
from ggl.evaluation.scoring import EditFn, Outcome, Scorer, batch_for
from ggl.evaluation.testset import find_test_set, seen_by, training_data, with_default_data
from ggl.files import locked
from ggl.hub import absolute_classifier
from ggl.policy import Policy
from ggl.prior import PriorFiles
from ggl.settings import (
    CLIP,
    ORACLE_TEMPLATE,
    SAMPLE,
    SAMPLE_CLASSIFIER,
    SMALL_IMAGE,
    EvaluateOptions,
    TrainOptions,
    default_edit,
)


def _named(paths: list[str]) -> dict[str, Adapter]:
    """Each run under its folder's name, or under its path where names would clash."""
    names = [Path(p).stem if Path(p).is_file() else Path(p).resolve().name for p in paths]
    taken = ["original", "base", *names]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): read_adapter(path)
        for name, path in zip(names, paths, strict=True)
    }


def _with_bases(
    adapters: dict[str, Adapter], options: EvaluateOptions, side: int
) -> dict[str, Adapter]:
    """The rows after `original`: flags applied, and an untuned prior for each way of editing."""
    rows: dict[str, Adapter] = {}
    if not adapters and options.base:
        files, size = default_prior(options, side)
        edit = default_edit(files.name, size, options.recipe or "restore")
        rows["base"] = Adapter(with_flags(edit, options))
    for name, adapter in adapters.items():
        if options.recipe not in (None, adapter.edit.recipe):
            raise UserError(f"{name} has the {adapter.edit.recipe} recipe; drop --recipe")
        adapter = adapter.with_edit(with_flags(adapter.edit, options))
        if options.base and adapter.edit not in [row.edit for row in rows.values()]:
            rows[f"base:{name}" if rows else "base"] = Adapter(adapter.edit)
        rows[name] = adapter
    for row in rows.values():
        files = PriorFiles(row.edit.prior)
        check_edit(row.edit, files, oracle=options.prompt == "oracle")
        files.check_lora(row.lora)
    return rows


def _classifier_choice(options: EvaluateOptions, adapters: list[Adapter]) -> str | ClassifierSpec:
    specs = [adapter.classifier for adapter in adapters if adapter.classifier]
    if options.classifier:
        name = absolute_classifier(options.classifier)
        return next((spec for spec in specs if spec.name == name and spec.probe), name)
    if len({spec.name for spec in specs}) > 1:
        raise UserError("the runs have different classifiers; choose one with --classifier")
    return specs[0] if specs else SAMPLE_CLASSIFIER if options.data == SAMPLE else CLIP


def _probe_data(options: EvaluateOptions, listing: Listing, first: Adapter | None) -> Listing:
    """Where a new probe learns its head. Never the images that are about to be scored."""
    if options.train_data:
        return discover(options.train_data, options.class_names)
    path, names = training_data(first) if first else (None, None)
    if path and path.exists():
        return discover(path, names)
    if "train" in listing.splits and len(listing.splits) > 1:
        return listing
    raise UserError("a new probe needs training images; give them in --train-data")


def _fingerprint(tensors: dict[str, Tensor]) -> int:
    return digest(*(tensors[name].float().numpy().tobytes() for name in sorted(tensors)))


def _edit_fn(
    adapter: Adapter, options: EvaluateOptions, scorer: Scorer, names: list[str]
) -> EditFn:
    """The edit of a batch. It compiles itself once its second batch shows that to be worth it."""
    device, calls = scorer.loader.device, 0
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
            if hardware.should_compile("auto", device, seconds):
                editor.compile()
                scorer.pads = True
        return edited

    return edit


def _load_classifier(
    options: EvaluateOptions, listing: Listing, adapters: list[Adapter], sizes: list[int]
) -> tuple[Classifier, ClassifierSpec, dict[str, int], set[int]]:
    """Also each test class's place in the logits, and the images that a new probe learned from."""
    device = hardware.pick_device(options.device)
    choice = _classifier_choice(options, adapters)
    spec, positions = choose_classifier(choice, listing.classes, options.template)
    train = None
    if spec.needs_fitting:
        source = _probe_data(options, listing, next(iter(adapters), None))
        spec = replace(spec, classes=source.classes)
        spec, positions = choose_classifier(spec, listing.classes, None)
        items = for_training(source, TrainOptions.validation_size).train
        train = Dataset.checked(items, options.skip_unreadable)
    classifier = load_classifier(spec, device, hardware.pick_dtype(device, options.precision))
    if train:
        size = max([min(train.side, classifier.size), *sizes])
        places = match_classes(spec.classes, spec.classes)
        spec = fit_probe(classifier, spec, Loader(train, size, places, device))
    return classifier, spec, positions, set(train.ids if train else ())


def evaluate(paths: list[str], given: EvaluateOptions) -> None:
    device = hardware.pick_device(given.device)
    compiles = hardware.should_compile(given.compile, device, 0)
    hardware.keep_freed_memory()
    adapters = _named(paths)
    options = with_default_data(given, next(iter(adapters.values()), None))
    listing, data = find_test_set(options, adapters.values(), given.data is not None)
    rows = _with_bases(adapters, options, data.side)
    oracle = options.prompt == "oracle"
    if oracle:
        prompts_for(listing.classes, ORACLE_TEMPLATE)
    sizes = [row.edit.size for row in rows.values()]
    classifier, spec, positions, fitted_on = _load_classifier(
        options, listing, list(adapters.values()), sizes
    )
    say(f"classifier: {spec.name}; {device}, {classifier.dtype}")
    if compiles:
        classifier.compile_backbone()
    oracle_prompts = prompts_for(spec.classes, ORACLE_TEMPLATE) if oracle else []

    loader = Loader(data, max([min(data.side, classifier.size), *sizes]), positions, device)
    context: dict[str, Any] = {
        "data": str(options.data),
        "degrade": options.degrade,
        "seed": options.seed,
        "size": loader.size,
        "classifier": spec.name,
        "template": spec.template,
        "device": str(device),
        "dtype": str(classifier.dtype),
    }
    key = digest(str(context), str(spec.classes), _fingerprint(spec.probe), data.fingerprint())
    keys = {
        name: digest(str(row.edit), _fingerprint(row.lora), _fingerprint(row.tone), oracle)
        for name, row in rows.items()
    }
    folder = options.out or Path("results", f"{digest(key, str(keys)):016x}"[-8:])
    with locked(folder):
        batch = batch_for(loader, options.micro_batch)
        scorer = Scorer(
            loader,
            classifier,
            batch,
            options.degrade,
            options.seed,
            folder / ".chunks",
            key,
            compiles,
        )
        original = scorer.run("original", 0, lambda: lambda batch: batch.images)
        outcomes: dict[str, Outcome] = {
            "original": scorer.outcome(original, original, Policy("never"))
        }
        notes: dict[str, dict[str, Any]] = {
            "original": {"overlap": sum(i in fitted_on for i in data.ids)}
        }
        for name, row in rows.items():
            edited = scorer.run(
                name, keys[name], partial(_edit_fn, row, options, scorer, oracle_prompts)
            )
            note: dict[str, Any] = {"edit": asdict(row.edit), "leaks_label": oracle}
            if row.policy != Policy():
                outcomes[f"{name}:edit"] = scorer.outcome(original, edited, Policy())
                notes[f"{name}:edit"] = note | {"policy": "always"}
            outcomes[name] = scorer.outcome(original, edited, row.policy)
            seen = seen_by(row, "images")
            notes[name] = note | {
                "policy": str(row.policy),
                "overlap": sum(i in seen for i in data.ids),
            }
        imagenet = data.side > SMALL_IMAGE and all(map(WORDNET_ID.fullmatch, listing.names))
        report(folder, data.items, spec.classes, outcomes, notes, context, imagenet)
        scorer.clear()
