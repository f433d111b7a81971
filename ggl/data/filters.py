"""Resizing, padding and blurring."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL = (32, 32)  # the size at which the edit of a tile sees the whole image


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    shrinks = any(new < old for new, old in zip(size, images.shape[2:], strict=True))
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def blurred(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of `sigma` pixels, with the edges reflected."""
    radius = min(math.ceil(3 * sigma), min(images.shape[2:]) - 1)
    offsets = torch.arange(-radius, radius + 1).to(images)
    line = (-0.5 * (offsets / sigma) ** 2).softmax(0).expand(images.shape[1], 1, 1, -1)
    padded = F.pad(images, [radius] * 4, mode="reflect")
    return F.conv2d(F.conv2d(padded, line, groups=len(line)), line.mT, groups=len(line))


def padded(images: Tensor, shape: Sequence[int]) -> Tensor:
    """At least this high and wide, by repeating the last row and column."""
    below, right = (max(0, new - old) for new, old in zip(shape, images.shape[2:], strict=True))
    return F.pad(images, (0, right, 0, below), mode="replicate") if below or right else images
