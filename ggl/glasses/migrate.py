"""Earlier formats, turned into today's. No other file knows how they differed."""

import csv
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggl.recipes import METHODS, PAPER_RL_SAMPLER, PAPER_SFT_SAMPLER
from ggl.runtime.hub import CLASSIFIER_NAME

Json = dict[str, Any]

# The options that each format added, with values that describe the runs made before it.
_ADDED_OPTIONS: dict[int, Json] = {
    2: {"tile": 0, "difficulty": None, "init": None, "masks": False, "anneal": False}
    | {"dry_run": False, "tensorboard": False, "queries": None, "group": 1, "tone": False}
    | {"pixel_weight": 0.0, "kl_weight": 0.0, "tone_rate": 3.0},
    3: {"lens": False},
    4: {"editor": None, "method": None, "warmup": 20, "lr_decay": True}
    | {"class_outputs": None, "score_among": None, "rollouts": 1, "min_std": 0.0}
    | {"bit_depth": None, "group_copies": False, "clean": None, "anchor_weight": 20.0},
}
# Before format 4, all of an editor's own networks were parts of one module, the tone.
_RENAMED = {
    "tone.lens.advice.": "restorer.condition.",
    "tone.lens.": "restorer.",
    ".dials.": ".film.",
    "tone.fine.": "fine_detail.",
    "tone.out": "gains.exposure",
    "tone.focus": "gains.detail",
    "tone.": "gains.",
}
# Before format 4, no ledger listed a command's results. This is how each of them begins.
_RESULTS = {
    "predictions.csv": rb"row,image,corruption,severity,label,prediction,rank\r\n",
    "results.json": rb'{\n  "format": [123],\n  "data": .*\n  "degrade": ',
    "report.html": rb"<!doctype html>\s(<.*>\s)*<title>Do the glasses help\?",
    "table.csv": rb",n,top-1,top-3,top-5,published\r",
    "sweep.csv": rb"((strength|lr|guidance),)+validation top-1,classifier alone,cross-entropy,n\r",
    "sweep.png": rb"(?s).PNG.*Matplotlib",
}
# These look the same today, and a user may copy them. Only the file beside them dates them.
_BESIDE = {
    "predictions.csv": "results.json",
    "report.html": "results.json",
    "sweep.png": "sweep.csv",
}


def _renamed(tensors: Json, prefix: str = "") -> Json:
    def today(name: str) -> str:
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        return name

    return {today(prefix + name): tensor for name, tensor in tensors.items()}


def _with_amount(weights: Json) -> Json:
    """Format 4 gave the restorer a last layer, which changes nothing while it is zero."""
    names = (f"restorer.exposure.{part}" for part in ("weight", "bias"))
    added = {
        name.replace("exposure", "amount"): 0 * weights[name][:1]
        for name in names
        if name in weights
    }
    return weights | added


def run_options(options: Json, version: int, trainer: str, known: Json) -> Json:
    """The options of a config.json. `known` has the names that this trainer takes today."""
    for added_in, added in _ADDED_OPTIONS.items():
        if version < added_in:
            options = {name: value for name, value in added.items() if name in known} | options
    if version < 4 and options.get("recipe") == "paper":  # its name used to imply these
        sampler = PAPER_RL_SAMPLER if trainer == "rl" else PAPER_SFT_SAMPLER
        options |= {name: value for name, value in sampler.items() if options.get(name) is None}
        options |= {"method": METHODS["paper"], "warmup": 0, "lr_decay": False}
    elif version < 4 and options.get("group", 1) != 1:
        options["warmup"] = 5
    return options


def _dataset_classes(classifier: Json) -> None:
    """Before format 4 a Dataset's class ids were its labels, even where it had names."""
    names = [name for _, name in classifier["classes"]]
    if all(names) and len(set(names)) == len(names):
        classifier["classes"] = [[name, name] for name in names]
    elif not any(names) and not CLASSIFIER_NAME.fullmatch(classifier["name"]):
        classifier["outputs"] = [[label, label] for label, _ in classifier["classes"]]


def glasses_file(groups: dict[str, Json], header: Json) -> None:
    """In place. What is malformed is left for the reader's checks to name."""
    edit, training = header.get("edit"), header.get("training")
    if header["format"] >= 4 or not (isinstance(edit, dict) and isinstance(training, dict)):
        return
    if header["format"] == 1:
        edit["tile"] = 0
        training |= {"own_dataset": False, "difficulty": None}
    training |= {"bit_depth": None, "clean": None, "validation_size": 512, "group_copies": False}
    if isinstance(classifier := header.get("classifier"), dict):
        classifier |= {"outputs": [], "among": []}
        if training.get("own_dataset"):
            with suppress(KeyError, TypeError, ValueError):
                _dataset_classes(classifier)
    weights = _with_amount(_renamed(groups.pop("tone", {}), "tone."))
    if not edit.get("tile"):  # without tiles, the fine-detail network never ran
        weights = {name: x for name, x in weights.items() if not name.startswith("fine_detail.")}
    groups["editor"] = weights
    edit["editor"] = METHODS.get(str(edit.pop("recipe", None)))
    edit["exposure_gains"] = "gains.exposure" in weights
    if edit["editor"] == "denoise":
        edit["detail_gains"] = "gains.detail" in weights
        edit["fine_detail"] = "fine_detail.out" in weights
        if "restorer.condition.weight" in weights:
            edit["editor"] = "cascade"


def checkpoint(groups: dict[str, Json], header: Json) -> None:
    """In place."""
    state = header.get("state")
    if header["format"] == 1 and isinstance(state, dict):
        state |= {"best_score": state.pop("best_accuracy", None), "queries": 0}
    if header["format"] < 4:
        groups |= {group: _renamed(tensors) for group, tensors in groups.items()}
        groups["weights"] = _with_amount(groups.get("weights", {}))


def _has_only_scored_rows(predictions: Path) -> bool:
    """One of seven cells for each image that results.json counts, so no notes were added."""
    with suppress(ValueError, KeyError, TypeError, csv.Error):
        rows = json.loads(predictions.with_name("results.json").read_bytes())["rows"]
        with predictions.open(newline="", encoding="latin-1") as file:
            widths = [len(cells) for cells in csv.reader(file)]
        return set(widths) == {7} and len(widths) == 1 + sum(row["n"] for row in rows)
    return False


def is_earlier_result(path: Path) -> bool:
    """Whether a release that kept no ledger wrote this file."""
    beside = _BESIDE.get(path.name)
    if not path.is_file() or (beside and not is_earlier_result(path.with_name(beside))):
        return False
    with path.open("rb") as file:
        begins_so = bool(re.match(_RESULTS[path.name], file.read(4096)))
    return begins_so and (path.name != "predictions.csv" or _has_only_scored_rows(path))
