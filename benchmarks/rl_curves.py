"""Plot runs' validation accuracy against minutes of training and against queries.

python benchmarks/rl_curves.py PICTURE.png LABEL=RUN ...

A label that is given twice joins its runs, such as an untuned one and a trained one.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def points(run):
    """(minutes, queries, top-1) at each validation. Validating itself isn't charged."""
    seconds = queries = 0
    before = {"seconds": 0, "queries": 0}
    for entry in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()):
        if "validation_accuracy" in entry:
            yield seconds / 60, queries, entry["validation_accuracy"], entry["validation_original"]
        else:
            seconds += entry["seconds"] - before["seconds"]
            queries += entry["queries"] - before["queries"]
        before = entry


if __name__ == "__main__":
    curves = {}
    for label, _, run in (argument.partition("=") for argument in sys.argv[2:]):
        curves.setdefault(label, []).extend(points(run))
    figure = Figure((8, 3), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for label, found in curves.items():
            axes.plot([p[column] for p in found], [p[2] for p in found], "o-", label=label)
        axes.axhline(found[0][3], color="grey", linestyle=":", label="classifier alone")
        axes.set(xlabel=("minutes", "queries")[column], ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("validation top-1, %")
    figure.axes[1].legend(frameon=False, fontsize=8)
    figure.savefig(sys.argv[1], dpi=100)
    print(curves)
