"""Images and sheets of images, as PNG files."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from ggl.data.dataset import as_pixels
from ggl.runtime.files import replacing

_MOST_CELLS = 100
_SMALLEST_CELL, _LARGEST_CELL = 56, 256


def save_image(path: Path, image: Tensor | Image.Image) -> None:
    picture = Image.fromarray(as_pixels(image)) if isinstance(image, Tensor) else image
    with replacing(path, synced=False) as file:
        picture.save(file, "PNG", compress_level=1)


def as_columns(*views: Tensor) -> list[Tensor]:
    """The first images in reading order, each followed by its other views, in a wide grid."""
    cells = torch.stack([view[: _MOST_CELLS // len(views)] for view in views], 1).flatten(0, 1)
    across = min(len(cells), 10 // len(views) * len(views))
    blanks = cells.new_ones(-len(cells) % across, *cells.shape[1:])
    return list(torch.cat([cells, blanks]).unflatten(0, (-1, across)).unbind(1))


def save_sheet(path: Path, columns: Sequence[Tensor], cell: int | None = 128) -> None:
    """One column for each batch of images in [0, 1]. `cell` is an image's longer side."""
    shape, side = columns[0].shape[2:], max(columns[0].shape[2:])
    cell = cell or min(side * math.ceil(_SMALLEST_CELL / side), _LARGEST_CELL)
    size = [max(1, length * cell // side) for length in shape]
    mode = "nearest" if side <= cell else "area"
    cells = torch.stack([F.interpolate(c.float().cpu(), size, mode=mode) for c in columns])
    framed = F.pad(cells.clamp(0, 1), [2] * 4, value=1.0)
    save_image(path, rearrange(framed, "column row c h w -> c (row h) (column w)"))
