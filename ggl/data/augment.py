"""The paper's training augmentation."""

import torch
from torch import Tensor


def flip_and_jitter(
    images: Tensor, masks: Tensor | None, source: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    from torchvision.transforms.v2 import functional as tv

    results = []
    draws = 2 * torch.rand(len(images), 5, generator=source) - 1
    for image, (flip, light, contrast, saturation, hue) in zip(images, draws.tolist(), strict=True):
        image = tv.adjust_brightness(image.flip(-1) if flip > 0 else image, 1 + 0.1 * light)
        image = tv.adjust_contrast(image, 1 + 0.1 * contrast)
        results.append(tv.adjust_hue(tv.adjust_saturation(image, 1 + 0.1 * saturation), 0.05 * hue))
    if masks is not None:
        masks = torch.where(draws[:, 0].view(-1, 1, 1, 1).to(masks) > 0, masks.flip(-1), masks)
    return torch.stack(results), masks
