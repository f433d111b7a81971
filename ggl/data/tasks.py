"""Synthetic tasks: hide each image in a texture, or erase part of it."""

from collections.abc import Sequence
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.data.draws import Draws
from ggl.data.filters import coordinates

_DIMMED = 0.25  # the share of its contrast that a suppressed background keeps


def camouflage(images: Tensor, draws: Draws, difficulty: float) -> tuple[Tensor, Tensor]:
    """The middle of each image, in a ragged outline, takes on the texture that surrounds it.

    Returns the masks too. At difficulty 0 the object keeps its look, and at 1 it is gone.
    """
    radius = (coordinates(images) - draws.uniform(-0.1, 0.1, 2)).norm(dim=1, keepdim=True)
    outline = draws.uniform(0.8, 1.0) + 0.1 * draws.field(1, draws.uniform(2, 4))
    masks = ((outline - radius) * 8 + 0.5).clamp(0, 1)
    pattern = draws.field(2, draws.log_uniform(0.4, 2), draws.log_uniform(1, 4))
    blotches = (pattern[:, :1] * draws.log_uniform(0.7, 3)).tanh()
    texture = (draws.uniform(0.12, 0.22) + draws.uniform(-0.04, 0.04, 3)) * blotches
    texture = texture + draws.uniform(-0.04, 0.04, 3) * pattern[:, 1:]
    background = images.mean((2, 3), keepdim=True) + draws.uniform(-0.06, 0.06, 3) + texture
    return torch.lerp(background, images, masks * (1 - difficulty)).clamp(0, 1), masks


def partial(images: Tensor, draws: Draws, difficulty: float) -> Tensor:
    """Paint over the share `difficulty` of each image, in patches of its border's usual colour."""
    field = draws.field(1, draws.uniform(2, 5))
    level = NormalDist().inv_cdf(min(max(difficulty, 1e-9), 1 - 1e-9))
    border = torch.cat([images[:, :, [0, -1]].flatten(2), images[..., [0, -1]].flatten(2)], 2)
    return torch.where(
        field < level, border.sort().values[..., border.shape[2] // 2, None, None], images
    )


def apply_tasks(
    images: Tensor, kinds: Sequence[str], difficulty: float, source: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    """The images under the tasks among `kinds`, and masks if the task has them."""
    draws, masks = Draws(images, source), None
    if "camouflage" in kinds:
        images, masks = camouflage(images, draws, difficulty)
    return partial(images, draws, difficulty) if "partial" in kinds else images, masks


def background(masks: Tensor) -> Tensor:
    """Where the background is. An image whose mask is empty has no background."""
    return (1 - masks) * (masks.amax((2, 3), keepdim=True) > 0)


def without_background(images: Tensor, masks: Tensor) -> Tensor:
    """The background blurred and dimmed."""
    smooth = F.interpolate(
        F.adaptive_avg_pool2d(images.cpu(), 8), images.shape[2:], mode="bilinear"
    )
    quiet = torch.lerp(images.mean((2, 3), keepdim=True), smooth.to(images), _DIMMED)
    return torch.lerp(images, quiet, background(masks))
