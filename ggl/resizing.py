"""The one way in which an edit resizes images."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

THUMBNAIL = (32, 32)  # all of a whole image that the edit of a tile depends on


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    shrinks = any(new < old for new, old in zip(size, images.shape[2:], strict=True))
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)
