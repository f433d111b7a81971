"""Which images an evaluation scores, and which of them a run has already seen."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ggl.config import SAMPLE, DamageOptions, DataOptions, EvaluateConfig, RunOptions, SubsetOptions
from ggl.data.copies import Seen, merged
from ggl.data.corruptions import STANDARD
from ggl.data.dataset import Dataset
from ggl.data.listing import Item, Listing
from ggl.data.readers.discover import read_data
from ggl.data.splits import for_testing, subset
from ggl.glasses.file import GlassesFile, Provenance
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.records import flattened, updated


def training_data(glasses: GlassesFile | None) -> dict[str, Any]:
    """The settings that name the run's data. Without a run, they are all unset."""
    training = glasses.training if glasses else Provenance()
    names = "data", "clean", "class_names", "bit_depth"
    settings = {name: getattr(training, name) for name in names}
    return settings | {"data": SAMPLE} if training.sample else settings


def with_default_data(config: EvaluateConfig, first: GlassesFile | None) -> EvaluateConfig:
    """Without --data, test on what the first run held out, degraded as in its training."""
    if first and first.training.own_dataset:
        raise UserError(
            "the run was trained on a program's own Dataset; give test images in --data"
        )
    own = training_data(first)
    if own["data"] in (None, SAMPLE):
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    own["degrade"] = first.training.degrade if first and own["data"] else ("all",)
    own["data"], given = own["data"] or SAMPLE, flattened(config)
    return updated(config, {name: given[name] or value for name, value in own.items()})


class TrainingSource(NamedTuple):
    listing: Listing
    dataset: DataOptions
    damage: DamageOptions
    validation_size: int = RunOptions.validation_size


def training_source(
    config: EvaluateConfig, listing: Listing, first: GlassesFile | None
) -> TrainingSource | None:
    """What a new probe or a baseline learns from. Never the images that are about to be scored.

    The run's own data comes with the run's damage and split, so that the comparison is fair.
    """
    settings, size = training_data(first), RunOptions.validation_size
    if config.train_data:
        settings = {"data": config.train_data, "clean": None}
    elif first:
        run, size = first.training, first.training.validation_size
        settings |= {"degrade": run.degrade, "difficulty": run.difficulty}
        settings |= {"group_copies": run.group_copies}
    if settings["data"] and Path(settings["data"]).exists():
        own = updated(config, settings | {"download": False})
        found = read_data(own.dataset, damage=own.damage, role="training data")
        return TrainingSource(found, own.dataset, own.damage, size)
    if "train" in listing.splits and len(listing.splits) > 1:
        return TrainingSource(listing, config.dataset, config.damage)
    return None


def _filtered(items: list[Item], options: SubsetOptions) -> list[Item]:
    for field, wanted in (("corruption", options.corruptions), ("severity", options.severities)):
        present = {getattr(item, field) for item in items}
        if absent := [value for value in wanted if value not in present]:
            has = ", ".join(sorted(str(value) for value in present if value)) or "none"
            raise UserError(f"the data has no {field} {absent[0]}; it has: {has}")
        items = [item for item in items if not wanted or getattr(item, field) in wanted]
    return items


def items_to_score(listing: Listing, options: SubsetOptions, data_was_given: bool) -> list[Item]:
    split, items = for_testing(listing)
    if split == "train" and not data_was_given:
        raise UserError("the run's data holds only training images; give test images in --data")
    return _filtered(items, options)


def _limited(items: list[Item], options: SubsetOptions) -> list[Item]:
    if not options.limit:
        return items
    if not options.corruptions:  # spend the limit on the corruptions that make the mean
        items = [item for item in items if item.corruption in STANDARD] or items
    if options.limit > len(items):
        say(f"--limit {options.limit} is more than the {len(items):,} images there are")
    return subset(items, options.limit)


def _unseen(items: list[Item], keys: Sequence[int], used: set[int]) -> list[Item]:
    unseen = [item for item, key in zip(items, keys, strict=True) if key not in used]
    if not unseen:
        raise UserError("every image of the data was trained on; give other --data")
    if len(unseen) < len(items):
        say(f"leaving out {len(items) - len(unseen):,} images whose sources were used in training")
    return unseen


def checked_test_set(items: list[Item], config: EvaluateConfig, records: Sequence[Seen]) -> Dataset:
    """Less the images of each run that reserved its own test set. A group shares one source."""
    used, skip = merged([r for r in records if "sources" in r]), config.dataset.skip_unreadable
    if used and items[0].corruption:  # only its name ties a picture to its other corruptions
        items = _unseen(items, [item.source for item in items], set(used["sources"].tolist()))
    if "images" in used and not items[0].corruption:
        test = Dataset.checked(items, skip)
        items = _unseen(test.items, test.ids, set(used["images"].tolist()))
        test = test.only(_limited(items, config.subset))
    else:
        test = Dataset.checked(_limited(items, config.subset), skip)
    groups = test.groups() if config.dataset.group_copies else []
    ids = dict(zip(test.items, test.ids, strict=True))
    shared = {item: replace(item, source=ids[group[0]]) for group in groups for item in group}
    return replace(test, items=[shared.get(item, item) for item in test.items])
