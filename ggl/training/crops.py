"""Learn from one tile of each image. A tile has no label, but it has a clean target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ggl.data.dataset import Batch
from ggl.data.filters import padded
from ggl.data.plain_scenes import plain_scene
from ggl.runtime.seeds import generator

_SMALL_UNTIL = 0.6  # of the run
_AMPLE_BATCH = 32
_PLAIN_SHARE = 0.08


def random_crops(images: Tensor, shape: Sequence[int], ids: Sequence[int]) -> Tensor:
    """One crop of each image, at a place that depends on its id alone."""
    if images.shape[2:] == tuple(shape):
        return images
    crops, (height, width) = [], shape
    for image, image_id in zip(padded(images, shape), ids, strict=True):
        source = generator("crop", image_id)
        y = int(torch.randint(image.shape[1] - height + 1, (), generator=source))
        x = int(torch.randint(image.shape[2] - width + 1, (), generator=source))
        crops.append(image[:, y : y + height, x : x + width])
    return torch.stack(crops)


@dataclass(frozen=True)
class Crops:
    side: int
    small_until: float = 0.0  # the share of the run for which they are half as wide

    @staticmethod
    def for_restorer(side: int, batch: int) -> Crops:
        """A whole network needs many samples, so a small batch is of cheap ones at first."""
        return Crops(side, _SMALL_UNTIL * (batch < _AMPLE_BATCH))

    def __call__(self, batch: Batch, progress: float) -> Batch:
        assert batch.targets is not None
        shape = [self.side // 2 if progress < self.small_until else self.side] * 2
        images, targets = (random_crops(x, shape, batch.ids) for x in (batch.images, batch.targets))
        return batch._replace(images=images, targets=targets, uncropped=batch.images)


def with_variety(batch: Batch) -> Batch:
    """For a restorer: half are transposed, and a few give way to plain scenes, to leave alone."""
    assert batch.targets is not None
    images, targets = batch.images.clone(), batch.targets.clone()
    for index, image_id in enumerate(batch.ids):
        source = generator("plain", image_id)
        if torch.rand((), generator=source) < _PLAIN_SHARE:
            images[index] = targets[index] = plain_scene(images[index, None], source)[0]
        elif image_id % 2 and images.shape[2] == images.shape[3]:
            images[index], targets[index] = batch.images[index].mT, batch.targets[index].mT
    return batch._replace(images=images, targets=targets)
