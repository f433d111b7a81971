"""Seeded, stratified subsets. They depend on the data alone, so all runs share them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from ggl.config import DataOptions
from ggl.data.dataset import Dataset
from ggl.data.listing import Item, Listing
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1

Groups = Sequence[list[Item]]


def _interleave(items: Sequence[Item], group: Callable[[Item], Hashable]) -> list[Item]:
    """Reorder so that every prefix holds each group in proportion, keeping order within groups."""
    groups = defaultdict(list)
    for item in items:
        groups[group(item)].append(item)
    spread = [((i + 0.5) / len(g), item) for g in groups.values() for i, item in enumerate(g)]
    return [item for _, item in sorted(spread, key=lambda pair: pair[0])]


def subset(items: Sequence[Item], count: int) -> list[Item]:
    """`count` items, in their original order, spread over corruptions, severities and classes."""
    if count >= len(items):
        return list(items)
    order = sorted(items, key=lambda item: digest(item.source, item.corruption, item.severity))
    order = _interleave(order, lambda item: (item.corruption, item.severity, item.label))
    kept = set(_interleave(order, lambda item: (item.corruption, item.severity))[:count])
    return [item for item in items if item in kept]


def _held_sources(items: list[Item], share: float, most: int) -> set[Item]:
    sources = {item.source: Item("", item.label, item.source) for item in items}
    count = max(1, min(round(share * len(sources)), most)) if len(sources) > 1 else 0
    held = {item.source for item in subset(list(sources.values()), count)}
    return {item for item in items if item.source in held}


def _held_groups(groups: Groups, quota: float, needs_one: bool) -> list[Item]:
    """Whole groups of one class, with about `quota` images in all."""
    held: list[Item] = []
    for group in sorted(groups, key=lambda group: digest(*(item.source for item in group))):
        if len(held) + len(group) / 2 <= quota:
            held += group
    return held or (min(groups, key=len) if needs_one else [])


def hold_out(items: list[Item], groups: Groups, share: float, most: int) -> set[Item]:
    """About `share` of each class, and `most` in all. No group or source image is divided."""
    present, by_class = set(items), defaultdict(list)
    for group in (group for group in groups if group[0] in present):
        by_class[group[0].label].append(group)
    grouped = {item for group in groups for item in group}
    alone = [item for item in items if item not in grouped]
    held = _held_sources(alone, share, most * len(alone) // len(items))
    covered, sizes = {item.label for item in held}, Counter(item.label for item in items)
    for label, own in by_class.items():
        count = sum(map(len, own))
        can_spare = 2 * min(map(len, own)) <= sizes[label]
        quota = min(share, most / len(items)) * count
        held.update(_held_groups(own, quota, can_spare and label not in covered))
    return held


class TrainingSplit(NamedTuple):
    train: list[Item]
    validation: list[Item]
    reserved: int  # images set aside for testing, where the data has no training split


def has_validation(listing: Listing) -> bool:
    """A lone val folder is the test set, as in ImageNet."""
    return {"train", "val", "test"} <= listing.splits.keys()


def _pool(listing: Listing) -> list[Item]:
    return listing.splits.get("train") or [i for items in listing.splits.values() for i in items]


def for_training(listing: Listing, validation_size: int, groups: Groups = ()) -> TrainingSplit:
    items, reserved = _pool(listing), set()
    if has_validation(listing):
        return TrainingSplit(items, subset(listing.splits["val"], validation_size), 0)
    if "train" not in listing.splits:
        reserved = hold_out(items, groups, TEST_SHARE, len(items))
        if groups and not reserved:
            raise UserError(
                "each class is one folder or one scene, so none is left to test on; add "
                "others, or pass --no-group-copies if its images are independent"
            )
        items = [item for item in items if item not in reserved]
    held = hold_out(items, groups, VALIDATION_SHARE, validation_size)
    if groups and not held:  # this flatters only the choice of checkpoint and gate
        say("warning: no group can be spared, so validation images resemble training images")
        held = hold_out(items, (), VALIDATION_SHARE, validation_size)
    if not held:
        raise UserError("there are too few images to train, validate and test on; add more")
    validation = subset([item for item in items if item in held], validation_size)
    return TrainingSplit([item for item in items if item not in held], validation, len(reserved))


def checked_split(
    listing: Listing, validation_size: int, options: DataOptions
) -> tuple[Dataset, Dataset, int]:
    """`for_training`, once decoding has shown which images must stay together."""
    if has_validation(listing):
        parts = for_training(listing, validation_size)[:2]
        train, validation = (Dataset.checked(part, options.skip_unreadable) for part in parts)
        if copies := validation.overlap(train.record()):
            say(f"warning: {copies:,} validation images are copies of training images")
        return train, validation, 0
    data = Dataset.checked(_pool(listing), options.skip_unreadable)
    groups: Groups = ()
    if options.group_copies:  # or else names alone decide, even those of unreadable files
        name = "train" if "train" in listing.splits else "all"
        listing, groups = replace(listing, splits={name: data.items}), data.groups()
    if groups:
        count = sum(map(len, groups))
        say(f"{count:,} images are near copies or share a folder, in {len(groups):,} groups")
    split = for_training(listing, validation_size, groups)
    return data.only(split.train), data.only(split.validation), split.reserved


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    source = torch.Generator().manual_seed(digest("order", seed, epoch))
    return torch.randperm(count, generator=source).tolist()


def batch_indices(seed: int, draws: range, count: int) -> list[int]:
    """Which of `count` images these draws pick. Each epoch has its own order."""
    return [_epoch_order(seed, n // count, count)[n % count] for n in draws]


def untaught(listing: Listing) -> list[tuple[str, str]]:
    """Each class that the training split lacks, after the split that has it."""
    taught = {item.label for item in listing.splits.get("train", ())}
    return [
        (split, label)
        for split, items in (listing.splits.items() if taught else ())
        for label in sorted({item.label for item in items} - taught)
    ]


def check_trainable(listing: Listing) -> None:
    """A probe can't learn a class that it never sees."""
    if missing := untaught(listing):
        split, label = missing[0]
        raise UserError(
            f"class '{label}' is in the {split} split but not in train, so a probe "
            "can't learn it; add training images, rename it, or use a clip: classifier"
        )


def for_testing(listing: Listing) -> tuple[str, list[Item]]:
    split = next(name for name in ("test", "val", "all", "train") if name in listing.splits)
    return split, listing.splits[split]
