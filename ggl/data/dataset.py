"""Checked, labelled images, read from disk a batch at a time."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ggl.console import progress, say
from ggl.data.images import decode
from ggl.data.listing import Item
from ggl.digest import digest
from ggl.errors import UserError

_WORKERS = min(8, os.cpu_count() or 1)
_CHUNK = 256
_THREADS_PAY_ABOVE = 64  # pixels a side; for smaller images the interpreter is the bottleneck


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] in [0, 1]
    labels: Tensor
    ids: list[int]  # what each image's noise depends on
    clean: Tensor | None = None  # the images before --degrade

    def parts(self, size: int) -> list["Batch"]:
        cuts = [slice(start, start + size) for start in range(0, len(self.ids), size)]
        clean = self.clean
        return [
            Batch(self.images[c], self.labels[c], self.ids[c], None if clean is None else clean[c])
            for c in cuts
        ]


def content_id(pixels: np.ndarray) -> int:
    """The same for the same [H, W, 3] pixels, whatever their file's name or format."""
    return digest(str(pixels.shape), pixels.tobytes())


def _inspect(item: Item) -> tuple[int, int] | UserError:
    try:
        image = decode(item)
    except UserError as error:
        return error
    return content_id(np.asarray(image)), max(image.size)


def typical_side(items: Sequence[Item]) -> int:
    """The median longer side of a few images, spread over the set."""
    found = map(_inspect, items[:: max(1, len(items) // 9)])
    return statistics.median_low([r[1] for r in found if not isinstance(r, UserError)] or [1])


@dataclass
class Dataset:
    items: list[Item]
    ids: list[int]
    side: int  # see typical_side

    @staticmethod
    def checked(items: Sequence[Item], skip_unreadable: bool = False) -> "Dataset":
        """Decode everything once, so that a bad file is named now and not hours in."""
        kept, ids, side = [], [], typical_side(items)
        with ThreadPoolExecutor(_WORKERS) as pool, progress("checking images", len(items)) as bar:
            for start in range(0, len(items), _CHUNK):
                chunk = items[start : start + _CHUNK]
                mapper = pool.map if side > _THREADS_PAY_ABOVE else map
                for item, result in zip(chunk, mapper(_inspect, chunk), strict=True):
                    if not isinstance(result, UserError):
                        kept.append(item)
                        ids.append(result[0])
                    elif not skip_unreadable:
                        raise UserError(f"{result}, or pass --skip-unreadable")
                    else:
                        say(f"skipping: {result}")
                bar.update(len(chunk))
        if len(kept) < len(items):
            say(f"skipped {len(items) - len(kept):,} unreadable of {len(items):,} images")
        if not kept:
            raise UserError("no readable image is left; check --data")
        return Dataset(kept, ids, side)

    def __len__(self) -> int:
        return len(self.items)

    def fingerprint(self) -> int:
        return digest(*self.ids, *(item.label for item in self.items))


@dataclass
class Loader:
    data: Dataset
    size: int  # images are squashed to size x size, as in the paper
    positions: Mapping[str, int]  # each class id's place among the classifier's outputs
    device: torch.device

    def _pixels(self, item: Item) -> np.ndarray:
        return np.asarray(decode(item).resize((self.size, self.size), Image.Resampling.BILINEAR))

    def __call__(self, indices: Iterable[int]) -> Batch:
        chosen = list(indices)
        items = [self.data.items[index] for index in chosen]
        with ThreadPoolExecutor(_WORKERS) as pool:
            mapper = pool.map if self.data.side > _THREADS_PAY_ABOVE else map
            pixels = np.stack(list(mapper(self._pixels, items)))
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 255
        labels = torch.tensor([self.positions[item.label] for item in items], device=self.device)
        return Batch(images, labels, [self.data.ids[index] for index in chosen])

    def spans(self, batch: int) -> list[range]:
        count = len(self.data)
        return [range(start, min(start + batch, count)) for start in range(0, count, batch)]
