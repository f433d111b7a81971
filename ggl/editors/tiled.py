"""Edit an image of any size as overlapping squares, in bounded memory."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.runtime.seeds import generator

_OVERLAP = 0.25  # the least share of a tile's side that its neighbour covers too


def _starts(length: int, tile: int) -> list[int]:
    gaps = math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return [i * (length - tile) // max(1, gaps) for i in range(gaps + 1)]


def _fades(length: int, tile: int) -> dict[int, Tensor]:
    """Each tile's weights along one axis, by its start. At every pixel they add up to 1."""
    from_edge = torch.minimum(torch.arange(tile), torch.arange(tile).flip(0)) + 0.5
    fade = (math.pi / 2 * (from_edge / (tile * _OVERLAP)).clamp(max=1)).sin() ** 2
    starts, total = _starts(length, tile), torch.zeros(length)
    for start in starts:
        total[start : start + tile] += fade
    return {start: fade / total[start : start + tile] for start in starts}


def padded(images: Tensor, tile: int) -> Tensor:
    """At least a tile high and wide."""
    below, right = (max(0, tile - length) for length in images.shape[2:])
    return F.pad(images, (0, right, 0, below), mode="replicate") if below or right else images


def by_tiles(edit: Callable[[Tensor], Tensor], images: Tensor, tile: int, batch: int) -> Tensor:
    """`edit` gets about `batch` tiles at a time: one from every image, then the next from each."""
    whole = padded(images, tile)
    rows, columns = (_fades(length, tile) for length in whole.shape[2:])
    corners, result = list(product(rows, columns)), torch.zeros_like(whole)
    together = max(1, batch // len(images))
    for first in range(0, len(corners), together):
        chosen = corners[first : first + together]
        edited = edit(torch.cat([whole[..., y : y + tile, x : x + tile] for y, x in chosen]))
        for (y, x), part in zip(chosen, edited.split(len(images)), strict=True):
            weights = (rows[y][:, None] * columns[x]).to(part)
            result[..., y : y + tile, x : x + tile] += weights * part
    return result[..., : images.shape[2], : images.shape[3]]


def random_crops(images: Tensor, tile: int, ids: Sequence[int]) -> Tensor:
    """One tile of each image, at a place that depends on its id alone."""
    crops = []
    for image, image_id in zip(padded(images, tile), ids, strict=True):
        source = generator("crop", image_id)
        y, x = (int(torch.randint(n - tile + 1, (), generator=source)) for n in image.shape[1:])
        crops.append(image[:, y : y + tile, x : x + tile])
    return torch.stack(crops)
