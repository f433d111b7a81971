"""Pictures that look damaged and are not: flat or smooth scenes, fine patterns and text.

Photos hold few of them, and a restorer that never saw one would "restore" a white wall to grey.
"""

import math
import string

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ggl.data.dataset import image_tensor
from ggl.data.draws import Draws
from ggl.data.filters import coordinates

_LETTERS = 3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + 20 * " "


def _flat(like: Tensor, draws: Draws) -> Tensor:
    return torch.zeros_like(like[:, :1])


def _smooth(like: Tensor, draws: Draws) -> Tensor:
    """A gradient, a vignette, or a mix of the two."""
    offsets = coordinates(like) - draws.uniform(-1, 1, 2)
    shade = (draws.uniform(-1, 1, 2) * offsets).sum(1, keepdim=True)
    shade = shade + draws.chance(0.5) * draws.uniform(-1, 1) * offsets.square().sum(1, keepdim=True)
    return (shade - shade.min()) / (shade.max() - shade.min() + 1e-6)


def _pattern(like: Tensor, draws: Draws) -> Tensor:
    """Stripes, checks or a weave, of which half line up with the pixels."""
    y, x = (0.5 + torch.arange(side).to(like) for side in like.shape[2:])
    width, axes = draws.log_uniform(0.8, 12), (x, y[:, None])
    if draws.chance(0.5):
        width, axes = width + 0.7, draws.rotated(*axes)
    else:
        width = width.round()
    along, across = ((math.pi * axis / width).sin() for axis in axes)
    wave = along * across if draws.chance(0.6) else along if draws.chance(0.5) else across
    return (0.5 + draws.log_uniform(0.5, 50) * wave).clamp(0, 1).expand_as(like[:, :1])


def _text(like: Tensor, draws: Draws) -> Tensor:
    size, page = int(draws.log_uniform(7, 40)), Image.new("RGB", (draws.width, draws.height))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    margin = int(draws.width * draws.uniform(0, 0.3))
    for top in range(margin // 2, draws.height, int(size * draws.log_uniform(1.1, 4))):
        count = 1 + int(draws.uniform(0.3, 3) * draws.width / size)
        picks = torch.randint(len(_LETTERS), (count,), generator=draws.source)
        pen.text((margin, top), "".join(_LETTERS[i] for i in picks), "white", font)
    return image_tensor(page)[None, :1].to(like)


def _colour(draws: Draws) -> Tensor:
    """White, black and greys are far commoner than chance would make them."""
    tint = draws.chance(0.6) * draws.log_uniform(0.05, 1.5) * draws.uniform(-1, 1, 3)
    return (draws.uniform(-0.3, 1.3) + tint).clamp(0, 1)


def plain_scene(like: Tensor, source: torch.Generator) -> Tensor:
    """One at random, of the shape of `like` [1, 3, H, W]."""
    draws, kinds = Draws(like, source), (_flat, *(_smooth, _pattern, _text) * 2)
    mix = kinds[int(draws.uniform(0, len(kinds)))](like, draws)
    paper, ink = _colour(draws), _colour(draws)
    if draws.chance(0.3):
        paper = paper.mean().round().expand_as(paper)
        ink = 1 - paper
    contrast = draws.log_uniform(0.02, 1) if draws.chance(0.5) else 1
    grain = draws.chance(0.4) * draws.uniform(0, 0.008) * draws.normal(1)
    return ((paper + contrast * mix * (ink - paper) + grain).clamp(0, 1) * 255).round() / 255
