"""Training and evaluation from Python. Keywords are the commands' flags, with underscores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from torch import nn
from torch.utils.data import Dataset

from ggl.config import DeviceOptions, EvaluateOptions, RlOptions, SftOptions
from ggl.data.listing import Listing
from ggl.data.readers.own import own_listing
from ggl.evaluation import table
from ggl.runtime import runs
from ggl.runtime.errors import UserError
from ggl.training import launch

Data = str | Path | Dataset | None
Model = str | Callable[..., Any] | None  # a name, or from images in [0, 1] to logits
T = TypeVar("T", bound=DeviceOptions)


def _typed(kind: type[T], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as the command line would give them."""
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    typed = {}
    for name, value in settings.items():
        if name not in types:
            raise UserError(f"there is no setting {name}; see the command's --help")
        wanted, inner = types[name], get_args(types[name])
        if value is None:
            continue
        if get_origin(wanted) is tuple:
            value, wanted = (value,) if isinstance(value, str | int) else tuple(value), inner[0]
        elif Path in inner:
            value = Path(value)
        elif isinstance(value, Path) or name == "device":
            value = str(value)
        choices = get_args(wanted) if get_origin(wanted) is Literal else None
        for each in value if isinstance(value, tuple) else [value]:
            if choices and each not in choices:
                raise UserError(f"no {name} {each!r}; choose from {', '.join(choices)}")
        typed[name] = value
    return typed


@contextmanager
def _own_parts(data: Data, classifier: Model, settings: dict[str, Any]) -> Iterator[Any]:
    """Names go into the settings. A module is in evaluation mode for as long as we have it."""
    settings["data"] = data if isinstance(data, str | Path) else None
    settings["classifier"] = None if callable(classifier) else classifier
    modules = list(classifier.modules()) if isinstance(classifier, nn.Module) else []
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        yield classifier if callable(classifier) else None
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _listing(split: str, data: Data, classes: Sequence[str] | None, **more: Data) -> Listing | None:
    others = {name: each for name, each in more.items() if each is not None}
    if data is None or isinstance(data, str | Path):
        if others or classes:
            raise UserError("validation= and classes= go with a Dataset; a path brings its own")
        return None
    listing = own_listing({split: data, **others}, classes)
    listing.splits.setdefault("test", [])  # or val would be taken for the test set
    return listing


def _train(
    kind: type[SftOptions] | type[RlOptions],
    data: Data,
    classifier: Model,
    validation: Dataset | None,
    classes: Sequence[str] | None,
    settings: dict[str, Any],
) -> Path:
    with _own_parts(data, classifier, settings) as network:
        given = _typed(kind, settings)
        has_length = any(length in given for length in runs.LENGTHS)
        start = given.get("recipe"), given.get("out"), given.get("resume", False)
        defaults = launch.starting_options(kind, *start, data is not None, has_length)
        options = launch.completed(kind(**vars(defaults) | given), on_sample=data is None)  # type: ignore[arg-type]
        assert isinstance(options, SftOptions | RlOptions)
        return launch.train(options, _listing("train", data, classes, val=validation), network)


def train_sft(
    data: Data = None,
    classifier: Model = None,
    *,
    validation: Dataset | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Path:
    """Train glasses by backpropagation, and return the run's folder."""
    return _train(SftOptions, data, classifier, validation, classes, settings)


def train_rl(
    data: Data = None,
    classifier: Model = None,
    *,
    validation: Dataset | None = None,
    classes: Sequence[str] | None = None,
    **settings: Any,
) -> Path:
    """Train glasses by PPO, and return the run's folder. `reward` may be a module's function."""
    if callable(reward := settings.get("reward")):  # the run keeps its name, so that it can resume
        settings["reward"] = f"{reward.__module__}:{getattr(reward, '__qualname__', reward)}"
    return _train(RlOptions, data, classifier, validation, classes, settings)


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
        options = EvaluateOptions(**_typed(EvaluateOptions, settings))
        options.check()
        rows = table.evaluate(paths, options, _listing("test", data, classes), network)
    return {row["name"]: row for row in rows}
