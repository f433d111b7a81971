"""The printed tables, and the files of an evaluation."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ggl.classifiers.pseudo_labels import AGREEMENT
from ggl.data.corruptions import STANDARD
from ggl.evaluation.page import write_page
from ggl.evaluation.plan import Plan
from ggl.evaluation.scoring import Outcome
from ggl.evaluation.statistics import compare, summarise
from ggl.evaluation.verdicts import BASELINE, Row, is_still_improving, verdict
from ggl.runtime.console import aligned, say
from ggl.runtime.files import write_csv, write_json
from ggl.runtime.outputs import Ledger
from ggl.runtime.runs import FORMAT


def _summary(rows: list[Row]) -> str:
    mce = ["mCE"] if "mce" in rows[0] else []
    clean = ["clean"] if "clean_top1" in rows[0] else []
    scores = ["top-1", "top-3", "top-5", *mce, *clean]
    lines = [["", "n", *scores, "gain [95%]", "fixed", "broken", "ms/image", "policy"]]
    for row in rows:
        low, high = row["gain_interval"]
        paired = [f"{row['gain']:+.1f} [{low:+.1f}, {high:+.1f}]", row["fixed"], row["broken"]]
        keys = "top1", "top3", "top5", "mce", "clean_top1"
        scores = [f"{row[key]:.2f}" for key in keys if key in row]
        name = row["name"] + (" (LEAKS THE LABEL)" if row.get("leaks_label") else "")
        cells = [name, row["n"], *scores, *(["", "", ""] if row is rows[0] else paired)]
        choice = row.get("setting") or row.get("policy", "")
        lines.append([*map(str, cells), f"{row['ms_per_image']:.1f}", choice])
    return aligned(lines)


def _by_corruption(rows: list[Row]) -> str:
    lines = [["top-1", "severity", "n", *(row["name"] for row in rows)]]
    for cells in zip(*(row["corruptions"] for row in rows), strict=True):
        name, severity, count = (str(cells[0][key]) for key in ("corruption", "severity", "n"))
        name += "" if name in STANDARD else " (extra)"
        lines.append([name, severity, count, *(f"{cell['top1']:.1f}" for cell in cells)])
    present = {cell["corruption"] for cell in rows[0]["corruptions"]}
    mean = f"mean of {len(present & STANDARD.keys() or present)}"
    return aligned([*lines, [mean, "", str(rows[0]["n"]), *(f"{r['top1']:.1f}" for r in rows)]])


def _predictions(plan: Plan, outcomes: dict[str, Outcome]) -> Iterator[list[object]]:
    items, labels = plan.test.items, dict(enumerate(label.id for label in plan.spec.classes))
    labels = labels if plan.has_labels else {i: label for label, i in plan.positions.items()}
    yield ["row", "image", "corruption", "severity", "label", "prediction", "rank"]
    for name, outcome in outcomes.items():
        results = zip(items, outcome.predictions.tolist(), outcome.ranks.tolist(), strict=True)
        for item, output, rank in results:
            guess = labels.get(output) or plan.spec.name_of(output)
            yield [name, item, item.corruption, item.severity or "", item.label, guess, rank + 1]


def _add_verdict(name: str, rows: dict[str, Row], plan: Plan, outcomes: dict[str, Outcome]) -> None:
    """Add to a run's row how it compares with its start and with the baselines, and its verdict."""

    def over(own: str, other: str) -> Row:
        ranks = (outcomes[each].ranks.numpy() for each in (own, other))
        return {"name": other} | compare(plan.test.items, *ranks)

    row, plain_edit = rows[name], f"{name}:edit" if f"{name}:edit" in rows else name
    if name in plan.starts:
        row["over_start"] = over(plain_edit, plan.starts[name])
    if baselines := [other for other in rows if other.startswith(BASELINE)]:
        row["over_baseline"] = over(name, max(baselines, key=lambda other: rows[other]["top1"]))
    row["still_improving"] = name in plan.runs and is_still_improving(plan.runs[name])
    row["verdict"], row["advice"] = verdict(row, rows[plain_edit])


def report(
    ledger: Ledger,
    plan: Plan,
    outcomes: dict[str, Outcome],
    notes: dict[str, Row],
    examples: dict[str, dict[int, Tensor]],
    context: dict[str, Any],
) -> list[Row]:
    """`notes` adds to the rows, by name; `context` says what was measured."""
    original = outcomes["original"].ranks.numpy()
    rows: list[Row] = [
        {"name": name}
        | summarise(plan.test.items, outcome.ranks.numpy(), original, plan.is_imagenet)
        | {"ms_per_image": outcome.milliseconds, "edited": outcome.edited}
        | notes.get(name, {})
        for name, outcome in outcomes.items()
    ]
    for name in examples:
        _add_verdict(name, {row["name"]: row for row in rows}, plan, outcomes)
    with ledger.writing("predictions.csv") as path:
        write_csv(path, _predictions(plan, outcomes))
    with ledger.writing("results.json") as path:
        write_json(path, {"format": FORMAT, **context, "rows": rows})
    with ledger.writing("report.html") as path:
        write_page(path, plan, rows, outcomes, examples, context)
    if len(rows[0].get("corruptions", ())) > 1:
        say(f"\n{_by_corruption(rows)}")
    say(f"\n{_summary(rows)}\n")
    if not plan.has_labels:
        say(f"There are no labels, so top-1 is {AGREEMENT}.")
    for name, reason in context.get("skipped", {}).items():
        say(f"{name} is skipped: {reason}")
    for row in rows:
        if "verdict" in row:
            say("\n  ".join([f"{row['name']}: {row['verdict']}", *row["advice"]]))
        if overlap := row.get("overlap"):
            say(f"warning: {overlap:,} test images are also training images of {row['name']}")
    say(f"wrote {ledger.folder / 'report.html'}, results.json and predictions.csv")
    return rows
