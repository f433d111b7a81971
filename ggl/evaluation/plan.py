"""From flags to what an evaluation will score, with every cheap check first."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import (
    CLIP,
    SAMPLE,
    SMALL_IMAGE,
    ClassifierOptions,
    DamageOptions,
    EvaluateConfig,
)
from ggl.data.copies import Seen, merged
from ggl.data.dataset import Dataset, typical_side
from ggl.data.listing import Listing
from ggl.data.names import WORDNET_ID, match_classes
from ggl.data.readers.discover import read_data
from ggl.data.splits import check_trainable, checked_split
from ggl.editors.building import checked_prior
from ggl.editors.choice import check_kind, flags_of, unused_flags, usual_config, with_flags
from ggl.editors.configs import DiffusionConfig
from ggl.evaluation.testset import (
    checked_test_set,
    items_to_score,
    training_source,
    with_default_data,
)
from ggl.glasses.classifier_choice import choose_classifier, lender
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.glasses.gate import Gate
from ggl.priors.loading import PriorFiles
from ggl.recipes import METHODS
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, same_model
from ggl.runtime.records import refuse_unused, updated
from ggl.runtime.runs import INIT


def _named(paths: list[str]) -> dict[str, GlassesFile]:
    """Each run under its folder's name, or under its path where names would clash."""
    names = [Path(p).stem if Path(p).is_file() else Path(p).resolve().name for p in paths]
    taken = ["original", "base", *names]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): read_glasses(path)
        for name, path in zip(names, paths, strict=True)
    }


def _rows(
    glasses: dict[str, GlassesFile], paths: dict[str, str], config: EvaluateConfig, side: int
) -> tuple[dict[str, GlassesFile], dict[str, str]]:
    """The rows after `original`, with flags applied; and the row from which each run started."""
    rows, starts = dict[str, GlassesFile](), dict[str, str]()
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
            same = (n for n, row in rows.items() if row.config == untuned.config and not row.lora)
            starts[name] = next(same, f"base:{name}" if "base" in rows else "base")
            rows.setdefault(starts[name], untuned)
        if config.base and (init := Path(paths[name], INIT)).is_file():
            start, starts[name] = read_glasses(init), f"start:{name}"
            as_the_run = with_flags(start.config, flags_of(file.config))
            rows[starts[name]] = replace(start, config=as_the_run, gate=Gate())
        rows[name] = file
    for row in rows.values():
        if isinstance(row.config, DiffusionConfig):
            checked_prior(row.config, row.lora).check_prompt(options.prompt or "")
    return rows, starts


def _oracle_prompts(rows: dict[str, GlassesFile], spec: ClassifierSpec) -> list[str]:
    priors = (row.config.prior for row in rows.values() if isinstance(row.config, DiffusionConfig))
    prompts = {tuple(PriorFiles(prior).oracle_prompts(spec.classes)) for prior in priors}
    if len(prompts) > 1:
        raise UserError("the runs' priors take different oracle prompts; evaluate them apart")
    return list(next(iter(prompts), ()))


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


def _earlier(choice: str | ClassifierSpec, specs: list[ClassifierSpec]) -> ClassifierSpec | None:
    """The run that knows best how the chosen classifier's outputs are tied to classes."""
    name = choice if isinstance(choice, str) else choice.name
    is_code = not CLASSIFIER_NAME.fullmatch(name)
    tied = [spec for spec in specs if spec.is_users_code or spec.has_own_head]
    return min(tied, key=lambda s: (s.name != name, s.is_users_code != is_code), default=None)


class TrainingImages(NamedTuple):
    train: Dataset
    validation: Dataset
    positions: dict[str, int]  # of the classes that the classifier knows
    has_labels: bool
    damage: DamageOptions


@dataclass
class Plan:
    config: EvaluateConfig
    rows: dict[str, GlassesFile]  # those after `original`
    spec: ClassifierSpec
    positions: dict[str, int]  # each test class's place among the logits
    test: Dataset
    training: TrainingImages | None  # for a probe that has no head yet, and for baselines
    probe_saw: Seen
    oracle_prompts: list[str]  # by class, if they were asked for
    is_imagenet: bool
    runs: dict[str, str]  # the paths that were given, by their rows' names
    starts: dict[str, str]  # the row from which each run started
    has_labels: bool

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
    listing = read_data(dataset, listing, damage)

    specs = [file.classifier for file in glasses if file.classifier]
    choice = _classifier_choice(config.model, specs) if network is None else own_name(network)
    earlier = _earlier(choice, specs)
    spec, positions = choose_classifier(choice, listing, config.model, earlier)
    # A file may list its classes in an order of its own, which the run doesn't record.
    if specs and Path(glasses[0].training.data or "").suffix.lower() not in (".npz", ".csv"):
        spec = replace(spec, run_classes=tuple(specs[0].classes))
    # A run's probe has met that run's images, whichever row it scores.
    owners = [f for f in glasses if f.classifier and f.classifier.probe is spec.probe]
    probe_saw = [file.seen for file in (*owners, lender(choice, spec)) if file and spec.probe]
    needs_probe = spec.needs_fitting
    needs_training = needs_probe or config.baselines
    origin = training_source(config, listing, first) if needs_training else None
    source = origin and origin.listing
    if needs_probe:
        if source is None:
            raise UserError("a new probe needs training images; give them in --train-data")
        check_trainable(source)
        spec = replace(spec, classes=source.classes)
        spec, positions = choose_classifier(spec, listing, config.model)
    if given.dataset.class_names:  # they replace the names that the run stored
        renamed = {positions[label.id]: label for label in listing.classes}
        spec = replace(spec, classes=[renamed.get(i, old) for i, old in enumerate(spec.classes)])

    items = items_to_score(listing, config.subset, has_data)
    side = typical_side(items)
    runs = dict(zip(named, paths, strict=True))
    rows, starts = _rows(named, runs, config, side)
    unused = unused_flags([row.config for row in rows.values()], config.edit)
    unused |= spec.unused_flags() | damage.unused_flags()
    unused |= {} if needs_training else {"train_data": "no new probe or baseline is fitted"}
    refuse_unused(given, EvaluateConfig(), unused)
    prompts = _oracle_prompts(rows, spec) if config.edit.prompt == "oracle" else []

    training = None
    if origin and source:
        if spec.has_own_head and not spec.among:  # it also knows classes that only training has
            known = match_classes(source.classes, spec.classes)
            others = [label for label in source.classes if label.id not in known]
            spec = replace(spec, classes=spec.classes + others)
        train, validation, _ = checked_split(source, origin.validation_size, origin.dataset)
        known = match_classes(source.classes, spec.classes) if source.names else {"": 0}
        training = TrainingImages(train, validation, known, bool(source.names), origin.damage)
    # What a new probe or a baseline has met is kept out of the test.
    met = [data.record(with_sources=True) for data in training[:2]] if training else []
    probe_saw += met[:1] if needs_probe else []
    records = [*probe_saw, *(met if config.baselines else ()), *(file.seen for file in glasses)]
    test = checked_test_set(items, config, records)
    degraded = f", degraded by {' '.join(damage.degrade)}" if damage.degrade else ""
    say(f"kept: {len(test):,} to test on{degraded}")
    is_imagenet = side > SMALL_IMAGE and all(map(WORDNET_ID.fullmatch, listing.names or [""]))
    return Plan(
        config=config,
        rows=rows,
        spec=spec,
        positions=positions,
        test=test,
        training=training,
        probe_saw=merged(probe_saw),
        oracle_prompts=prompts,
        is_imagenet=is_imagenet,
        runs=runs,
        starts=starts,
        has_labels=bool(listing.names),
    )
