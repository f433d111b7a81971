"""Checked images, and a batch of them as tensors."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ggl.data.copies import Seen, are_copies, copy_groups, perceptual_hashes, thumbnail
from ggl.data.images import DepthError, decode, open_clean, open_mask, stored_size
from ggl.data.listing import Item
from ggl.runtime import distributed
from ggl.runtime.console import progress, say
from ggl.runtime.devices import upload
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

WORKERS = min(8, os.cpu_count() or 1)
_CHUNK = 256
THREADS_PAY_ABOVE = 64  # pixels a side; for smaller images the interpreter is the bottleneck


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] in [0, 1]
    labels: Tensor
    ids: list[int]  # each seeds its image's noise
    targets: Tensor | None = None  # the clean pictures, or the images with no background
    known: Tensor | None = None  # [B, 1, H, W]: where the target holds, if not everywhere
    uncropped: Tensor | None = None  # if `images` are crops, the images that they came from

    def parts(self, size: int) -> list[Batch]:
        cuts = [slice(start, start + size) for start in range(0, len(self.ids), size)]
        return [Batch._make(None if x is None else x[cut] for x in self) for cut in cuts]

    def own_parts(self, size: int) -> Sequence[Batch]:
        """This process's micro-batches."""
        return distributed.share(self.parts(size))


def content_id(pixels: np.ndarray) -> int:
    """The same for the same [H, W, 3] pixels, whatever their file's name or format."""
    return digest(str(pixels.shape), pixels.tobytes())


def as_tensor(pixels: np.ndarray, device: torch.device) -> Tensor:
    """From uint8 [B, H, W, 3] to floats [B, 3, H, W] in [0, 1]."""
    return upload(torch.from_numpy(pixels), device).permute(0, 3, 1, 2) / 255


def image_tensor(image: Image.Image) -> Tensor:
    """An RGB image as floats [3, H, W] in [0, 1]."""
    return as_tensor(np.array(image)[None], torch.device("cpu"))[0]


def as_pixels(images: Tensor) -> np.ndarray:
    """From floats [..., 3, H, W] in [0, 1] to uint8 [..., H, W, 3]."""
    levels = (images.detach().float() * 255).round_().clamp_(0, 255).byte()
    return levels.movedim(-3, -1).cpu().numpy()


def _image_id(image: Image.Image) -> int:
    """The image's content_id, without the memory that an array of a large photo would take."""
    return digest(str((image.height, image.width, 3)), image.tobytes())


def _inspect(item: Item) -> list[tuple[int, np.ndarray]] | UserError:
    """The id and thumbnail of the image, and then of its good picture if it has one."""
    try:
        image = decode(item)
        images = [image, open_clean(item, image.size)] if item.clean else [image]
    except DepthError:
        raise
    except UserError as error:
        return error
    return [(_image_id(image), thumbnail(image)) for image in images]


def check_masks(items: Sequence[Item]) -> None:
    """Name a bad mask now, and say how many of the items have one."""
    paths = [item.mask for item in items if item.mask]
    try:
        with ThreadPoolExecutor(WORKERS) as pool:
            masked = sum(pool.map(lambda path: bool(open_mask(path).any()), paths))
    except UserError as error:
        raise UserError(f"{error}, or drop --masks") from error
    if not masked:
        raise UserError("no training image has a mask; add DIR/masks/train, or drop --masks")
    say(f"masks: {masked:,} training images have one, and set a target with no background")


def typical_side(items: Sequence[Item]) -> int:
    """The median longer side of a few images, spread over the set."""
    sides = []
    for item in items[:: max(1, len(items) // 9)]:
        with suppress(UserError):
            sides.append(max(stored_size(item.path) if item.array is None else decode(item).size))
    return statistics.median_low(sides or [1])


@dataclass
class Dataset:
    items: list[Item]
    ids: list[int]
    side: int  # see typical_side
    hashes: np.ndarray = field(default_factory=lambda: perceptual_hashes([]))
    clean_ids: list[int] = field(default_factory=list)  # of the good pictures, in pairs
    clean_hashes: np.ndarray = field(default_factory=lambda: perceptual_hashes([]))

    @staticmethod
    def checked(items: Sequence[Item], skip_unreadable: bool = False) -> Dataset:
        """Decode everything once, so that a bad file is named now and not hours in."""
        kept, ids, hashes, side = [], [], [], typical_side(items)
        cleans: list[tuple[int, np.ndarray]] = []
        with ThreadPoolExecutor(WORKERS) as pool, progress("checking images", len(items)) as bar:
            for start in range(0, len(items), _CHUNK):
                chunk, thumbnails = items[start : start + _CHUNK], []
                mapper = pool.map if side > THREADS_PAY_ABOVE else map
                for item, result in zip(chunk, mapper(_inspect, chunk), strict=True):
                    if not isinstance(result, UserError):
                        kept.append(item)
                        ids.append(result[0][0])
                        thumbnails.append(result[0][1])
                        cleans += [(i, perceptual_hashes([small])) for i, small in result[1:]]
                    elif not skip_unreadable:
                        raise UserError(f"{result}, or pass --skip-unreadable")
                    else:
                        say(f"skipping: {result}")
                hashes.append(perceptual_hashes(thumbnails))
                bar.update(len(chunk))
        if len(kept) < len(items):
            say(f"skipped {len(items) - len(kept):,} unreadable of {len(items):,} images")
        if not kept:
            raise UserError("no readable image is left; check --data")
        data = Dataset(kept, ids, side, np.concatenate(hashes))
        if cleans:
            data.clean_ids = [clean_id for clean_id, _ in cleans]
            data.clean_hashes = np.concatenate([clean_hash for _, clean_hash in cleans])
        return data

    def __len__(self) -> int:
        return len(self.items)

    def only(self, items: Iterable[Item]) -> Dataset:
        chosen = set(items)
        rows = [row for row, item in enumerate(self.items) if item in chosen]
        if not rows:
            raise UserError("no readable image is left; check --data")
        kept, ids = [self.items[row] for row in rows], [self.ids[row] for row in rows]
        paired = rows if self.clean_ids else []
        cleans = [self.clean_ids[row] for row in paired], self.clean_hashes[paired]
        return Dataset(kept, ids, typical_side(kept), self.hashes[rows], *cleans)

    def groups(self) -> list[list[Item]]:
        """Images that aren't independent: copies, a clip, or takes of one good picture."""
        if self.items[0].corruption:  # a benchmark's names say which are copies
            return []
        keys: list[list[int] | list[str]] = [self.ids, [item.folder for item in self.items]]
        if self.clean_ids:  # as text, since a key of 0 would join nothing
            keys.append(list(map(str, copy_groups(self.clean_hashes, self.clean_ids))))
        firsts = copy_groups(self.hashes, *keys)
        members: dict[int, list[Item]] = {}
        for item, first in zip(self.items, firsts.tolist(), strict=True):
            members.setdefault(first, []).append(item)
        return [group for group in members.values() if len(group) > 1]

    def record(self, with_sources: bool = False) -> Seen:
        ids, hashes = self.ids + self.clean_ids, np.concatenate([self.hashes, self.clean_hashes])
        seen = {"images": torch.tensor(ids), "hashes": torch.from_numpy(hashes)}
        if with_sources:
            sources = [item.source for item in self.items if item.corruption]
            seen["sources"] = torch.tensor(sources, dtype=torch.int64)
        return seen

    def overlap(self, seen: Seen) -> int:
        """How many images are copies of one that was seen, or have a good picture that is."""
        is_copy = are_copies(self.ids, self.hashes, seen)
        if self.clean_ids:
            is_copy |= are_copies(self.clean_ids, self.clean_hashes, seen)
        return int(is_copy.sum())

    def fingerprint(self, renamed: Mapping[str, str] | None = None) -> int:
        labels = ((renamed or {}).get(item.label, item.label) for item in self.items)
        return digest(*self.ids, *labels, *self.clean_ids)
