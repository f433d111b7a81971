"""Resizing, padding, blurring and warping."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.runtime.tracing import is_symbolic, larger

THUMBNAIL = (32, 32)  # the size at which the edit of a tile sees the whole image


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if is_symbolic(*images.shape[2:], *size):
        return F.interpolate(images, size, mode="bilinear", antialias=True)  # right for any size
    if tuple(images.shape[2:]) == tuple(size):
        return images
    shrinks = any(new < old for new, old in zip(size, images.shape[2:], strict=True))
    if shrinks and size[1] == 1:  # in its other layout, PyTorch antialiases one column wrongly
        images = images.contiguous(memory_format=torch.channels_last)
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
    below, right = (
        larger(old, new) - old for new, old in zip(shape, images.shape[2:], strict=True)
    )
    if is_symbolic(below, right) or below or right:
        return F.pad(images, (0, right, 0, below), mode="replicate")
    return images


def convolved(images: Tensor, kernels: Tensor) -> Tensor:
    """Each image by its own kernel [B, 1, K, K], which is scaled to add up to 1."""
    radius = kernels.shape[2] // 2
    padded = F.pad(images, [radius] * 4, mode="reflect")
    size = padded.shape[2:]
    response = torch.fft.rfft2(kernels / kernels.sum((2, 3), keepdim=True), s=size)
    result = torch.fft.irfft2(torch.fft.rfft2(padded) * response, s=size)
    return result[:, :, 2 * radius :, 2 * radius :]


def coordinates(images: Tensor) -> Tensor:
    """Each pixel's x and y, [1, 2, H, W], from -1 to 1."""
    ys, xs = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in images.shape[2:])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"))[None]


def displaced(images: Tensor, offsets: Tensor) -> Tensor:
    """Read each pixel from `offsets` [B, 2, H, W] away, where the image is 2 wide."""
    grid = (coordinates(images) + offsets).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def median(images: Tensor, side: int) -> Tensor:
    windows = F.pad(images, [side // 2] * 4, mode="replicate").unfold(2, side, 1).unfold(3, side, 1)
    return windows.flatten(4).median(4).values


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to fill [0, 1], ignoring its darkest and its brightest 1%."""
    low, high = (images.flatten(2).quantile(q, 2)[..., None, None] for q in (0.01, 0.99))
    return ((images - low) / (high - low).clamp(min=1 / 255)).clamp(0, 1)
