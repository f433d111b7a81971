"""Learn from one tile of each image, by comparing its edit with the same tile, clean."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import SftOptions
from ggl.data.dataset import Batch
from ggl.data.filters import resized
from ggl.diffusion.noise import Noise
from ggl.editors.tiled import random_crops
from ggl.training.job import Job

# Shares of a run with a lens. It needs many samples, so it starts on the cheapest kind.
WHOLE_TILES_FROM, PRIOR_FROM = 0.6, 0.9
_STAGE_WEIGHTS = (4, 4, 8, 8)
_BANDS, _BAND_WEIGHT = 4, 8
_CALIBRATION_IMAGES = 8


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """1 - cosine, in fewer passes over the maps than torch's takes."""
    return 1 - ((a * b).sum(1) * ((a * a).sum(1) * (b * b).sum(1) + 1e-6).rsqrt()).mean()


def band_error(error: Tensor) -> Tensor:
    """Summed over the finest bands of a pyramid, so that an unknowable exposure costs nothing."""
    total = error.new_zeros(())
    for _ in range(_BANDS):
        coarse = F.avg_pool2d(error, 2, ceil_mode=True)
        total, error = total + (error - resized(coarse, error.shape[2:])).abs().mean(), coarse
    return total


def crop_losses(job: Job, options: SftOptions) -> Callable[[Batch], dict[str, Tensor]]:
    editor, classifier, lens = job.editor, job.classifier, job.learning_lens
    tile = editor.edit.tile
    if options.feature_weight:  # the same images in every process, and on resuming; see SoftReLU
        first = job.train(list(range(min(_CALIBRATION_IMAGES, job.image_count))))
        with torch.no_grad():
            classifier.maps(random_crops(first.images, tile, first.ids), len(_STAGE_WEIGHTS))

    def losses(part: Batch) -> dict[str, Tensor]:
        assert part.clean is not None
        is_early = lens is not None and job.done < WHOLE_TILES_FROM
        crops, clean = (
            random_crops(x, tile // 2 if is_early else tile, part.ids)
            for x in (editor.toned(part.images), part.clean)
        )
        if lens and job.done < PRIOR_FROM:
            if is_early:  # twice the variety, from few photos
                turned = torch.tensor([i % 2 == 1 for i in part.ids], device=crops.device)
                crops, clean = (x.mT.where(turned.view(-1, 1, 1, 1), x) for x in (crops, clean))
            edited = lens(part.images, crops, None, editor.prior.dtype)
        else:
            noise, prompts = Noise(options.seed, part.ids), job.oracle(part.labels)
            edited = editor.patch(part.images, crops, noise, prompts, options.last_steps)
        loss = options.pixel_weight * F.l1_loss(edited, clean)
        if lens:  # a classifier's gradient is all fine texture, and is slow to teach shapes
            loss = loss + options.pixel_weight * _BAND_WEIGHT * band_error(edited - clean)
        if options.feature_weight:
            # The last stage means little on a small crop, and only a lens gets enough samples to
            # average out the noise of the late stages' gradients.
            count = (3 if is_early else 4) if lens else 2
            with torch.no_grad():
                targets = classifier.maps(clean, count)
            weights = _STAGE_WEIGHTS if lens else [1 / len(targets)] * count
            maps = classifier.maps(edited + (edited.clamp(0, 1) - edited).detach(), count)
            for weight, seen, target in zip(weights, maps, targets, strict=False):
                loss = loss + options.feature_weight * weight * _distance(seen, target)
        return {"loss": loss}

    return losses
