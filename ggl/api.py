"""Training and evaluation from Python. Keywords are the commands' flags, with underscores."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from ggl.classifiers.functions import evaluating
from ggl.classifiers.held import modules_of
from ggl.config import EvaluateConfig, RlConfig, SftConfig
from ggl.data.listing import Listing
from ggl.data.readers.own import own_listing
from ggl.evaluation import evaluate as evaluation
from ggl.runtime.errors import UserError
from ggl.runtime.records import updated
from ggl.training.settings import resolve
from ggl.training.train import train

Data = str | Path | Dataset | None
Model = str | Callable[..., Any] | None  # a name, or from images in [0, 1] to logits

_FOR_PATHS = {
    "class_names": "give its names as classes=",
    "download": "drop it",
    "skip_unreadable": "drop it",
}


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """As the command line would give them: None is left out, and no_base=True is base=False."""
    given = {}
    for name, value in settings.items():
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), not value
        if value is not None:
            given[name] = str(value) if name == "device" else value
    return given


@contextmanager
def _own_parts(data: Data, classifier: Model, settings: dict[str, Any]) -> Iterator[Any]:
    """Names go into the settings. A module is in evaluation mode for as long as we have it."""
    settings["data"] = data if isinstance(data, str | Path) else None
    for name, remedy in _FOR_PATHS.items():
        if settings.get(name) and data is not None and settings["data"] is None:
            raise UserError(f"{name}= would have no effect on a Dataset; {remedy}")
    settings["classifier"] = None if callable(classifier) else classifier
    with evaluating(modules_of(classifier)):  # the backward pass may run it again
        yield classifier if callable(classifier) else None


def _is_list(names: object) -> bool:
    """An array or a dict's keys will do. A set has no order, and a dict may mean either side."""
    is_flat = isinstance(names, Collection) and getattr(names, "ndim", 1) == 1
    return is_flat and not isinstance(names, str | set | frozenset | Mapping)


def _listing(split: str, data: Data, classes: Sequence[str] | None, **more: Data) -> Listing | None:
    if classes is not None and not _is_list(classes):
        raise UserError("classes= must list the names in the order of their labels; give a list")
    others = {name: each for name, each in more.items() if each is not None}
    if data is None or isinstance(data, str | Path):
        if others or (classes is not None and len(classes)):
            raise UserError("validation= and classes= go with a Dataset; a path brings its own")
        return None
    if any(isinstance(each, str | Path) for each in others.values()):
        raise UserError("validation= takes a Dataset, not a path; give ImageFolder(path)")
    listing = own_listing({split: data, **others}, classes)
    listing.splits.setdefault("test", [])  # or val would be taken for the test set
    return listing


def _train(
    kind: type[SftConfig | RlConfig],
    data: Data,
    classifier: Model,
    validation: Dataset | None,
    classes: Sequence[str] | None,
    settings: dict[str, Any],
) -> Path:
    with _own_parts(data, classifier, settings) as network:
        config = resolve(kind, _given(settings), has_dataset=data is not None)
        return train(config, _listing("train", data, classes, val=validation), network)


def train_sft(
    data: Data = None,
    classifier: Model = None,
    *,
    validation: Dataset | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Path:
    """Train glasses by backpropagation, and return the run's folder."""
    return _train(SftConfig, data, classifier, validation, classes, settings)


def train_rl(
    data: Data = None,
    classifier: Model = None,
    *,
    validation: Dataset | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Path:
    """Train glasses from rewards, and return the run's folder. `reward` may be a function."""
    if callable(reward := settings.get("reward")):  # the run keeps its name, so that it can resume
        settings["reward"] = f"{reward.__module__}:{getattr(reward, '__qualname__', reward)}"
    return _train(RlConfig, data, classifier, validation, classes, settings)


def evaluate(
    run: str | Path | Sequence[str | Path] = (),
    data: Data = None,
    classifier: Model = None,
    *,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> dict[str, dict[str, Any]]:
    """Write the report, and return the rows of results.json by name."""
    paths = [str(path) for path in ([run] if isinstance(run, str | Path) else run)]
    with _own_parts(data, classifier, settings) as network:
        config = updated(EvaluateConfig(), _given(settings))
        config.check()
        rows = evaluation.evaluate(paths, config, _listing("test", data, classes), network)
    return {row["name"]: row for row in rows}
