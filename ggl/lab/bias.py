"""What a prior draws, as a classifier sees it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.classifier import load_classifier
from ggl.config import FUNCTION_NAME, ClassifierOptions
from ggl.data.listing import Class
from ggl.glasses.classifier_choice import choose_classifier
from ggl.glasses.file import read_glasses
from ggl.runtime import devices
from ggl.runtime.errors import UserError
from ggl.runtime.hub import CLASSIFIER_NAME

_Z = 1.959964


def wilson_interval(count: int, total: int) -> list[float]:
    """95%, in percent. Unlike the normal interval, it is still right near 0 and 100."""
    reach = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return [100 * (count + _Z**2 / 2 + side * reach) / (total + _Z**2) for side in (-1, 1)]


class BiasProbe:
    """Sorts images among `attributes`, or among all the classes of a run's classifier."""

    def __init__(
        self,
        classifier: str,
        attributes: Sequence[str] = (),
        template: str | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        classes = [Class(name, name) for name in dict.fromkeys(attributes)]
        is_run = not (CLASSIFIER_NAME.fullmatch(classifier) or FUNCTION_NAME.fullmatch(classifier))
        if is_run and not classes and (own := read_glasses(classifier).classifier):
            classes = own.classes
        if len(classes) < 2:
            raise UserError("there is nothing to tell apart; name two or more --attributes")
        spec, positions = choose_classifier(
            classifier, classes, ClassifierOptions(template=template)
        )
        if spec.needs_fitting:
            raise UserError("a new probe has no head; use clip:ID, or a run as the --classifier")
        self.names, self.columns = [str(c) for c in classes], [positions[c.id] for c in classes]
        self.name, self.device = spec.name, devices.pick_device(device)
        self.classifier = load_classifier(spec, self.device, devices.pick_dtype(self.device))

    @torch.no_grad()
    def labels(self, images: Tensor) -> Tensor:
        logits = [self.classifier(part.to(self.device)).cpu() for part in images.split(16)]
        return torch.cat(logits)[:, self.columns].argmax(1)

    def shares(self, labels: Tensor) -> list[dict[str, Any]]:
        counts, total = labels.bincount(minlength=len(self.names)).tolist(), len(labels)
        return [
            {"attribute": name, "count": count, "share": 100 * count / total}
            | {"interval": wilson_interval(count, total)}
            for name, count in zip(self.names, counts, strict=True)
        ]
