"""The paper's training augmentation."""

import torch
from torch import Tensor

from ggl.data.dataset import Batch


def flip_and_jitter(
    batch: Batch, masks: Tensor | None, source: torch.Generator
) -> tuple[Batch, Tensor | None]:
    """A mask or a good picture is flipped with its image."""
    from torchvision.transforms.v2 import functional as tv

    draws, results = 2 * torch.rand(len(batch.ids), 5, generator=source) - 1, []
    flips = draws[:, 0].view(-1, 1, 1, 1).to(batch.images) > 0
    images, targets, masks = (
        x if x is None else torch.where(flips, x.flip(-1), x)
        for x in (batch.images, batch.targets, masks)
    )
    assert images is not None
    for image, (_, light, contrast, saturation, hue) in zip(images, draws.tolist(), strict=True):
        image = tv.adjust_contrast(tv.adjust_brightness(image, 1 + 0.1 * light), 1 + 0.1 * contrast)
        results.append(tv.adjust_hue(tv.adjust_saturation(image, 1 + 0.1 * saturation), 0.05 * hue))
    return batch._replace(images=torch.stack(results), targets=targets), masks
