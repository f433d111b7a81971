"""The printed tables, results.json and predictions.csv."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ggl.console import say
from ggl.data.corruptions import STANDARD
from ggl.data.listing import Class, Item
from ggl.evaluation.scoring import Outcome
from ggl.evaluation.statistics import summarise
from ggl.files import replacing, write_json
from ggl.runs import FORMAT

Row = dict[str, Any]


def _table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def _summary(rows: list[Row]) -> str:
    mce = ["mCE"] if "mce" in rows[0] else []
    heads = ["n", "top-1", "top-3", "top-5", *mce, "gain [95%]", "fixed", "broken", "ms/image"]
    lines = [["", *heads, "policy"]]
    for row in rows:
        low, high = row["gain_interval"]
        paired = [f"{row['gain']:+.1f} [{low:+.1f}, {high:+.1f}]", row["fixed"], row["broken"]]
        scores = [f"{row[key]:.2f}" for key in ("top1", "top3", "top5", "mce") if key in row]
        name = row["name"] + (" (LEAKS THE LABEL)" if row.get("leaks_label") else "")
        cells = [name, row["n"], *scores, *(["", "", ""] if row is rows[0] else paired)]
        lines.append([*map(str, cells), f"{row['ms_per_image']:.1f}", row.get("policy", "")])
    return _table(lines)


def _by_corruption(rows: list[Row]) -> str:
    lines = [["top-1", "severity", "n", *(row["name"] for row in rows)]]
    for cells in zip(*(row["corruptions"] for row in rows), strict=True):
        name, severity, count = (str(cells[0][key]) for key in ("corruption", "severity", "n"))
        name += "" if name in STANDARD else " (extra)"
        lines.append([name, severity, count, *(f"{cell['top1']:.1f}" for cell in cells)])
    present = {cell["corruption"] for cell in rows[0]["corruptions"]}
    mean = f"mean of {len(present & STANDARD.keys() or present)}"
    return _table([*lines, [mean, "", str(rows[0]["n"]), *(f"{r['top1']:.1f}" for r in rows)]])


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _write_predictions(
    path: Path, items: Sequence[Item], classes: list[Class], outcomes: dict[str, Outcome]
) -> None:
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["row", "image", "corruption", "severity", "label", "prediction", "rank"])
        for name, outcome in outcomes.items():
            results = zip(items, outcome.predictions.tolist(), outcome.ranks.tolist(), strict=True)
            for item, predicted, rank in results:
                guess = classes[predicted].id if predicted < len(classes) else "(another class)"
                cells = [name, item, item.corruption, item.severity or "", item.label, guess]
                writer.writerow([*(_as_text(str(cell)) for cell in cells), rank + 1])


def report(
    folder: Path,
    items: Sequence[Item],
    classes: list[Class],
    outcomes: dict[str, Outcome],
    notes: dict[str, Row],
    context: dict[str, Any],
    imagenet: bool = False,
) -> None:
    """`notes` adds to the rows, by name; `context` says what was measured."""
    original = outcomes["original"].ranks.numpy()
    rows: list[Row] = [
        {"name": name}
        | summarise(items, outcome.ranks.numpy(), original, imagenet)
        | {"ms_per_image": outcome.milliseconds, "edited": outcome.edited}
        | notes.get(name, {})
        for name, outcome in outcomes.items()
    ]
    _write_predictions(folder / "predictions.csv", items, classes, outcomes)
    write_json(folder / "results.json", {"format": FORMAT, **context, "rows": rows})
    if len(rows[0].get("corruptions", ())) > 1:
        say(f"\n{_by_corruption(rows)}")
    say(f"\n{_summary(rows)}\n")
    for row in rows:
        if row.get("overlap"):
            say(
                f"warning: {row['overlap']:,} test images are also training images of {row['name']}"
            )
    say(f"wrote {folder / 'results.json'} and predictions.csv")
