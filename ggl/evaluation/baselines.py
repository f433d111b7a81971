"""Simpler remedies than glasses, each tuned on validation images. See also adapting.py."""

import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.classifiers.classifier import Classifier
from ggl.classifiers.pseudo_labels import with_pseudo_labels
from ggl.config import SMALL_IMAGE
from ggl.data.dataset import Dataset
from ggl.data.filters import autocontrast, blurred, median
from ggl.data.loader import Loader
from ggl.editors.choice import load_size
from ggl.evaluation.adapting import fine_tuned, with_new_statistics
from ggl.evaluation.baseline_data import BaselineData, fit_of, logits_and_labels
from ggl.evaluation.candidates import edited_by, key_of, unedited
from ggl.evaluation.plan import Plan
from ggl.evaluation.scoring import Candidate, Scorer
from ggl.evaluation.verdicts import BASELINE, Row
from ggl.glasses.file import read_glasses
from ggl.glasses.gate import Gate
from ggl.runtime import runs
from ggl.runtime.console import say
from ggl.runtime.seeds import digest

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


def best_filter(classifier: Classifier, data: BaselineData) -> Baseline:
    """At the size that the classifier sees."""

    def filtered(edit: Edit) -> Callable[[Tensor], Tensor]:
        return lambda images: classifier(edit(classifier.view(images)))

    candidates = {name: filtered(edit) for name, edit in _FILTERS.items()}
    name = max(candidates, key=lambda name: data.score(candidates[name]))
    return Baseline(name, candidates[name])


@torch.enable_grad()
def _fitted_bias(logits: Tensor, labels: Tensor, penalty: float) -> Tensor:
    bias = torch.zeros(logits.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([bias], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        prior = penalty / 2 * bias.square().sum() / len(labels)
        loss = F.cross_entropy(logits + bias, labels) + prior
        loss.backward()
        return loss.detach()

    solver.step(objective)
    return bias.detach()


def learned_bias(classifier: Classifier, data: BaselineData) -> Baseline:
    training = logits_and_labels(classifier, data.training(_MOST_FOR_BIASES))
    logits, labels = logits_and_labels(classifier, data.validation())
    biases = {penalty: _fitted_bias(*training, penalty) for penalty in _BIAS_PENALTIES}
    penalty = max(biases, key=lambda penalty: fit_of(logits + biases[penalty], labels))
    return Baseline(f"penalty {penalty:g}", lambda x: classifier(x) + biases[penalty].to(x.device))


def _tuned(
    classifier: Classifier, data: BaselineData | None, seconds: float | None
) -> Iterator[tuple[str, Baseline | str]]:
    """Each by its name, or the reason why it can't apply. `seconds` is the run's training time."""
    names = "filter", "bias", "batchnorm", "fine-tune"
    if data is None:
        yield from ((name, "there are no training images; give --train-data") for name in names)
        return
    say("tuning the baselines on validation images")
    yield "filter", best_filter(classifier, data)
    yield "bias", learned_bias(classifier, data)
    if not isinstance(classifier.network, nn.Module):
        yield from ((name, "the classifier is a function, with no weights") for name in names[2:])
        return
    adapted = with_new_statistics(classifier, data)
    yield "batchnorm", Baseline(*adapted) if adapted else "the classifier has no BatchNorm"
    if seconds is None:
        yield "fine-tune", "it gets a run's training time, and no run folder was given"
        return
    starts = [classifier, *([adapted[1]] if adapted else [])]
    yield "fine-tune", Baseline(*fine_tuned(max(starts, key=data.score), data, seconds))


def _baseline_data(plan: Plan, classifier: Classifier, test: Loader) -> BaselineData | None:
    if plan.training is None:
        return None
    train, validation, positions, has_labels, damage = plan.training
    size = load_size(None, train.side, classifier.size)
    size = test.size if plan.config.damage.degrade else size

    def loader(data: Dataset) -> Loader:
        known = data.only(item for item in data.items if item.label in positions)
        squares = Loader(known, size, positions, test.device)
        return squares if has_labels else with_pseudo_labels(squares, classifier)

    return BaselineData(loader(train), loader(validation), damage, plan.config.seed)


def _training_seconds(plan: Plan) -> float | None:
    """Of the longest run, so that no run has had more time than a baseline."""
    folders = [Path(run) for run in plan.runs.values() if Path(run, runs.METRICS).is_file()]
    times = [entry.get("seconds") or 0 for run in folders for entry in runs.read_metrics(run)]
    return max(times, default=0) or None


def baselines(
    plan: Plan, classifier: Classifier, scorer: Scorer, skipped: dict[str, str]
) -> Iterator[tuple[Candidate, Row]]:
    """The rows of those that apply. `skipped` gets the reason for each of the others."""
    if plan.test.side <= SMALL_IMAGE:
        skipped[f"{BASELINE}photos"] = f"they are for images of over {SMALL_IMAGE} px"
    elif "photos" not in plan.runs.values():
        row = read_glasses(runs.shipped_glasses()["photos"])
        load = partial(edited_by, row, [], classifier, scorer)
        yield (
            Candidate(f"{BASELINE}photos", key_of(row), load, row.gate),
            {"setting": str(row.gate)},
        )
    data = _baseline_data(plan, classifier, scorer.loader)
    for name, baseline in _tuned(classifier, data, _training_seconds(plan)):
        if isinstance(baseline, str):
            skipped[BASELINE + name] = baseline
            continue
        key = digest(uuid.uuid4().hex)  # it is tuned afresh, so no earlier chunk is its own
        load = partial(unedited, baseline.classify)
        yield Candidate(BASELINE + name, key, load, Gate()), {"setting": baseline.setting}
