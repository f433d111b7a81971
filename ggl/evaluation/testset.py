"""Which images an evaluation scores, and which of them a run has already seen."""

from dataclasses import replace
from pathlib import Path

from ggl.config import SAMPLE, EvaluateOptions
from ggl.data.corruptions import STANDARD
from ggl.data.listing import Item, Listing
from ggl.data.splits import for_testing, subset
from ggl.glasses.file import GlassesFile
from ggl.runtime.console import say
from ggl.runtime.errors import UserError


def seen_by(adapter: GlassesFile, kind: str) -> set[int]:
    return set(adapter.seen[kind].tolist()) if kind in adapter.seen else set()


def training_data(adapter: GlassesFile) -> tuple[Path | None, Path | None]:
    """The run's data and class-name file, where it had them."""
    data, names = (adapter.training.get(key) for key in ("data", "class_names"))
    if adapter.training.get("sample"):
        return SAMPLE, None
    return Path(data) if data else None, Path(names) if names else None


def with_default_data(options: EvaluateOptions, first: GlassesFile | None) -> EvaluateOptions:
    """Without --data, test on what the first run held out, degraded as in its training."""
    if first and first.training.get("own_dataset"):
        raise UserError(
            "the run was trained on a program's own Dataset; give test images in --data"
        )
    data, names = training_data(first) if first else (None, None)
    if data in (None, SAMPLE):
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    kinds = tuple(first.training["degrade"]) if first and data else ("all",)
    names, data = options.class_names or names, data or SAMPLE
    return replace(options, data=data, class_names=names, degrade=options.degrade or kinds)


def _filtered(items: list[Item], options: EvaluateOptions) -> list[Item]:
    for field, wanted in (("corruption", options.corruptions), ("severity", options.severities)):
        present = {getattr(item, field) for item in items}
        if absent := [value for value in wanted if value not in present]:
            has = ", ".join(sorted(str(value) for value in present if value)) or "none"
            raise UserError(f"the data has no {field} {absent[0]}; it has: {has}")
        items = [item for item in items if not wanted or getattr(item, field) in wanted]
    return items


def items_to_score(
    listing: Listing, options: EvaluateOptions, trained_on: set[int], data_was_given: bool
) -> list[Item]:
    """The images to score, less any whose source is in `trained_on`."""
    split, items = for_testing(listing)
    if split == "train" and not data_was_given:
        raise UserError(f"{options.data} holds only training images; give test images in --data")
    items = _filtered(items, options)
    unseen = [item for item in items if item.source not in trained_on]
    if not unseen:
        raise UserError(f"every image of {options.data} was trained on; give other --data")
    if len(unseen) < len(items):
        say(f"leaving out {len(items) - len(unseen):,} images whose sources were used in training")
    if options.limit:
        if not options.corruptions:  # spend the limit on the corruptions that make the mean
            unseen = [item for item in unseen if item.corruption in STANDARD] or unseen
        if options.limit > len(unseen):
            say(f"--limit {options.limit} is more than the {len(unseen):,} images there are")
        unseen = subset(unseen, options.limit)
    return unseen
