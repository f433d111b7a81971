"""Training curves, from a run's log."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ggl.runtime import runs
from ggl.runtime.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {
    "loss": {"loss": "training", "validation_loss": "validation"},
    "reward": {"reward": "training", "validation_reward": "validation"},
    "validation top-1, %": {
        "validation_accuracy": "with glasses",
        "validation_original": "without",
    },
}
_MOST_POINTS = 100


def curves_figure(run: Path) -> Figure:
    from matplotlib.figure import Figure

    entries = runs.read_metrics(run)

    def points(key: str) -> list[tuple[int, float]]:
        return [(entry["update"], entry[key]) for entry in entries if entry.get(key) is not None]

    panels = {title: keys for title, keys in _PANELS.items() if points(next(iter(keys)))}
    figure = Figure((3.6 * max(1, len(panels)), 2.8), layout="constrained")
    for index, (title, keys) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1, title=title, xlabel="update")
        for key, label in keys.items():
            # The glasses' validation loss is cross-entropy alone, so it has another scale.
            found = [] if key == "validation_loss" and points("validation_drift") else points(key)
            if found:
                bins = np.array_split(np.array(found), min(len(found), _MOST_POINTS))
                x, y = np.array([part.mean(0) for part in bins]).T
                axes.plot(x, y, marker="o" if len(found) < 30 else "", markersize=4, label=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure


def save_curves(run: Path) -> None:
    with replacing(run / runs.CURVES) as file:
        curves_figure(run).savefig(file, format="png", dpi=110)
