"""ggl evaluate"""

from dataclasses import dataclass

import tyro

from ggl.cli.flags import parse
from ggl.config import EvaluateConfig
from ggl.evaluation.folder import checked_ledger
from ggl.runtime import runs


@dataclass(frozen=True)
class Flags(EvaluateConfig):
    """Score the classifier alone, the untuned prior and each run, on the same images and noise."""

    run: tyro.conf.Positional[tuple[str, ...]] = ()
    """Run folders, adapter files or names of shipped glasses."""


def _newest_sample_runs() -> list[str]:
    found = []
    for stem in ("sample-sft", "sample-rl"):
        found += [str(run) for run in runs.numbered(stem) if (run / runs.BEST).exists()][-1:]
    return found


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl evaluate")
    flags.check()
    for run in flags.run:
        runs.glasses_path(run)
    if flags.out:
        checked_ledger(flags.out, flags)
    from ggl.evaluation.evaluate import evaluate

    evaluate(list(flags.run) or ([] if flags.dataset.data else _newest_sample_runs()), flags)
