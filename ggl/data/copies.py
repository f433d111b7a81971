"""Find near copies by a perceptual hash, and keep a record of the images that a run has seen."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ggl.runtime.errors import UserError

_SIDE, _BITS = 32, 256
_WORDS = _BITS // 64
_COSINES = np.cos(np.pi / _SIDE * np.outer(np.arange(_SIDE), np.arange(_SIDE) + 0.5))
_LOWEST = np.argsort((np.indices((_SIDE, _SIDE)) ** 2).sum(0), None, "stable")[1 : _BITS + 1]
_FEWEST_SET = 96  # about 128 bits are set, unless an image is flat, a ramp or a symmetric shape
_MOST_APART = 52  # bits; the nearest two of thousands of unrelated photos differ in about 64
_SPARSE_APART = 14  # digits and other marks on a plain ground are much alike
_UNRELATED = 112  # bits; such images differ in 128, give or take 10
_IS_SPARSE = 1 << 56  # the last bit, in the last word
_SORTS, _KEY_BITS, _NEIGHBOURS = 32, 24, 3

# "images" holds content ids, and "hashes" perceptual ones. A run that reserved its own test set
# also has "sources", which name a benchmark's pictures under any corruption.
Seen = dict[str, Tensor]


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def perceptual_hashes(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """[N, 4] int64: the signs of each thumbnail's lowest DCT coefficients, as in pHash.

    The last bit says whether over half of the image is one plain ground.
    """
    pixels = np.array(thumbnails, float).reshape(-1, _SIDE**2)
    spectra = _COSINES @ pixels.reshape(-1, _SIDE, _SIDE) @ _COSINES.T
    signs = spectra.reshape(-1, _SIDE**2).take(_LOWEST, 1) > 1e-6
    deviations = abs(pixels - np.median(pixels, 1, keepdims=True))
    signs[:, -1] = (deviations <= deviations.max(1, keepdims=True) / 50).mean(1) > 0.5
    return np.packbits(signs, 1).view("<i8")


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.bitwise_count((first ^ second).view(np.uint64)) @ np.ones(_WORDS, np.int16)


def _limits(hashes: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The distance below which each image has a copy. It is smaller if all images are alike."""
    usual = np.quantile(_distances(*hashes[random.randint(len(hashes), size=(2, 4096))]), 0.75)
    limits = np.where(hashes[:, -1] & _IS_SPARSE, _SPARSE_APART, _MOST_APART)
    return limits if usual > _UNRELATED else np.minimum(limits, usual / 8)


def _near_pairs(hashes: np.ndarray) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Sorting by a few coarse bits puts near copies side by side, so time is N log N."""
    usable = np.flatnonzero(_distances(hashes, np.zeros(1, np.int64)) >= _FEWEST_SET)
    if len(usable) < 2:
        return
    hashes, random = hashes[usable], np.random.RandomState(0)  # the same in every NumPy
    limits = _limits(hashes, random)
    coarse = np.unpackbits(hashes.view(np.uint8)[:, :8], 1)
    for _ in range(_SORTS):
        order = np.lexsort(np.packbits(coarse[:, random.permutation(64)[:_KEY_BITS]], 1).T)
        ranked, within, places = hashes[order], limits[order], usable[order]
        for gap in range(1, _NEIGHBOURS + 1):
            near = _distances(ranked[gap:], ranked[:-gap]) < np.minimum(within[gap:], within[:-gap])
            yield places[gap:][near], places[:-gap][near]


def copy_groups(hashes: np.ndarray, *keys: Sequence[int] | Sequence[str]) -> np.ndarray:
    """Each image's group, as its first member. Near copies join, as do equal keys but "" and 0."""
    groups, pairs = np.arange(len(hashes)), list(_near_pairs(hashes))
    for column in keys:
        first: dict[object, int] = {}
        earlier = [first.setdefault(key, i) if key else i for i, key in enumerate(column)]
        pairs.append((np.arange(len(hashes)), np.array(earlier, int)))
    for these, those in pairs:  # union-find, on many pairs at once
        while (groups[these] != groups[those]).any():
            roots = np.sort([groups[these], groups[those]], 0)
            np.minimum.at(groups, roots[1], roots[0])
            while (groups != groups[groups]).any():
                groups = groups[groups]
    return groups


def are_copies(ids: Sequence[int], hashes: np.ndarray, seen: Seen) -> np.ndarray:
    """Which of these images are copies, exact or near, of one that was seen."""
    is_copy = np.isin(ids, seen.get("images", ()))
    if "hashes" in seen:
        count = len(seen["hashes"])
        is_copy |= copy_groups(np.concatenate([seen["hashes"], hashes]))[count:] < count
    return is_copy


def merged(records: Sequence[Seen]) -> Seen:
    names = sorted({name for record in records for name in record})
    whole = {name: np.concatenate([r[name] for r in records if name in r]) for name in names}
    return {name: torch.from_numpy(np.unique(rows, axis=0)) for name, rows in whole.items()}


def check_seen(seen: Seen, path: Path) -> None:
    for name, rows in seen.items():
        width = (_WORDS,) if name == "hashes" else ()
        if rows.dtype != torch.int64 or not rows.ndim or rows.shape[1:] != width:
            raise UserError(f"{path} has a misshapen seen/{name}; restore it as ggl wrote it")
