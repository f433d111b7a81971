"""From the settings that a user gave to a trainer's whole config, and the run's config.json.

Imports no torch, so that a mistake is reported at once.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ggl.config import FitConfig, TrainConfig
from ggl.glasses import migrate
from ggl.recipes import RECIPES, SAMPLE_RUN, Settings
from ggl.runtime import distributed, runs
from ggl.runtime.errors import UserError
from ggl.runtime.files import locked, write_json
from ggl.runtime.hub import absolute_classifier, absolute_name, read_json, same_model
from ggl.runtime.records import check_keys, flag, flattened, updated

_NO_LENGTH: Settings = dict.fromkeys(("minutes", "epochs", "updates"))
# A resumed run may move to another machine, find its data elsewhere, or go on for longer.
_MAY_CHANGE = {"out", "resume", "data", "class_names", "download", "skip_unreadable", *_NO_LENGTH}
_MAY_CHANGE |= {"device", "precision", "compile", "micro_batch", "recompute", "checkpoint_minutes"}
_MAY_CHANGE |= {"tensorboard", "dry_run", "queries", "bit_depth", "class_outputs"}


def recipe_defaults[T: FitConfig](kind: type[T], recipe: str | None = None) -> T:
    if not issubclass(kind, TrainConfig):
        return updated(kind(), RECIPES[kind.trainer, None])
    config = updated(kind(), {"recipe": recipe} if recipe else {})
    return updated(config, RECIPES[kind.trainer, config.recipe])


def _with_absolute_paths[T: FitConfig](config: T) -> T:
    """Paths that mean the same from any working directory."""
    settings = flattened(config)
    makers = dict.fromkeys(("data", "clean", "class_names", "class_outputs"), Path.resolve)
    namers = {"prior": absolute_name, "init": absolute_name, "classifier": absolute_classifier}
    changes: Settings = {
        name: make(settings[name]) for name, make in (makers | namers).items() if settings.get(name)
    }
    return updated(config, changes)


def resolve[T: FitConfig](kind: type[T], given: Settings, has_dataset: bool = False) -> T:
    """`given` over the settings of the run being resumed, or else over the recipe's."""
    on_sample = issubclass(kind, TrainConfig) and not (given.get("data") or has_dataset)
    stem, resume = f"sample-{kind.trainer}" if on_sample else kind.trainer, given.get("resume")
    folder = Path(given.get("out") or runs.default_folder(stem, bool(resume)))
    if resume and (folder / runs.CONFIG).exists():
        config = saved_config(kind, folder)
    else:
        config = recipe_defaults(kind, given.get("recipe"))
        config = updated(config, _NO_LENGTH | SAMPLE_RUN) if on_sample else config
        config = updated(config, _NO_LENGTH) if given.get("queries") else config
    config = updated(config, _NO_LENGTH) if given.keys() & _NO_LENGTH else config
    config = updated(config, given | {"out": folder})
    config.check()
    config = _with_absolute_paths(config)
    _check_folder(config, folder)
    return config


def write_config(folder: Path, config: FitConfig) -> None:
    content = {"format": runs.FORMAT, "trainer": config.trainer, "options": flattened(config)}
    write_json(folder / runs.CONFIG, content)


def saved_config[T: FitConfig](kind: type[T], folder: Path) -> T:
    path, known = folder / runs.CONFIG, flattened(kind())
    content = read_json(path)
    runs.check_format(content, path)
    check_keys(content, dict.fromkeys(("format", "trainer", "options")), path)
    if content["trainer"] != kind.trainer:
        raise UserError(f"{path} is of a run of train-{content['trainer']}; resume it with that")
    options = content["options"] if isinstance(content["options"], dict) else {}
    options = migrate.run_options(options, content["format"], kind.trainer, known)
    check_keys(options, known, path)
    try:
        return updated(updated(kind(), options), {"out": folder, "download": False})
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _check_folder(config: FitConfig, folder: Path) -> None:
    """The folder is free, or it holds the run that `config` resumes."""
    runs.check_free(folder, config.run.resume)
    if not (folder / runs.CONFIG).exists():
        return
    saved, given = flattened(saved_config(type(config), folder)), flattened(config)

    def shown(value: object) -> str:
        if value in (None, ()):
            return "unset"
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    # Good pictures may move, but adding them would change the objective.
    may_change = _MAY_CHANGE | ({"clean"} if saved.get("clean") else set())
    differences = [
        f"{flag(name)} {shown(saved[name])} (now {shown(given[name])})"
        for name in given
        if name not in may_change and saved[name] != given[name]
        if not (name in ("prior", "classifier") and same_model(saved[name], given[name]))
    ]
    if differences:
        raise UserError(
            f"{folder} was started with {', '.join(differences)}; drop that, or use a new --out"
        )


@contextmanager
def claimed(config: FitConfig) -> Iterator[Path]:
    """The run's folder, locked against other runs. A dry run gets one that is thrown away."""
    folder, is_dry = config.run.out, config.run.dry_run
    assert folder
    with locked(folder) if distributed.is_main() and not is_dry else nullcontext():
        _check_folder(config, folder)  # again, now that no other run can take it
        distributed.gathered(None)  # every process has looked before the main one writes
        with tempfile.TemporaryDirectory() if is_dry else nullcontext(folder) as place:
            yield Path(place)
