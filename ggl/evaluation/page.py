"""report.html: one page that needs no other file."""

import base64
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from ggl.data.corruptions import STANDARD
from ggl.evaluation.curves import curves_figure
from ggl.evaluation.plan import Plan
from ggl.evaluation.scoring import Outcome
from ggl.evaluation.verdicts import Row
from ggl.runtime import runs
from ggl.runtime.files import replacing
from ggl.runtime.hub import ASSETS

_MOST_CLASSES = 24


def _embedded(picture: Any) -> str:
    buffer = io.BytesIO()
    if isinstance(picture, Tensor):
        Image.fromarray(picture.numpy()).save(buffer, "PNG")
    else:
        picture.savefig(buffer, format="png", dpi=110)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _by_corruption(rows: Sequence[Row]) -> list[Row]:
    chart = []
    for cells in zip(*(row.get("corruptions", ()) for row in rows), strict=True):
        name = f"{cells[0]['corruption']} {cells[0]['severity']}"
        name += "" if cells[0]["corruption"] in STANDARD else " (extra)"
        chart.append({"name": name, "n": cells[0]["n"], "top1": [cell["top1"] for cell in cells]})
    return chart


def _by_class(plan: Plan, outcomes: Sequence[Outcome]) -> list[Row]:
    """From the class that the last row harms most to the one that it helps most."""
    members = defaultdict(list)
    for index, item in enumerate(plan.test.items):
        members[plan.positions[item.label]].append(index)
    chart: list[Row] = [
        {"name": plan.spec.name_of(place), "n": len(chosen)}
        | {"top1": [100 * float((o.ranks[chosen] == 0).float().mean()) for o in outcomes]}
        for place, chosen in members.items()
    ]
    return sorted(chart, key=lambda bars: bars["top1"][-1] - bars["top1"][0])


def _pairs(plan: Plan, before: Outcome, after: Outcome, shown: dict[int, Tensor]) -> list[Row]:
    data = plan.config.dataset.data
    root = f"{data.resolve().parent}{os.sep}" if data else ""
    return [
        {
            "fixed": bool(after.ranks[index] == 0),
            "file": str(plan.test.items[index]).removeprefix(root),
            "guesses": [plan.spec.name_of(int(o.predictions[index])) for o in (before, after)],
            "pictures": [_embedded(picture) for picture in pair],
        }
        for index, pair in shown.items()
    ]


def write_page(
    path: Path,
    plan: Plan,
    rows: list[Row],
    outcomes: dict[str, Outcome],
    examples: dict[str, dict[int, Tensor]],
    context: dict[str, Any],
) -> None:
    with_verdicts = [row for row in rows if "verdict" in row]
    charted = [rows[0], *with_verdicts]
    classes = _by_class(plan, [outcomes[row["name"]] for row in charted])
    half = _MOST_CLASSES // 2
    logged = {
        name: Path(run) for name, run in plan.runs.items() if Path(run, runs.METRICS).is_file()
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string((ASSETS / "report.html").read_text("utf-8")).render(
        context=context,
        on_sample=plan.on_sample,
        has_labels=plan.has_labels,
        rows=rows,
        with_verdicts=with_verdicts,
        series=[row["name"] for row in charted],
        corruptions=_by_corruption(charted),
        classes=classes if len(classes) <= _MOST_CLASSES else classes[:half] + classes[-half:],
        class_count=len(classes),
        curves={name: _embedded(curves_figure(run)) for name, run in logged.items()},
        pairs={
            name: _pairs(plan, outcomes["original"], outcomes[name], shown)
            for name, shown in examples.items()
        },
    )
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))
