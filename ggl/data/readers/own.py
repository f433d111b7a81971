"""A caller's torch Dataset of (image, label), as a data set like any other."""

import operator
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ggl.data.dataset import as_pixels, content_id
from ggl.data.images import check_converts, upright
from ggl.data.listing import Class, Item, Listing
from ggl.data.names import default_name
from ggl.data.readers.clips import clip_folders
from ggl.runtime.console import progress
from ggl.runtime.errors import UserError

_MOST_CLASSES = 100_000


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[2:] in ((), (3,), (4,))


def _pixels(image: object, where: str) -> np.ndarray:
    if isinstance(image, Image.Image):
        return np.asarray(upright(image))
    if isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3) and image.numel():
        if image.dtype == torch.uint8:
            return image.expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()
        if image.min() > -0.01 and image.max() < 1.01:
            return as_pixels(image.expand(3, -1, -1))
        raise UserError(f"{where} has values outside [0, 1]; normalise inside the classifier")
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and _is_picture(image.shape):
        return _pixels(Image.fromarray(image), where)
    found = f"{type(image).__name__} {list(getattr(image, 'shape', ()))}"
    raise UserError(
        f"{where} is {found}; give a PIL image, a [3, H, W] tensor or a uint8 [H, W, 3] array"
    )


def _files(dataset: Any) -> list[tuple[str, str]]:
    """For each row of an ImageFolder, the file if torchvision's loader reads it, and its clip."""
    from torchvision.datasets.folder import DatasetFolder, default_loader

    if isinstance(dataset, Subset):
        whole = _files(dataset.dataset)
        return [whole[row] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [row for part in dataset.datasets for row in _files(part)]
    if not isinstance(dataset, DatasetFolder) or len(dataset.samples) != len(dataset):
        return [("", "")] * len(dataset)
    files = [(os.path.abspath(path), str(label)) for path, label, *_ in dataset.samples]
    paths = [path if dataset.loader is default_loader else "" for path, _ in files]
    return list(zip(paths, clip_folders(files), strict=True))


class _Rows:
    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise UserError(f"{type(dataset).__name__} can't be indexed; give a map-style Dataset")
        if not len(dataset):
            raise UserError(f"the {name} Dataset is empty; give one with images")
        self.dataset, self.name = dataset, name
        self._lock = Lock()  # we decode in threads, which a Dataset needn't expect

    def read(self, row: int) -> tuple[np.ndarray, int]:
        where = f"item {row} of the {self.name} Dataset"
        with self._lock:
            pair = self.dataset[row]
        try:
            image, label = pair
            number = operator.index(label)
        except TypeError, ValueError:
            raise UserError(f"{where} is not (image, whole number); return that pair") from None
        if not 0 <= number < _MOST_CLASSES:
            raise UserError(f"{where} has label {number}; number the classes from 0, as logits are")
        return _pixels(image, where), number

    def __getitem__(self, row: int) -> np.ndarray:
        return self.read(row)[0]

    def items(self) -> list[Item]:
        found = []
        with progress("reading labels", len(self.dataset)) as bar:
            for row, (path, clip) in enumerate(_files(self.dataset)):
                if path:
                    check_converts(path)
                pixels, label = self.read(row)
                source = content_id(pixels)
                found.append(Item(self.name, str(label), source, array=self, row=row, folder=clip))
                bar.update()
        return found


def _class_names(dataset: object) -> list[str]:
    """From torchvision's `classes` attribute, which a Subset doesn't pass on."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    return [] if names is None else [unicodedata.normalize("NFC", str(name)) for name in names]


@dataclass
class OwnListing(Listing):
    is_bare: bool = False  # nothing names the classes, so label N means logit N

    @property
    def classes(self) -> list[Class]:
        """In the order of their labels, which is that of a classifier's outputs."""
        return [Class(*pair) for pair in self.names.items()]


def _numbering(own: list[str], first: list[str], given: list[str], split: str) -> Sequence[int]:
    """The class of each label. A Dataset that lacks a class numbers the later ones lower."""
    names = given or first
    if not own or own == names:
        return range(len(names))
    for known in (given, first):  # `given` holds its names, or else renames the first Dataset's
        if len(set(known)) == len(names) and set(own) <= set(known):
            return [known.index(name) for name in own]
    if len(own) == len(names) and not first:
        return range(len(names))
    raise UserError(
        f"the {split} Dataset's class '{min(set(own) - set(names), default=own[0])}' is not one of "
        f"the {len(names)} that are named; give the Datasets and classes= the same names"
    )


def own_listing(splits: Mapping[str, Any], classes: Sequence[str] | None = None) -> OwnListing:
    """A Dataset's classes get the ids and names that their folders would."""
    items = {name: _Rows(dataset, name).items() for name, dataset in splits.items()}
    given = [] if classes is None else [str(name) for name in classes]
    first = _class_names(next(iter(splits.values())))
    if not (names := given or first):
        count = 1 + max(int(item.label) for split in items.values() for item in split)
        return OwnListing(
            "torch Dataset", items, dict.fromkeys(map(str, range(count))), is_bare=True
        )
    ids = names if len(set(names)) == len(names) else [str(n) for n in range(len(names))]
    for split, dataset in splits.items():
        places = _numbering(_class_names(dataset), first, given, split)
        if (last := max(int(item.label) for item in items[split])) >= len(places):
            raise UserError(f"a label is {last}, but {len(places)} classes are named; fix one")
        items[split] = [replace(item, label=ids[places[int(item.label)]]) for item in items[split]]
    shown = [default_name(name) or (name if given or ids != names else None) for name in names]
    return OwnListing("torch Dataset", items, dict(zip(ids, shown, strict=True)))
