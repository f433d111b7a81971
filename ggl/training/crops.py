"""Learn from one tile of each image. A tile has no label, but it has a clean target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ggl.data.dataset import Batch
from ggl.data.filters import padded
from ggl.runtime.seeds import generator


def random_crops(images: Tensor, shape: Sequence[int], ids: Sequence[int]) -> Tensor:
    """One crop of each image, at a place that depends on its id alone."""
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
    # A network that starts from nothing needs many samples, so it gets half-size ones at first.
    small_until: float = 0.0  # a share of the run

    def __call__(self, batch: Batch, progress: float) -> Batch:
        assert batch.targets is not None
        is_small = progress < self.small_until
        shape = [self.side // 2 if is_small else self.side] * 2
        images, targets = (random_crops(x, shape, batch.ids) for x in (batch.images, batch.targets))
        if is_small:  # transposing half of them gives more variety from few photos
            turned = torch.tensor([i % 2 == 1 for i in batch.ids], device=images.device)
            images, targets = (x.mT.where(turned.view(-1, 1, 1, 1), x) for x in (images, targets))
        return batch._replace(images=images, targets=targets, uncropped=batch.images)
