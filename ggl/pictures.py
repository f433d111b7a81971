"""Sheets of images."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from ggl.files import replacing


def save_sheet(path: Path, columns: Sequence[Tensor], cell: int = 128) -> None:
    """One column for each batch of images in [0, 1]."""
    mode = "nearest" if columns[0].shape[-1] <= cell else "area"
    cells = torch.stack([F.interpolate(c.float().cpu(), (cell, cell), mode=mode) for c in columns])
    framed = F.pad(cells.clamp(0, 1), [2] * 4, value=1.0)
    sheet = rearrange(framed, "column row c h w -> (row h) (column w) c")
    with replacing(path) as file:
        Image.fromarray((sheet * 255).round().byte().numpy()).save(file, "PNG")
