"""Turn a trainer's command line into a run. Mistakes in it are found before torch loads."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ggl import runs
from ggl.files import locked
from ggl.flags import parse
from ggl.hub import absolute_classifier, absolute_name
from ggl.settings import RECIPES, TrainOptions

if TYPE_CHECKING:
    from ggl.training.job import Job

T = TypeVar("T", bound=TrainOptions)

_DEFAULT_LENGTHS: dict[tuple[str, str], dict[str, Any]] = {
    ("sft", "restore"): {"epochs": 5.0},
    ("rl", "restore"): {"epochs": 5.0},
    ("sft", "paper"): {"epochs": 30.0},
    ("rl", "paper"): {"updates": 500},
}
_SAMPLE_MINUTES = 3.0


def read_options(kind: type[T], arguments: list[str]) -> T:
    """The flags, over defaults that come from the run being resumed or else from the recipe."""
    program = f"ggl train-{kind.trainer}"
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("recipe", "data", "out", *runs.LENGTHS):
        peek.add_argument(f"--{flag}", nargs="?")
    peek.add_argument("--resume", action="store_true")
    given = peek.parse_known_args(arguments)[0]

    stem = kind.trainer if given.data else f"sample-{kind.trainer}"
    folder = Path(given.out) if given.out else runs.default_folder(stem, given.resume)
    defaults = kind(**RECIPES.get((kind.trainer, given.recipe), {}), out=folder)
    if given.resume and (folder / runs.CONFIG).exists():
        defaults = runs.saved_options(folder, defaults)
    if any(getattr(given, length) for length in runs.LENGTHS):
        defaults = replace(defaults, minutes=None, epochs=None, updates=None)
    options = parse(kind, arguments, program, defaults)

    if options.data is None:
        options = replace(options, degrade=options.degrade or ("all",))
    if all(getattr(options, length) is None for length in runs.LENGTHS):
        usual = _DEFAULT_LENGTHS[kind.trainer, options.recipe]
        options = replace(options, **usual if options.data else {"minutes": _SAMPLE_MINUTES})
    options.check()
    return replace(
        options,
        data=options.data and options.data.resolve(),
        class_names=options.class_names and options.class_names.resolve(),
        prior=options.prior and absolute_name(options.prior),
        classifier=options.classifier and absolute_classifier(options.classifier),
    )


@contextmanager
def open_job(options: TrainOptions) -> Iterator["Job"]:
    """The job, with its folder locked against other processes."""
    folder = options.out
    assert folder
    with locked(folder):
        runs.check_free(folder, options.resume)
        if (folder / runs.CONFIG).exists():
            runs.check_same_settings(folder, options)
        from ggl.training.job import prepare

        yield prepare(options, folder)
