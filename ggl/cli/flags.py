"""Dataclasses as flags, with a mistake reported in one line."""

import io
import re
from contextlib import redirect_stderr
from itertools import pairwise
from typing import Any

import tyro

from ggl.config import EvaluateConfig, FitConfig
from ggl.runtime.errors import UserError
from ggl.runtime.records import flattened, updated
from ggl.training.settings import recipe_defaults, resolve

_STYLE: Any = (
    tyro.conf.OmitArgPrefixes,  # flat flags, under a heading for each option group
    tyro.conf.DisallowNone,
    tyro.conf.HelptextFromCommentsOff,
    tyro.conf.PositionalMetavarFromFieldName,
)


def parse[T](kind: type[T], arguments: list[str], program: str, defaults: T | None = None) -> T:
    panel = io.StringIO()
    try:
        with redirect_stderr(panel):
            parsed = tyro.cli(
                kind,
                args=arguments,
                prog=program,
                default=defaults or tyro.MISSING_NONPROP,
                config=_STYLE,
                compact_help=issubclass(kind, FitConfig | EvaluateConfig),
            )
    except SystemExit as stop:
        if not stop.code:  # it printed the help
            raise
        words = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", panel.getvalue()).split()
        reason = " ".join(words).partition(" For full helptext")[0]
        raise UserError(f"{reason}; see {program} --help") from None
    return updated(parsed, flattened(parsed))  # checks the ranges, which tyro doesn't know


def given_settings(kind: type[FitConfig], arguments: list[str]) -> dict[str, Any]:
    """Only those that the command line names, so that the others can come from a resumed run."""
    words = [part for word in arguments for part in word.split("=", 1)]
    recipe = dict(pairwise(words)).get("--recipe")
    defaults = recipe_defaults(kind, recipe)  # which --help shows
    parsed = flattened(parse(kind, arguments, f"ggl train-{kind.trainer}", defaults))
    named = {word[2:].replace("-", "_") for word in words if word.startswith("--")}
    return {name: value for name, value in parsed.items() if named & {name, f"no_{name}"}}


def read_config[Trainer: FitConfig](kind: type[Trainer], arguments: list[str]) -> Trainer:
    return resolve(kind, given_settings(kind, arguments))
