"""Copy a folder of photos at 224 px under one fixed damage, as a user's bad camera would give them.

python benchmarks/spoil.py DAMAGE CLEAN OUT [--limit N]

`none` only resizes, for the good pictures.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.filters import blurred, convolved, displaced
from ggl.runtime.seeds import generator

SIDE = 224


def warp(x, source):
    """White noise, blurred at 2.4 px and scaled to a spread of 2 px, moves the pixels."""
    field = blurred(torch.randn(1, 2, SIDE, SIDE, generator=source), 2.4)
    return displaced(x, 2 * field / field.std((2, 3), keepdim=True) / (SIDE / 2))


def streak(x, source):
    """Motion along the diagonal, over 11 px each way."""
    return convolved(x, torch.eye(11)[None, None])


def dim(x, source):
    """A fifth of the light, from an orange lamp, under sensor noise."""
    lamp = torch.tensor([1.0, 0.75, 0.45]).view(3, 1, 1)
    return 0.2 * lamp * x + 0.025 * torch.randn(x.shape, generator=source)


def interference(x, source):
    """Slanted stripes with a period of 4 px, at a random phase."""
    place = torch.arange(SIDE) * 0.9 + torch.arange(SIDE)[:, None] * 0.45
    return x + 0.25 * torch.sin(2 * np.pi * (place / 4 + torch.rand((), generator=source)))


DAMAGES = {f.__name__: f for f in (warp, streak, dim, interference)} | {"none": lambda x, _: x}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("damage", choices=DAMAGES)
    parser.add_argument("clean", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--limit", type=int, help="take a seeded sample of this many")
    arguments = parser.parse_args()
    names = sorted(p.relative_to(arguments.clean) for p in arguments.clean.glob("*/*"))
    arguments.out.mkdir(parents=True)
    for name in random.Random(0).sample(names, len(names))[: arguments.limit]:
        photo = Image.open(arguments.clean / name).convert("RGB").resize((SIDE, SIDE))
        spoiled = DAMAGES[arguments.damage](image_tensor(photo)[None], generator(name.as_posix()))
        (arguments.out / name.parent).mkdir(exist_ok=True)
        Image.fromarray(as_pixels(spoiled[0])).save(arguments.out / name.with_suffix(".png"))
