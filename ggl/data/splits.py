"""Seeded, stratified subsets. They depend on the data alone, so all runs share them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ggl.data.listing import Item, Listing
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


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


def hold_out(items: list[Item], share: float, most: int | None = None) -> tuple[list[Item], ...]:
    """The rest and the part held out. No source image is in both."""
    sources = {item.source: Item("", item.label, item.source) for item in items}
    if len(sources) < 2:
        raise UserError("there are too few images to train, validate and test on; add more")
    count = max(1, min(round(share * len(sources)), most or len(sources)))
    held = {item.source for item in subset(list(sources.values()), count)}
    return [i for i in items if i.source not in held], [i for i in items if i.source in held]


class TrainingSplit(NamedTuple):
    train: list[Item]
    validation: list[Item]
    reserved: int  # images set aside for testing, where the data has no training split


def for_training(listing: Listing, validation_size: int) -> TrainingSplit:
    splits = listing.splits
    train, reserved = splits.get("train"), []
    if not train:
        train, reserved = hold_out([i for items in splits.values() for i in items], TEST_SHARE)
    if {"train", "val", "test"} <= splits.keys():
        validation = splits["val"]
    else:  # a lone val folder is the test set, as in ImageNet
        train, validation = hold_out(train, VALIDATION_SHARE, validation_size)
    return TrainingSplit(train, subset(validation, validation_size), len(reserved))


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
