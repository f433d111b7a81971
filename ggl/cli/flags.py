"""Dataclasses as flags, with a mistake reported in one line."""

import io
import re
from contextlib import redirect_stderr
from typing import TypeVar

import tyro

from ggl.help import help_text
from ggl.runtime.errors import UserError

T = TypeVar("T")


def parse(kind: type[T], arguments: list[str], program: str, defaults: T | None = None) -> T:
    if {"-h", "--help"} & set(arguments):
        print(help_text(kind, program, defaults))
        raise SystemExit(0)
    panel = io.StringIO()
    try:
        with redirect_stderr(panel):
            return tyro.cli(
                kind, args=arguments, prog=program, default=defaults or tyro.MISSING_NONPROP
            )
    except SystemExit:
        words = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", panel.getvalue()).split()
        reason = " ".join(words).partition(" For full helptext")[0]
        raise UserError(f"{reason}; see {program} --help") from None
