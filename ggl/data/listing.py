"""What a data set holds, known without decoding an image."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

_SPLIT_NAMES = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev",
    "test": "test|testing",
}
_SPLIT_NAME = r"(?:seg_)?(?:{})(?:[ _-]?(?:set|data|images?|imgs|\d{{4}}|v\d+))*"


def split_named(name: str) -> str | None:
    """Which of train, val and test a folder, a file or a cell is named after."""
    for split, words in _SPLIT_NAMES.items():
        if re.fullmatch(_SPLIT_NAME.format(words), name.lower()):
            return split
    return None


def class_key(label: str) -> str:
    """007 and 7 are one class."""
    return str(int(label)) if label.isdecimal() else label


def class_order(label: str) -> tuple[int, str]:
    """Words first, then numbers by their value."""
    return (int(label), label) if label.isdecimal() else (-1, label)


class Class(NamedTuple):
    id: str  # unique, unlike names: ImageNet has two missiles
    name: str | None

    def __str__(self) -> str:
        return self.name or self.id


class Rows(Protocol):
    def __getitem__(self, row: int, /) -> np.ndarray: ...


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    path: str
    label: str  # a Class.id; empty in data that has no labels
    source: int  # shared by all corrupted copies of one picture
    corruption: str = ""
    severity: int = 0
    array: Rows | None = None  # for images that are rows of one file, or of a torch Dataset
    row: int = 0
    mask: str = ""  # the path of a picture of where the object is
    clean: str = ""  # the path of its good picture, from --clean
    folder: str = ""  # one inside its class's, such as a video clip or a patient
    depth: int | None = None  # --bit-depth

    def __str__(self) -> str:
        return self.path if self.array is None else f"{self.path}#{self.row}"


@dataclass
class Listing:
    kind: str
    splits: dict[str, list[Item]]  # under train, val and test; under "all" if the set doesn't say
    names: dict[str, str | None] = field(default_factory=dict)  # by class id
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    columns: list[str] = field(default_factory=list)  # a one-hot table's classes, left to right

    @property
    def classes(self) -> list[Class]:
        return [Class(label, self.names[label]) for label in sorted(self.names, key=class_order)]

    def __str__(self) -> str:
        counts = ", ".join(f"{len(items):,} {split}" for split, items in self.splits.items())
        first = ", ".join(map(str, self.classes[:5])) + ", ..." * (len(self.names) > 5)
        classes = f"{len(self.names):,} classes ({first})" if self.names else "no labels"
        text = f"{self.kind}; {classes}; images: {counts}"
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"{text}; skipped: {skipped or 'nothing'}"
