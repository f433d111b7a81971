"""Simpler remedies than glasses, each tuned on validation images. See also adapting.py."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.classifiers.classifier import Classifier
from ggl.data.filters import autocontrast, blurred, median
from ggl.evaluation.adapting import fine_tuned, with_new_statistics
from ggl.evaluation.lessons import Lessons, merit, scored
from ggl.runtime.console import say

Edit = Callable[[Tensor], Tensor]

_FILTERS: dict[str, Edit] = {
    "autocontrast": autocontrast,
    **{f"gamma {g}": partial(torch.pow, exponent=g) for g in (0.4, 0.6, 0.8, 1.4)},
    **{f"median {n}": partial(median, side=n) for n in (3, 5)},
    **{f"blur {s}": partial(blurred, sigma=s) for s in (0.6, 1.0, 1.6)},
}
_MOST_FOR_BIASES = 2000
_BIAS_PENALTIES = (0.1, 1.0, 10.0, 100.0)  # precisions of a Gaussian prior


class Baseline(NamedTuple):
    setting: str  # what validation chose
    classify: Callable[[Tensor], Tensor]


def best_filter(classifier: Classifier, lessons: Lessons) -> Baseline:
    """At the size that the classifier sees."""

    def filtered(edit: Edit) -> Callable[[Tensor], Tensor]:
        return lambda images: classifier(edit(classifier.view(images)))

    candidates = {name: filtered(edit) for name, edit in _FILTERS.items()}
    name = max(candidates, key=lambda name: lessons.merit(candidates[name]))
    return Baseline(name, candidates[name])


@torch.enable_grad()
def _fitted_bias(logits: Tensor, labels: Tensor, penalty: float) -> Tensor:
    bias = torch.zeros(logits.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([bias], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(logits + bias, labels) + penalty / 2 * bias.square().sum() / len(
            labels
        )
        loss.backward()
        return loss.detach()

    solver.step(objective)
    return bias.detach()


def learned_bias(classifier: Classifier, lessons: Lessons) -> Baseline:
    training = scored(classifier, lessons.training(_MOST_FOR_BIASES))
    logits, labels = scored(classifier, lessons.validation())
    biases = {penalty: _fitted_bias(*training, penalty) for penalty in _BIAS_PENALTIES}
    penalty = max(biases, key=lambda penalty: merit(logits + biases[penalty], labels))
    return Baseline(f"penalty {penalty:g}", lambda x: classifier(x) + biases[penalty].to(x.device))


def tuned_baselines(
    classifier: Classifier, lessons: Lessons | None, seconds: float | None
) -> Iterator[tuple[str, Baseline | str]]:
    """Each by its name, or the reason why it can't apply. `seconds` is the run's training time."""
    names = "filter", "bias", "batchnorm", "fine-tune"
    if lessons is None:
        yield from ((name, "there are no training images; give --train-data") for name in names)
        return
    say("tuning the baselines on validation images")
    yield "filter", best_filter(classifier, lessons)
    yield "bias", learned_bias(classifier, lessons)
    if not isinstance(classifier.network, nn.Module):
        yield from ((name, "the classifier is a function, with no weights") for name in names[2:])
        return
    adapted = with_new_statistics(classifier, lessons)
    yield "batchnorm", Baseline(*adapted) if adapted else "the classifier has no BatchNorm"
    if seconds is None:
        yield "fine-tune", "it gets a run's training time, and no run folder was given"
        return
    starts = [classifier, *([adapted[1]] if adapted else [])]
    yield "fine-tune", Baseline(*fine_tuned(max(starts, key=lessons.merit), lessons, seconds))
