"""Which images an evaluation scores, and which of them a run has already seen."""

from pathlib import Path

from ggl.config import SAMPLE, EvaluateConfig, SubsetOptions
from ggl.data.corruptions import STANDARD
from ggl.data.listing import Item, Listing
from ggl.data.splits import for_testing, subset
from ggl.glasses.file import GlassesFile
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.records import updated


def seen_by(glasses: GlassesFile, kind: str) -> set[int]:
    return set(glasses.seen[kind].tolist()) if kind in glasses.seen else set()


def training_data(glasses: GlassesFile) -> tuple[Path | None, Path | None]:
    """The run's data and class-name file, where it had them."""
    data, names = glasses.training.data, glasses.training.class_names
    if glasses.training.sample:
        return SAMPLE, None
    return Path(data) if data else None, Path(names) if names else None


def with_default_data(config: EvaluateConfig, first: GlassesFile | None) -> EvaluateConfig:
    """Without --data, test on what the first run held out, degraded as in its training."""
    if first and first.training.own_dataset:
        raise UserError(
            "the run was trained on a program's own Dataset; give test images in --data"
        )
    data, names = training_data(first) if first else (None, None)
    if data in (None, SAMPLE):
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    kinds = first.training.degrade if first and data else ("all",)
    names, kinds = config.dataset.class_names or names, config.damage.degrade or kinds
    return updated(config, {"data": data or SAMPLE, "class_names": names, "degrade": kinds})


def _filtered(items: list[Item], options: SubsetOptions) -> list[Item]:
    for field, wanted in (("corruption", options.corruptions), ("severity", options.severities)):
        present = {getattr(item, field) for item in items}
        if absent := [value for value in wanted if value not in present]:
            has = ", ".join(sorted(str(value) for value in present if value)) or "none"
            raise UserError(f"the data has no {field} {absent[0]}; it has: {has}")
        items = [item for item in items if not wanted or getattr(item, field) in wanted]
    return items


def items_to_score(
    listing: Listing, options: SubsetOptions, trained_on: set[int], data_was_given: bool
) -> list[Item]:
    """The images to score, less any whose source is in `trained_on`."""
    split, items = for_testing(listing)
    if split == "train" and not data_was_given:
        raise UserError("the run's data holds only training images; give test images in --data")
    items = _filtered(items, options)
    unseen = [item for item in items if item.source not in trained_on]
    if not unseen:
        raise UserError("every image of the data was trained on; give other --data")
    if len(unseen) < len(items):
        say(f"leaving out {len(items) - len(unseen):,} images whose sources were used in training")
    if options.limit:
        if not options.corruptions:  # spend the limit on the corruptions that make the mean
            unseen = [item for item in unseen if item.corruption in STANDARD] or unseen
        if options.limit > len(unseen):
            say(f"--limit {options.limit} is more than the {len(unseen):,} images there are")
        unseen = subset(unseen, options.limit)
    return unseen
