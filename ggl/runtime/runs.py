"""Run folders: where they go and what they hold."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggl.runtime.errors import UserError
from ggl.runtime.hub import ASSETS, PRIOR_FILE
from ggl.runtime.outputs import NOT_EMPTY, check_writable

FORMAT = 4
CONFIG = "config.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.safetensors"
BEST = "adapter.safetensors"
LAST = "last.safetensors"
INIT = "init.safetensors"
SHEET = "before-after.png"
CURVES = "curves.png"
LORA_FILES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")
ROOT = Path("runs")


def check_format(header: object, path: Path) -> None:
    version = header.get("format") if isinstance(header, dict) else None
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} has no format number; restore the file as ggl wrote it")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, too new for this ggl; upgrade ggl")


def shipped_glasses() -> dict[str, Path]:
    return {file.stem: file for file in ASSETS.glob("*.safetensors")}


def glasses_path(run: str | Path) -> Path:
    """The file behind a run folder, a LoRA folder, a file, or the name of shipped glasses."""
    path, shipped = Path(run), shipped_glasses()
    if path.is_file():
        return path
    for name in (BEST, *LORA_FILES):
        if (path / name).is_file():
            return path / name
    if (path / CHECKPOINT).is_file():
        raise UserError(f"{run} has no adapter yet; resume its training first")
    if str(run) in shipped:
        return shipped[str(run)]
    if pickles := [file for file in path.glob("*") if file.suffix in (".bin", ".pt")]:
        return pickles[0]  # reading it gives the remedy
    raise UserError(
        f"no glasses at {run}; give a run folder, an adapter file or one of: {', '.join(shipped)}"
    )


def numbered(stem: str) -> list[Path]:
    """runs/STEM, runs/STEM-2 and so on, oldest first."""
    matches = (re.fullmatch(rf"{stem}(?:-(\d+))?", path.name) for path in ROOT.glob(f"{stem}*"))
    return [ROOT / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1] or 1))]


def default_folder(stem: str, resume: bool) -> Path:
    """The newest run of this kind when resuming, and otherwise the first free name."""
    started = [folder for folder in numbered(stem) if (folder / CONFIG).exists()]
    if not started:
        return ROOT / stem
    number = int(started[-1].name.removeprefix(stem).lstrip("-") or 1)
    return started[-1] if resume else ROOT / f"{stem}-{number + 1}"


def check_free(folder: Path, resume: bool) -> None:
    """A new run gets a folder to itself. Only its checkpoint lets a run replace its weights."""
    if not (folder / CONFIG).exists():
        check_writable([folder / CONFIG, *folder.glob("[!.]*")], refusal=NOT_EMPTY)
    elif not resume:
        refusal = "--out already holds a run, with {}; add --resume, or change --out"
        check_writable([folder / CONFIG], refusal=refusal)
    elif not (folder / CHECKPOINT).exists():
        refusal = (
            f"the run has no {CHECKPOINT}, and starting again would replace {{}}; "
            "put it back, or change --out"
        )
        check_writable([folder / BEST, folder / PRIOR_FILE, folder / LAST], refusal=refusal)


def _is_entry(entry: object) -> bool:
    """All but the policy are numbers, or null where one was not finite."""
    if not isinstance(entry, dict) or not isinstance(entry.get("update"), int):
        return False
    values = (value for name, value in entry.items() if name != "policy" and value is not None)
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The log's entries, less any line that was cut short or is otherwise not as we write them."""
    entries = []
    for line in (folder / METRICS).read_bytes().splitlines():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return list(filter(_is_entry, entries))
