"""Run folders: where they go, what they hold, and the settings that they were made with."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from ggl.config import LoopOptions
from ggl.runtime.errors import UserError
from ggl.runtime.files import write_json
from ggl.runtime.hub import ASSETS, read_json, same_model

FORMAT = 3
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
LENGTHS = ("minutes", "epochs", "updates")
# A resumed run may move to another machine, find its data elsewhere, or go on for longer.
_MAY_CHANGE = {"out", "resume", "data", "class_names", "download", "skip_unreadable", *LENGTHS}
_MAY_CHANGE |= {"device", "precision", "compile", "micro_batch", "recompute", "checkpoint_minutes"}
_MAY_CHANGE |= {"tensorboard", "dry_run", "queries"}
# What format 1 did where it had no setting.
_FORMAT_1 = {"tile": 0}
_FORMAT_1_PPO = {"group": 1, "tone": False, "pixel_weight": 0.0}

T = TypeVar("T", bound=LoopOptions)


def check_format(header: dict[str, Any], path: Path) -> None:
    if header.get("format") not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {header.get('format')}, too new for this ggl; upgrade ggl"
        )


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
        raise UserError(f"{run} has no adapter yet; finish its training with --resume")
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
    if (folder / CONFIG).exists():
        if not resume:
            raise UserError(f"{folder} already holds a run; add --resume, or change --out")
    elif any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds other files; give --out a new or empty folder")


def write_config(folder: Path, options: LoopOptions) -> None:
    config = {"format": FORMAT, "trainer": options.trainer, "options": asdict(options)}
    write_json(folder / CONFIG, config)


def saved_options(folder: Path, defaults: T) -> T:
    config = read_json(folder / CONFIG)
    check_format(config, folder / CONFIG)
    if config["trainer"] != defaults.trainer:
        raise UserError(f"{folder} is a run of train-{config['trainer']}; resume it with that")
    saved = config["options"]
    if config["format"] == 1:
        saved |= _FORMAT_1 | (_FORMAT_1_PPO if defaults.trainer == "rl" else {})
    if config["format"] < 3 and defaults.trainer == "sft":
        saved["lens"] = False
    saved |= {name: Path(saved[name]) for name in ("data", "class_names") if saved[name]}
    saved |= {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
    saved |= {"out": folder, "download": False}
    return replace(defaults, **saved)


def check_same_settings(folder: Path, options: LoopOptions) -> None:
    saved, given = asdict(saved_options(folder, type(options)())), asdict(options)

    def shown(value: object) -> str:
        return (" ".join(map(str, value)) or "unset") if isinstance(value, tuple) else str(value)

    differences = [
        f"--{name.replace('_', '-')} {shown(saved[name])} (now {shown(given[name])})"
        for name in given
        if name not in _MAY_CHANGE and saved[name] != given[name]
        if not (name in ("prior", "classifier") and same_model(saved[name], given[name]))
    ]
    if differences:
        raise UserError(
            f"{folder} was started with {', '.join(differences)}; drop that, or use a new --out"
        )
