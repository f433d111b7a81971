"""Accuracy, paired intervals and mCE."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggl.data.corruptions import STANDARD
from ggl.data.listing import Item

RESAMPLES = 2000


def image_weights(items: Sequence[Item]) -> np.ndarray:
    """Weights that make a sum the mean over corruptions, of the mean over their severities.

    Where any of the 15 standard corruptions is present, the others weigh nothing.
    """
    cells = Counter((item.corruption, item.severity) for item in items)
    severities = Counter(corruption for corruption, _ in cells)
    counted = severities.keys() & STANDARD.keys() or severities.keys()
    weight = {
        (name, severity): (name in counted) / (len(counted) * severities[name] * count)
        for (name, severity), count in cells.items()
    }
    return np.array([weight[item.corruption, item.severity] for item in items])


def paired_interval(changes: np.ndarray, weights: np.ndarray, sources: np.ndarray) -> list[float]:
    """A 95% bootstrap interval for the mean change, in points. Copies of a source move together."""
    _, source = np.unique(sources, return_inverse=True)
    sums, totals = np.bincount(source, changes * weights), np.bincount(source, weights)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    means = [sums[drawn].sum() / totals[drawn].sum() for drawn in draws]
    return [100 * float(bound) for bound in np.quantile(means, [0.025, 0.975])]


def _metrics(
    ranks: np.ndarray, original: np.ndarray, weights: np.ndarray, sources: np.ndarray
) -> dict[str, Any]:
    ranks, original, sources, weights = (
        x[weights > 0] for x in (ranks, original, sources, weights)
    )
    changes = (ranks == 0).astype(int) - (original == 0)

    def percent(values: np.ndarray) -> float:
        return round(100 * float(np.average(values, weights=weights)), 10)

    return {
        "n": len(ranks),
        **{f"top{k}": percent(ranks < k) for k in (1, 3, 5)},
        "gain": percent(changes),
        "gain_interval": paired_interval(changes, weights, sources) if changes.any() else [0, 0],
        "fixed": int((changes > 0).sum()),
        "broken": int((changes < 0).sum()),
        "sources_changed": len(np.unique(sources[changes != 0])),
    }


def summarise(
    items: Sequence[Item], ranks: np.ndarray, original: np.ndarray, imagenet: bool = False
) -> dict[str, Any]:
    """A row's metrics, from the true class's rank with and without the edit."""
    sources = np.array([item.source for item in items])
    row = _metrics(ranks, original, image_weights(items), sources)
    members = defaultdict(list)
    for index, item in enumerate(items):
        if item.corruption:
            members[item.corruption, item.severity].append(index)
    if members:
        row["corruptions"] = [
            {"corruption": name, "severity": severity}
            | _metrics(ranks[chosen], original[chosen], np.ones(len(chosen)), sources[chosen])
            for (name, severity), chosen in sorted(members.items())
        ]
    if imagenet and STANDARD.keys() <= {name for name, _ in members}:
        row["mce"] = mean_corruption_error(row["corruptions"])
    return row


def compare(items: Sequence[Item], ranks: np.ndarray, others: np.ndarray) -> dict[str, Any]:
    """The paired gain of one row over another."""
    row = _metrics(ranks, others, image_weights(items), np.array([item.source for item in items]))
    return {key: value for key, value in row.items() if not key.startswith("top")}


def mean_corruption_error(cells: list[dict[str, Any]]) -> float:
    """Errors relative to AlexNet's, over the severities present."""
    ratios = []
    for name, alexnet in STANDARD.items():
        own = [cell for cell in cells if cell["corruption"] == name]
        ours = sum(100 - cell["top1"] for cell in own)
        ratios.append(ours / sum(alexnet[cell["severity"] - 1] for cell in own))
    return float(np.mean(ratios))
