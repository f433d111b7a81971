"""From flags to what an evaluation will score, with every cheap check first."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import CLIP, ORACLE_TEMPLATE, SAMPLE, SMALL_IMAGE, EvaluateOptions, TrainOptions
from ggl.data.dataset import Dataset, typical_side
from ggl.data.listing import Item, Listing
from ggl.data.names import WORDNET_ID, prompts_for
from ggl.data.readers.discover import discover
from ggl.data.splits import check_trainable, for_training
from ggl.editors.choice import check_edit, usual_edit, with_flags
from ggl.evaluation.testset import items_to_score, seen_by, training_data, with_default_data
from ggl.glasses.file import GlassesFile, choose_classifier, read_glasses
from ggl.priors.loading import PriorFiles
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, same_model


def _named(paths: list[str]) -> dict[str, GlassesFile]:
    """Each run under its folder's name, or under its path where names would clash."""
    names = [Path(p).stem if Path(p).is_file() else Path(p).resolve().name for p in paths]
    taken = ["original", "base", *names]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): read_glasses(path)
        for name, path in zip(names, paths, strict=True)
    }


def _with_bases(
    adapters: dict[str, GlassesFile], options: EvaluateOptions, side: int
) -> dict[str, GlassesFile]:
    """The rows after `original`: flags applied, and an untuned prior for each way of editing."""
    rows: dict[str, GlassesFile] = {}
    if not adapters and options.base:
        edit = usual_edit(options, side, options.recipe or "restore")[1]
        rows["base"] = GlassesFile(with_flags(edit, options))
    for name, adapter in adapters.items():
        if options.recipe not in (None, adapter.edit.recipe):
            raise UserError(f"{name} has the {adapter.edit.recipe} recipe; drop --recipe")
        adapter = adapter.with_edit(with_flags(adapter.edit, options))
        if options.base and adapter.edit not in [row.edit for row in rows.values()]:
            rows[f"base:{name}" if rows else "base"] = GlassesFile(adapter.edit)
        rows[name] = adapter
    if len({row.edit.size for row in rows.values()}) > 1:  # images are loaded at one size
        raise UserError("the runs work at different sizes; evaluate them apart, or give --size")
    for row in rows.values():
        files = PriorFiles(row.edit.prior)
        check_edit(row.edit, files, oracle=options.prompt == "oracle")
        files.check_lora(row.lora)
    return rows


def _classifier_choice(
    options: EvaluateOptions, specs: list[ClassifierSpec]
) -> str | ClassifierSpec:
    if options.classifier:
        name = absolute_classifier(options.classifier)
        held = (spec for spec in specs if spec.probe and same_model(spec.name, name))
        return next((replace(spec, name=name) for spec in held), name)
    if len({spec.name for spec in specs}) > 1:
        raise UserError("the runs have different classifiers; choose one with --classifier")
    if not all(spec.same_as(specs[0]) for spec in specs):
        say("the runs' probes or prompts differ; every row uses the first run's classifier")
    return specs[0] if specs else CLIP


def _probe_data(options: EvaluateOptions, listing: Listing, first: GlassesFile | None) -> Listing:
    """Where a new probe learns its head. Never the images that are about to be scored."""
    if options.train_data:
        return discover(options.train_data, options.class_names)
    path, names = training_data(first) if first else (None, None)
    if path and path.exists():
        return discover(path, names)
    if "train" in listing.splits and len(listing.splits) > 1:
        return listing
    raise UserError("a new probe needs training images; give them in --train-data")


@dataclass
class Plan:
    options: EvaluateOptions
    rows: dict[str, GlassesFile]  # those after `original`
    spec: ClassifierSpec
    positions: dict[str, int]  # each test class's place among the logits
    test: Dataset
    probe_images: Dataset | None  # for a probe that has no head yet
    probe_saw: set[int]  # by content
    oracle_prompts: list[str]  # by class, if they were asked for
    is_imagenet: bool
    runs: dict[str, str]  # the paths that were given, by their rows' names

    @property
    def on_sample(self) -> bool:
        return self.options.data == SAMPLE


def make_plan(
    paths: list[str], given: EvaluateOptions, listing: Listing | None = None, network: object = None
) -> Plan:
    has_data = bool(given.data or listing)
    if not paths and not has_data:
        raise UserError("there is no run to evaluate; run train_sft.py first, or give --data")
    paths = list(dict.fromkeys(paths))
    named = _named(paths)
    adapters = list(named.values())
    first = adapters[0] if adapters else None
    options = given if has_data else with_default_data(given, first)
    if first and options.difficulty is None:
        options = replace(options, difficulty=first.training.get("difficulty"))
    listing = listing or discover(options.data or SAMPLE, options.class_names, options.download)
    say(f"data: {listing}")

    specs = [adapter.classifier for adapter in adapters if adapter.classifier]
    choice = _classifier_choice(options, specs) if network is None else own_name(network)
    earlier = next((spec for spec in specs if spec.is_users_code), None)
    spec, positions = choose_classifier(choice, listing.classes, options.template, earlier)
    # A borrowed probe has met its own run's images, whether or not that run is being scored.
    borrowed = isinstance(choice, str) and not CLASSIFIER_NAME.fullmatch(choice) and spec.probe
    lenders = [read_glasses(str(choice))] if borrowed else []
    probe_items: list[Item] = []
    if spec.needs_fitting:
        source = _probe_data(options, listing, first)
        check_trainable(source)
        spec = replace(spec, classes=source.classes)
        spec, positions = choose_classifier(spec, listing.classes, None)
        probe_items = for_training(source, TrainOptions.validation_size).train
    if given.class_names:  # they replace the names that the run stored
        renamed = {positions[label.id]: label for label in listing.classes}
        spec = replace(spec, classes=[renamed.get(i, old) for i, old in enumerate(spec.classes)])
    prompts = prompts_for(spec.classes, ORACLE_TEMPLATE) if options.prompt == "oracle" else []

    trained_on = {item.source for item in probe_items}
    trained_on = trained_on.union(*(seen_by(run, "sources") for run in adapters + lenders))
    items = items_to_score(listing, options, trained_on, has_data)
    side = typical_side(items)
    rows = _with_bases(named, options, side)

    test = Dataset.checked(items, options.skip_unreadable)
    degraded = f", degraded by {' '.join(options.degrade)}" if options.degrade else ""
    say(f"kept: {len(test):,} to test on{degraded}")
    probe_images = Dataset.checked(probe_items, options.skip_unreadable) if probe_items else None
    probe_saw = set(probe_images.ids if probe_images else ())
    probe_saw = probe_saw.union(*(seen_by(lender, "images") for lender in lenders))
    is_imagenet = side > SMALL_IMAGE and all(map(WORDNET_ID.fullmatch, listing.names))
    runs = dict(zip(named, paths, strict=True))
    return Plan(
        options, rows, spec, positions, test, probe_images, probe_saw, prompts, is_imagenet, runs
    )
