"""Train a run at each point of a grid, and compare them on validation data."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

from ggl.config import RlConfig, SftConfig
from ggl.recipes import DENOISE_SAMPLER, Settings
from ggl.runtime import runs
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.files import replacing
from ggl.runtime.records import updated
from ggl.training.settings import recipe_defaults, resolve

Point = dict[str, float]
ACCURACY, ALONE = "validation top-1", "classifier alone"
TRAINERS: dict[str, type[SftConfig | RlConfig]] = {"sft": SftConfig, "rl": RlConfig}
_SWEPT = ("strength", "lr", "guidance")
_COLUMNS = {
    ACCURACY: "validation_accuracy",
    ALONE: "validation_original",
    "cross-entropy": "validation_loss",
    "n": "validation_n",
}


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """Train at every mix of these settings, and plot validation top-1. Any other flag goes to the
    trainer. Run it again to resume."""

    out: Path
    """The folder for the runs, sweep.csv and sweep.png."""
    trainer: Literal["sft", "rl"] = "sft"
    strengths: tuple[float, ...] = ()
    """With no list at all, each setting is tried at, below and above its usual value."""
    lrs: tuple[float, ...] = ()
    guidances: tuple[float, ...] = ()
    """These need a --prompt."""


def _config(point: Point, sweep: SweepOptions, given: Settings) -> SftConfig | RlConfig:
    run = sweep.out / "_".join(f"{name}-{value:.10g}" for name, value in point.items())
    return resolve(TRAINERS[sweep.trainer], given | point | {"out": run, "resume": True})


def grid(sweep: SweepOptions, given: Settings) -> list[Point]:
    """`given` holds the trainer's own flags. Every point is checked before any is trained."""
    usual = updated(recipe_defaults(TRAINERS[sweep.trainer], given.get("recipe")), given)
    if sweep.guidances and not usual.edit.prompt:
        raise UserError("guidance does nothing without a prompt; add --prompt TEXT")
    lists = [sweep.strengths, sweep.lrs, sweep.guidances]
    if not any(lists):
        strength, lr = usual.edit.strength or DENOISE_SAMPLER["strength"], usual.optimiser.lr
        has_prior = usual.edit.editor != "restorer"
        lists = [
            (strength / 2, strength, min(1, 2 * strength)) if has_prior else (),
            (lr / 4, lr, 4 * lr),
            (1.0, 3.0, 7.0) if usual.edit.prompt else (),
        ]
    axes = {name: sorted(set(values)) for name, values in zip(_SWEPT, lists, strict=True) if values}
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for point in points:
        _config(point, sweep, given)
    return points


def score(point: Point, sweep: SweepOptions, given: Settings) -> Point:
    """The point, with the metrics of its run's last validation."""
    from ggl.training.checkpoint import updates_done
    from ggl.training.train import train

    say("\n== " + ", ".join(f"{name} {value:g}" for name, value in point.items()))
    folder = train(_config(point, sweep, given))
    update, entries = updates_done(folder), runs.read_metrics(folder)
    last: dict[str, float] = next(
        (entry for entry in reversed(entries) if entry["update"] == update), {}
    )
    if any(last.get(key) is None for key in _COLUMNS.values()):
        raise UserError(
            f"{folder / runs.METRICS} lacks the last validation; restore it, "
            f"or delete {folder} to train that point again"
        )
    return point | {title: last[key] for title, key in _COLUMNS.items()}


def plot(results: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in _SWEPT if name in results[0]]
    figure = Figure((0.6 + 3 * len(names), 2.8), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, axes in zip(names, panels, strict=True):
        values = sorted({result[name] for result in results})
        found = [[result[ACCURACY] for result in results if result[name] == v] for v in values]
        for place, scores in enumerate(found):
            axes.plot([place] * len(scores), scores, "o", color="silver")
        axes.plot([max(scores) for scores in found], "o-", label="best run")
        axes.axhline(results[0][ALONE], color="grey", linestyle=":", label=ALONE)
        axes.set_xticks(range(len(values)), [f"{value:.3g}" for value in values])
        axes.set_xlabel(name)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"{ACCURACY}, % (n = {results[0]['n']})")
    panels[0].legend(frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
