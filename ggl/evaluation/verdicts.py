"""What a run's figures mean, and what to do next."""

import math
from pathlib import Path
from typing import Any

from ggl.runtime import runs

Row = dict[str, Any]

_FEWEST_CHANGES = 6  # with fewer, all falling one way is no surprise: 2 / 2**5 is over 5%
_NEGLIGIBLE = 2.0  # points
_FALLING = 0.98  # of the previous validation loss


def direction(paired: Row) -> int:
    """1 for a gain that chance doesn't explain, -1 for such a loss, and otherwise 0."""
    low, high = paired["gain_interval"]
    is_clear = paired["fixed"] + paired["broken"] >= _FEWEST_CHANGES
    return is_clear * ((low > 0) - (high < 0))


def images_needed(paired: Row) -> int | None:
    """To show a gain of this size four times in five. None if it is known to be negligible."""
    low, high = paired["gain_interval"]
    count = paired["n"]
    # However few images changed, up to 3 in n of others might.
    if max(-low, high, 300 / count) <= _NEGLIGIBLE:
        return None
    changed = max(paired["fixed"] + paired["broken"], 3) / count
    needed = max(2 * count, 2.8**2 * changed / (max(abs(paired["gain"]), _NEGLIGIBLE) / 100) ** 2)
    return int(round(needed, 1 - int(math.log10(needed))))


def is_still_improving(run: str) -> bool:
    entries = runs.read_metrics(Path(run)) if Path(run, runs.METRICS).is_file() else []
    losses = [entry["validation_loss"] for entry in entries if entry.get("validation_loss")]
    return len(losses) > 1 and losses[-1] < _FALLING * min(losses[:-1])


def _points(paired: Row) -> str:
    low, high = paired["gain_interval"]
    return f"{paired['gain']:+.1f} points [{low:+.1f}, {high:+.1f}]"


def verdict(row: Row, plain_edit: Row) -> tuple[str, list[str]]:
    """A few words, and sentences of advice. `plain_edit` is the run's row without its gate."""
    word, advice = "helps", []
    start, rival = row.get("over_start"), row.get("over_baseline")
    if row["policy"] == "never":
        word = "switched off"
        finding = "harms" if direction(plain_edit) < 0 else "didn't help on validation images"
        advice.append(
            f"The edit {finding}, so it isn't applied. Here it gives {_points(plain_edit)}."
        )
    elif direction(row) < 0:
        word = "harms"
        advice.append("Don't use these glasses on such images; train on images like them.")
    elif rival and direction(rival) < 0:
        word = "a baseline does better"
    elif direction(row) == 0:
        needed = images_needed(row)
        word = "too few images to tell" if needed else "no measurable effect"
        advice += [f"It would take about {needed:,} test images."] if needed else []
    elif start and direction(start) <= 0:
        word = "no better than its start"

    if start:
        advice.append(f"Training gave the edit {_points(start)} over {start['name']}.")
    if rival:
        ending = {-1: "Use that, if you can.", 0: "That is a tie.", 1: ""}[direction(rival)]
        advice.append(
            f"Against {rival['name']}, the best baseline: {_points(rival)}. {ending}".strip()
        )
    if row.get("still_improving"):
        advice.append("It was still improving when it stopped; resume it with a greater length.")
    elif not rival and word in ("switched off", "no measurable effect"):
        advice.append("--baselines shows whether something else helps.")
    return word, advice
