"""Turn a trainer's command line into a run. Mistakes in it are found before torch loads."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ggl.cli.flags import parse
from ggl.config import LoopOptions, RlOptions, SftOptions, TrainOptions
from ggl.recipes import RECIPES
from ggl.runtime import distributed, runs
from ggl.runtime.files import locked

if TYPE_CHECKING:
    from ggl.data.listing import Listing
    from ggl.training.job import Job

T = TypeVar("T", bound=LoopOptions)


def starting_options(
    kind: type[T], recipe: Any, out: Any, resume: bool, has_data: bool, has_length: bool
) -> T:
    """The defaults: those of the run being resumed, or else the recipe's."""
    stem = kind.trainer if has_data else f"sample-{kind.trainer}"
    folder = Path(out) if out else runs.default_folder(stem, resume)
    defaults = kind(**RECIPES.get((kind.trainer, recipe), {}), out=folder)
    if resume and (folder / runs.CONFIG).exists():
        defaults = runs.saved_options(folder, defaults)
    return replace(defaults, minutes=None, epochs=None, updates=None) if has_length else defaults


def read_options(kind: type[T], arguments: list[str]) -> T:
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("recipe", "data", "out", *runs.LENGTHS):
        peek.add_argument(f"--{flag}", nargs="?")
    peek.add_argument("--resume", action="store_true")
    given = peek.parse_known_args(arguments)[0]
    has_length = any(getattr(given, length) for length in runs.LENGTHS)
    defaults = starting_options(
        kind, given.recipe, given.out, given.resume, bool(given.data), has_length
    )
    options = parse(kind, arguments, f"ggl train-{kind.trainer}", defaults)
    return completed(options, on_sample=options.data is None)


def completed(options: T, on_sample: bool = False) -> T:
    """Checked, with a length, and with paths that mean the same from any working directory."""
    if on_sample and isinstance(options, TrainOptions):
        options = replace(options, degrade=options.degrade or ("all",))
    if all(getattr(options, length) is None for length in runs.LENGTHS):
        options = replace(options, **options.usual_length(on_sample))
    options.check()
    return replace(options, **options.absolute_paths())


@contextmanager
def claimed(options: LoopOptions) -> Iterator[Path]:
    """The run's folder, locked against other runs. A dry run gets one that is thrown away."""
    folder = options.out
    assert folder
    with locked(folder) if distributed.is_main() and not options.dry_run else nullcontext():
        runs.check_free(folder, options.resume)
        if (folder / runs.CONFIG).exists():
            runs.check_same_settings(folder, options)
        distributed.gathered(None)  # every process has looked before the main one writes
        if options.dry_run:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch)
        else:
            yield folder


@contextmanager
def open_job(
    options: TrainOptions,
    listing: "Listing | None" = None,
    network: Callable[..., Any] | None = None,
) -> Iterator["Job"]:
    """`listing` takes the place of --data, and `network` of --classifier."""
    with claimed(options) as folder:
        from ggl.data.readers.discover import discover

        if options.data:
            listing = discover(options.data, options.class_names, options.download)
        from ggl.training.prepare import prepare

        yield prepare(options, folder, listing, network)


def train(
    options: SftOptions | RlOptions,
    listing: "Listing | None" = None,
    network: Callable[..., Any] | None = None,
) -> Path:
    with open_job(options, listing, network) as job:
        from ggl.training.backprop import backprop
        from ggl.training.loop import Loop
        from ggl.training.ppo import ppo

        Loop(job).run(
            ppo(job, options) if isinstance(options, RlOptions) else backprop(job, options)
        )
    return job.folder
