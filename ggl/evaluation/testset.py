"""Which images an evaluation scores, and which of them a run has already seen."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggl.config import SAMPLE, EvaluateConfig, SubsetOptions
from ggl.data.copies import Seen, merged
from ggl.data.corruptions import STANDARD
from ggl.data.dataset import Dataset
from ggl.data.listing import Item, Listing
from ggl.data.splits import for_testing, subset
from ggl.glasses.file import GlassesFile
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.records import updated


def training_data(glasses: GlassesFile) -> tuple[Path | None, Path | None, int | None]:
    """The run's data, class-name file and bit depth, where it had them."""
    data, names = glasses.training.data, glasses.training.class_names
    if glasses.training.sample:
        return SAMPLE, None, None
    return Path(data) if data else None, Path(names) if names else None, glasses.training.bit_depth


def with_default_data(config: EvaluateConfig, first: GlassesFile | None) -> EvaluateConfig:
    """Without --data, test on what the first run held out, degraded as in its training."""
    if first and first.training.own_dataset:
        raise UserError(
            "the run was trained on a program's own Dataset; give test images in --data"
        )
    data, names, depth = training_data(first) if first else (None, None, None)
    if data in (None, SAMPLE):
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    kinds = first.training.degrade if first and data else ("all",)
    names, kinds = config.dataset.class_names or names, config.damage.degrade or kinds
    settings = {"data": data or SAMPLE, "class_names": names, "degrade": kinds}
    return updated(config, settings | {"bit_depth": config.dataset.bit_depth or depth})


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
