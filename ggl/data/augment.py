"""Training's augmentations: the paper's, and a restorer's."""

import torch
from torch import Tensor

from ggl.data.dataset import Batch
from ggl.data.filters import resized

WIDEST_VIEW = 1.3  # photos for `reframed` are read up to this many times its size
_NARROWEST_VIEW = 0.8  # of its size; enlarging more would make the target soft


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


def reframed(photos: Tensor, size: int, source: torch.Generator) -> Tensor:
    """A random square of each photo, at `size`, flipped or not, and in slightly other light."""
    side, least, results = photos.shape[2], round(_NARROWEST_VIEW * size), []
    for photo in photos:
        zoom, top, left, flip, *luck = torch.rand(9, generator=source).tolist()
        width = round(least + zoom * (side - least))
        y, x = (round(share * (side - width)) for share in (top, left))
        view = resized(photo[None, :, y : y + width, x : x + width], (size, size))[0]
        gamma, saturation, *gains = (1 + 0.3 * (each - 0.5) for each in luck)
        view = torch.lerp(view.mean(0, keepdim=True), view, saturation).clamp(min=0) ** gamma
        view = view * view.new_tensor(gains).view(3, 1, 1) ** 0.3
        results.append(view.flip(-1) if flip < 0.5 else view)
    return torch.stack(results).clamp(0, 1)
