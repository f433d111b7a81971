"""The terms of the supervised loss. Each is a mean over the batch, and says what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.classifiers.classifier import Classifier
from ggl.config import LossOptions
from ggl.data.dataset import Batch
from ggl.data.filters import resized

STAGE_WEIGHTS = (4, 4, 8, 8)  # early to late
_BANDS, _BAND_WEIGHT = 4, 8
_SMALLEST_FOR_ALL_STAGES = 128  # pixels a side; the last stage means little on a smaller crop


@dataclass
class Prediction:
    """The editor's output for a batch. The classifier runs on it only if a term asks."""

    output: Tensor
    batch: Batch
    classifier: Classifier

    @cached_property
    def edited(self) -> Tensor:
        return self.output.clamp(0, 1)

    @cached_property
    def features(self) -> Tensor:
        return self.classifier.features(self.edited)

    @cached_property
    def logits(self) -> Tensor:
        return self.classifier.head(self.features)

    @property
    def targets(self) -> Tensor:
        assert self.batch.targets is not None
        return self.batch.targets


Term = tuple[float, Callable[[Prediction], Tensor]]  # a weight and a loss


def cross_entropy(prediction: Prediction) -> Tensor:
    """Needs labels, and so whole images."""
    return F.cross_entropy(prediction.logits, prediction.batch.labels)


def pixel_error(edited: Tensor, batch: Batch) -> Tensor:
    """The mean absolute error where the target is known; 0 for a batch that has no target."""
    if batch.targets is None:
        return edited.new_zeros(())
    error = (edited - batch.targets).abs()
    return (error if batch.known is None else error * batch.known).mean()


def feature_distance(prediction: Prediction) -> Tensor:
    """1 - cosine between the classifier's features. Needs a target for every pixel."""
    with torch.no_grad():
        wanted = prediction.classifier.features(prediction.targets)
    return 1 - F.cosine_similarity(prediction.features, wanted).mean()


def band_error(error: Tensor) -> Tensor:
    """The mean absolute error in each fine band of a pyramid, summed. Blind to exposure."""
    total = error.new_zeros(())
    for _ in range(_BANDS):
        coarse = F.avg_pool2d(error, 2, ceil_mode=True)
        total, error = total + (error - resized(coarse, error.shape[2:])).abs().mean(), coarse
    return total


def _cosine_distance(a: Tensor, b: Tensor) -> Tensor:
    """In fewer passes over the maps than torch's takes."""
    return 1 - ((a * b).sum(1) * ((a * a).sum(1) * (b * b).sum(1) + 1e-6).rsqrt()).mean()


def stage_distance(prediction: Prediction) -> Tensor:
    """The distance between the classifier's maps, stage by stage. Needs targets; takes crops."""
    output, maps = prediction.output, prediction.classifier.maps
    count = len(STAGE_WEIGHTS) - (output.shape[2] < _SMALLEST_FOR_ALL_STAGES)
    with torch.no_grad():
        wanted = maps(prediction.targets, count)
    clamped = output + (prediction.edited - output).detach()  # clipped pixels keep their gradient
    pairs = zip(STAGE_WEIGHTS, maps(clamped, count), wanted, strict=False)
    return torch.stack([weight * _cosine_distance(a, b) for weight, a, b in pairs]).sum()


def whole_image_terms(options: LossOptions, has_clean_targets: bool) -> list[Term]:
    return [
        (options.label_weight, cross_entropy),
        (options.pixel_weight, lambda p: pixel_error(p.edited, p.batch)),
        (options.feature_weight * has_clean_targets, feature_distance),
    ]


def crop_terms(options: LossOptions) -> list[Term]:
    # A classifier's gradient is all fine texture and slow to teach shapes, so the bands do that.
    return [
        (options.pixel_weight, lambda p: F.l1_loss(p.output, p.targets)),
        (options.pixel_weight * _BAND_WEIGHT, lambda p: band_error(p.output - p.targets)),
        (options.feature_weight, stage_distance),
    ]
