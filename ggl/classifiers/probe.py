"""Fit a linear head on a frozen backbone's features."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.classifiers.classifier import Classifier
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.dataset import Dataset
from ggl.data.loader import Loader
from ggl.data.splits import subset
from ggl.runtime import devices, distributed
from ggl.runtime.console import progress

MAX_IMAGES = 20_000
_PENALTY = 20.0  # the precision of a Gaussian prior on the weights, for standardised features


@torch.enable_grad()
def fit_head(features: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Logistic regression."""
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-8)
    x = (features - mean) / scale
    weight = torch.zeros(classes, x.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        penalty = _PENALTY / 2 * (weight.square().sum() + bias.square().sum()) / len(x)
        loss = F.cross_entropy(F.linear(x, weight, bias), labels) + penalty
        loss.backward()
        return loss.detach()

    solver.step(objective)
    unscaled = weight.detach() / scale
    return {"weight": unscaled, "bias": bias.detach() - unscaled @ mean}


@torch.no_grad()
def fit_probe(classifier: Classifier, spec: ClassifierSpec, loader: Loader) -> ClassifierSpec:
    """Give the classifier its head, and return the spec that holds it."""
    data = loader.data
    items = subset(data.items, MAX_IMAGES)
    loader = replace(loader, data=Dataset(items, [0] * len(items), data.side))
    features, labels = [], []
    count = 4 * devices.micro_batch_for(
        loader.device, max(classifier.size or 0, loader.size), False
    )
    with progress("fitting the probe", len(items)) as bar:
        for batch in loader.batches(distributed.share(loader.spans(count))):
            features.append(classifier.features(batch.images).cpu())
            labels.append(batch.labels.cpu())
            bar.update(len(batch.ids) * distributed.world_size())
    everyone = distributed.gathered((features, labels))
    whole = [
        torch.cat([part for own in column for part in own])
        for column in zip(*everyone, strict=True)
    ]
    head = distributed.gathered(fit_head(whole[0], whole[1], len(spec.classes)))[0]
    classifier.set_head(**head)
    return replace(spec, probe=head)
