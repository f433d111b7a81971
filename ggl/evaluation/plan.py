"""From flags to what an evaluation will score, with every cheap check first."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import (
    CLIP,
    ORACLE_TEMPLATE,
    SAMPLE,
    SMALL_IMAGE,
    ClassifierOptions,
    EvaluateConfig,
    RunOptions,
)
from ggl.data.copies import Seen, merged
from ggl.data.dataset import Dataset, typical_side
from ggl.data.listing import Listing
from ggl.data.names import WORDNET_ID, prompts_for
from ggl.data.readers.discover import discover, read_data
from ggl.data.splits import check_trainable, checked_split
from ggl.editors.building import checked_prior
from ggl.editors.choice import check_kind, unused_flags, usual_config, with_flags
from ggl.editors.configs import DiffusionConfig
from ggl.evaluation.testset import (
    checked_test_set,
    items_to_score,
    training_data,
    with_default_data,
)
from ggl.glasses.classifier_choice import choose_classifier, lender
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.recipes import METHODS
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import absolute_classifier, same_model
from ggl.runtime.records import refuse_unused, updated


def _named(paths: list[str]) -> dict[str, GlassesFile]:
    """Each run under its folder's name, or under its path where names would clash."""
    names = [Path(p).stem if Path(p).is_file() else Path(p).resolve().name for p in paths]
    taken = ["original", "base", *names]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): read_glasses(path)
        for name, path in zip(names, paths, strict=True)
    }


def _with_bases(
    glasses: dict[str, GlassesFile], config: EvaluateConfig, side: int
) -> dict[str, GlassesFile]:
    """The rows after `original`: flags applied, and an untuned prior for each way of editing."""
    rows: dict[str, GlassesFile] = {}
    method = config.edit.method or METHODS.get(config.recipe or "")
    options = updated(config.edit, {"method": method})
    if not glasses and config.base:
        if options.editor == "restorer":
            raise UserError("an untrained restorer changes nothing; name glasses, such as photos")
        rows["base"] = GlassesFile(with_flags(usual_config(options, side), options))
    for name, file in glasses.items():
        check_kind(file.config, options, name)
        file = replace(file, config=with_flags(file.config, options))
        if config.base and isinstance(file.config, DiffusionConfig):
            untuned = GlassesFile(file.config.untuned())
            if not any(row.config == untuned.config and not row.lora for row in rows.values()):
                rows[f"base:{name}" if "base" in rows else "base"] = untuned
        rows[name] = file
    for row in rows.values():
        if isinstance(row.config, DiffusionConfig):
            checked_prior(row.config, row.lora).check_prompt(options.prompt or "")
    return rows


def _classifier_choice(
    options: ClassifierOptions, specs: list[ClassifierSpec]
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


def _probe_data(config: EvaluateConfig, listing: Listing, first: GlassesFile | None) -> Listing:
    """Where a new probe learns its head. Never the images that are about to be scored."""
    if config.train_data:
        return discover(
            config.train_data, config.dataset.class_names, depth=config.dataset.bit_depth
        )
    path, names, depth = training_data(first) if first else (None, None, None)
    if path and path.exists():
        return discover(path, names, depth=depth)
    if "train" in listing.splits and len(listing.splits) > 1:
        return listing
    raise UserError("a new probe needs training images; give them in --train-data")


@dataclass
class Plan:
    config: EvaluateConfig
    rows: dict[str, GlassesFile]  # those after `original`
    spec: ClassifierSpec
    positions: dict[str, int]  # each test class's place among the logits
    test: Dataset
    probe_images: Dataset | None  # for a probe that has no head yet
    probe_saw: Seen
    oracle_prompts: list[str]  # by class, if they were asked for
    is_imagenet: bool
    runs: dict[str, str]  # the paths that were given, by their rows' names

    @property
    def on_sample(self) -> bool:
        return self.config.dataset.data == SAMPLE


def make_plan(
    paths: list[str], given: EvaluateConfig, listing: Listing | None = None, network: object = None
) -> Plan:
    has_data = bool(given.dataset.data or listing)
    if not paths and not has_data:
        raise UserError("there is no run to evaluate; run train_sft.py first, or give --data")
    paths = list(dict.fromkeys(paths))
    named = _named(paths)
    glasses = list(named.values())
    first = glasses[0] if glasses else None
    config = given if has_data else with_default_data(given, first)
    if first and config.damage.difficulty is None:
        config = updated(config, {"difficulty": first.training.difficulty})
    dataset, damage = config.dataset, config.damage
    listing = read_data(dataset, listing)

    specs = [file.classifier for file in glasses if file.classifier]
    choice = _classifier_choice(config.model, specs) if network is None else own_name(network)
    earlier = next((spec for spec in specs if spec.is_users_code or spec.has_own_head), None)
    spec, positions = choose_classifier(choice, listing, config.model, earlier)
    spec = replace(spec, run_classes=tuple(specs[0].classes)) if specs else spec
    # A run's probe has met that run's images, whichever row it scores.
    owners = [f for f in glasses if f.classifier and f.classifier.probe is spec.probe]
    probe_saw = [file.seen for file in (*owners, lender(choice, spec)) if file and spec.probe]
    source = None
    if spec.needs_fitting:
        source = _probe_data(config, listing, first)
        check_trainable(source)
        spec = replace(spec, classes=source.classes)
        spec, positions = choose_classifier(spec, listing, config.model)
    if given.dataset.class_names:  # they replace the names that the run stored
        renamed = {positions[label.id]: label for label in listing.classes}
        spec = replace(spec, classes=[renamed.get(i, old) for i, old in enumerate(spec.classes)])
    prompts = prompts_for(spec.classes, ORACLE_TEMPLATE) if config.edit.prompt == "oracle" else []

    items = items_to_score(listing, config.subset, has_data)
    side = typical_side(items)
    rows = _with_bases(named, config, side)
    unused = unused_flags([row.config for row in rows.values()], config.edit)
    unused |= spec.unused_flags() | damage.unused_flags()
    unused |= {} if source else {"train_data": "no new probe is fitted"}
    refuse_unused(given, EvaluateConfig(), unused)

    probe_images = checked_split(source, RunOptions.validation_size, dataset)[0] if source else None
    probe_saw += [probe_images.record(with_sources=True)] if probe_images else []
    test = checked_test_set(items, config, [*probe_saw, *(file.seen for file in glasses)])
    degraded = f", degraded by {' '.join(damage.degrade)}" if damage.degrade else ""
    say(f"kept: {len(test):,} to test on{degraded}")
    is_imagenet = side > SMALL_IMAGE and all(map(WORDNET_ID.fullmatch, listing.names))
    runs = dict(zip(named, paths, strict=True))
    return Plan(
        config,
        rows,
        spec,
        positions,
        test,
        probe_images,
        merged(probe_saw),
        prompts,
        is_imagenet,
        runs,
    )
