"""What a run's figures mean, and what to do next."""

import math
from pathlib import Path
from typing import Any

from ggl.runtime import runs

Row = dict[str, Any]

BASELINE = "baseline:"  # how the name of a baseline's row begins

_FEWEST_CHANGES = 6  # sources; five fall the same way by chance more than 5% of the time
_NEGLIGIBLE = 2.0  # points
_USUAL_CHANGE = 0.1  # the share of images assumed to change, where too few show it
_FALLING = 0.98  # of the previous validation loss


def direction(paired: Row) -> int:
    """1 for a gain that chance doesn't explain, -1 for such a loss, and otherwise 0."""
    low, high = paired["gain_interval"]
    is_clear = paired["sources_changed"] >= _FEWEST_CHANGES
    return is_clear * ((low > 0) - (high < 0))


def images_needed(paired: Row) -> int | None:
    """To show a gain of this size four times in five. None if it is known to be negligible."""
    low, high = paired["gain_interval"]
    count = paired["n"]
    # The rule of three: even if no image changed, the true share may be up to 3 in n.
    if max(-low, high, 300 / count) <= _NEGLIGIBLE:
        return None
    changed = max((paired["fixed"] + paired["broken"]) / count, min(3 / count, _USUAL_CHANGE))
    needed = max(2 * count, 2.8**2 * changed / (max(abs(paired["gain"]), _NEGLIGIBLE) / 100) ** 2)
    return int(round(needed, 1 - int(math.log10(needed))))


def is_still_improving(run: str) -> bool:
    entries = runs.read_metrics(Path(run)) if Path(run, runs.METRICS).is_file() else []
    losses = [entry["validation_loss"] for entry in entries if entry.get("validation_loss")]
    return len(losses) > 1 and losses[-1] < _FALLING * min(losses[:-1])


def _points(paired: Row) -> str:
    low, high = paired["gain_interval"]
    return f"{paired['gain']:+.1f} points [{low:+.1f}, {high:+.1f}]"


def _finding(row: Row, plain_edit: Row) -> tuple[str, str]:
    """The first verdict that applies, and what to do next."""
    start, rival = row.get("over_start"), row.get("over_baseline")
    if row["policy"] == "never":
        reason = {
            -1: "The edit harms, so it isn't applied.",
            0: "The edit didn't help on validation images, so it isn't applied.",
            1: "Validation rejected the edit, yet it helps here; train on images like these.",
        }[direction(plain_edit)]
        return "switched off", f"{reason} Here it gives {_points(plain_edit)}."
    if direction(row) < 0:
        return "harms", "Don't use these glasses on such images; train on images like them."
    if rival and direction(rival) < 0:
        return "a baseline does better", f"Use {rival['name']}, if you can."
    if start and direction(start) < 0:
        return "worse than its start", "Train on more images like these, or with a lower --lr."
    if direction(row) == 0:
        if needed := images_needed(row):
            return "too few images to tell", f"It would take about {needed:,} test images."
        return "no measurable effect", "Use the classifier alone."
    if start and direction(start) == 0:
        return "no better than its start", "Train for longer, or on more images."
    return "helps", "To use the glasses, run ggl predict, or call ggl.load(RUN).classify."


def verdict(row: Row, plain_edit: Row) -> tuple[str, list[str]]:
    """A few words, and sentences of advice. `plain_edit` is the run's row without its gate."""
    word, next_step = _finding(row, plain_edit)
    advice = []
    if start := row.get("over_start"):
        advice.append(f"Training gave the edit {_points(start)} over {start['name']}.")
    if rival := row.get("over_baseline"):
        unclear = "" if direction(rival) else " This test can't tell them apart."
        advice.append(f"Against {rival['name']}, the best baseline: {_points(rival)}.{unclear}")
    advice.append(next_step)
    if row.get("still_improving") and word not in ("harms", "worse than its start"):
        advice.append("It was still improving when it stopped; resume it with a greater length.")
    elif not rival and word in ("switched off", "no measurable effect"):
        advice.append("--baselines shows whether something else helps.")
    return word, advice
