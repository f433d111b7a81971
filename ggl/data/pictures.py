"""Images and sheets of images, as PNG files."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image, ImageOps
from torch import Tensor

from ggl.data.dataset import as_pixels
from ggl.data.images import opened, to_rgb
from ggl.runtime.files import replacing

_MOST_CELLS = 100
_STRIP = 256  # rows at a time, so that a large photo is never held as wider numbers
_SMALLEST_CELL, _LARGEST_CELL = 56, 256


def save_image(path: Path, image: Tensor) -> None:
    with replacing(path, synced=False) as file:
        Image.fromarray(as_pixels(image)).save(file, "PNG", compress_level=1)


def _with_alpha(edited: Image.Image, source: Image.Image) -> Image.Image:
    """The editor saw the source on white. Only its change is added, so edges get no halo."""
    ImageOps.exif_transpose(source, in_place=True)
    result = source if source.mode == "RGBA" else source.convert("RGBA")
    for top in range(0, result.height, _STRIP):
        box = 0, top, result.width, min(top + _STRIP, result.height)
        own = np.array(strip := result.crop(box), np.int16)
        own[..., :3] += np.array(edited.crop(box).convert("RGB"))
        own[..., :3] -= np.array(to_rgb(strip))
        result.paste(Image.fromarray(own.clip(0, 255).astype(np.uint8)), box)
    return result


def is_grey(image: Image.Image) -> bool:
    """By content, since grey pictures are often stored as RGB."""
    colours = image.getcolors(256)  # None if there are more
    return colours is not None and not np.ptp([rgb for _, rgb in colours], axis=1).any()


def save_edit(path: Path, edited: Image.Image, original: Path, was_grey: bool) -> None:
    """With no tint if the original had none, and with its alpha and its colour profile."""
    edited = edited.convert("L") if was_grey else edited
    with opened(str(original)) as source:
        mode = "L" if Image.getmodebase(source.mode) == "L" else "RGB"
        profile = source.info.get("icc_profile") or b""
        fits = profile[16:20] == (b"GRAY" if mode == "L" else b"RGB ")  # a CMYK one would mislead
        if source.has_transparency_data and not source.mode.startswith(("I", "F")):
            edited, mode = _with_alpha(edited, source), f"{mode}A"
    edited = edited if edited.mode == mode else edited.convert(mode)
    # On photos, runs alone are quicker to find than matches, and make a smaller file.
    edited.save(path, "PNG", compress_type=zlib.Z_RLE, icc_profile=profile if fits else None)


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
