"""--help: a line a flag, under headings."""

import ast
import inspect
import shutil
import textwrap
from dataclasses import MISSING, Field, fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

# The headings of --help. A flag in none of them stands under the command's own.
GROUPS = {
    "data": (
        "data",
        "train_data",
        "limit",
        "corruptions",
        "severities",
        "class_names",
        "download",
        "skip_unreadable",
        "degrade",
        "difficulty",
        "masks",
        "augment",
    ),
    "models": ("classifier", "template", "prior", "init"),
    "run": ("out", "resume", "dry_run", "minutes", "epochs", "updates", "seed", "tensorboard"),
    "edit": ("recipe", "size", "tile", "steps", "strength", "eta", "prompt", "guidance", "anneal"),
    "optimiser": (
        "batch",
        "lr",
        "weight_decay",
        "max_grad_norm",
        "rank",
        "targets",
        "tone",
        "lens",
    ),
    "loss": ("label_weight", "pixel_weight", "feature_weight", "last_steps"),
    "PPO": (
        "reward",
        "queries",
        "group",
        "exploration",
        "tone_rate",
        "lpips_weight",
        "kl_weight",
        "clip",
        "ppo_epochs",
    ),
    "validation": ("validation_size", "validations", "policy", "checkpoint_minutes"),
    "hardware": ("device", "precision", "compile", "micro_batch", "recompute"),
}

_INDENT = 28
_KINDS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


def _docstrings(kind: type) -> dict[str, str]:
    """The string under each field. Python keeps these nowhere but in the source."""
    found = {}
    for parent in reversed(kind.__mro__[:-1]):
        definition: Any = ast.parse(inspect.getsource(parent)).body[0]
        for field, after in pairwise(definition.body):
            match field, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = text
    return found


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def _is_positional(field: Field) -> bool:
    return get_origin(field.type) is Annotated


def _label(field: Field, default: object) -> str:
    kind: Any = get_args(field.type)[0] if _is_positional(field) else field.type
    more, name = "..." * (get_origin(kind) is tuple), field.name.replace("_", "-")
    if _is_positional(field):
        return name.upper() + more
    if kind is bool:
        return f"--{'no-' if default else ''}{name}"
    return f"--{name} {_KINDS.get((*get_args(kind), kind)[0], 'NAME')}{more}"


def help_text(kind: Any, program: str, defaults: object | None) -> str:
    docstrings, width = _docstrings(kind), min(110, max(60, shutil.get_terminal_size((100, 0))[0]))
    sections: dict[str, list[str]] = {"options": []} | {heading: [] for heading in GROUPS}
    headings = {name: heading for heading, names in GROUPS.items() for name in names}
    usage = [program]
    for field in sorted(fields(kind), key=lambda field: not _is_positional(field)):
        default = getattr(defaults, field.name, field.default)
        label, text = _label(field, default), docstrings.get(field.name, "")
        if default is True:
            text = f"Don't {text[:1].lower()}{text[1:]}"
        if choices := _choices(field.type):
            text += f" ({', '.join(choices)})"
        if default is MISSING or _is_positional(field):
            usage.append(label if default is MISSING else f"[{label}]")
        elif not isinstance(default, bool | Path) and default not in (None, "", ()):
            text += f" [{' '.join(map(str, default)) if isinstance(default, tuple) else default}]"
        heading = headings.get(field.name, "options") if label not in usage else "options"
        line = f"  {label} ".ljust(_INDENT) + text.strip()
        sections[heading].append(textwrap.fill(line, width, subsequent_indent=" " * _INDENT))
    parts = [f"usage: {' '.join(usage)} [FLAGS]\n\n{textwrap.fill(kind.__doc__, width)}"]
    parts += ["\n".join([f"{name}:", *lines]) for name, lines in sections.items() if lines]
    return "\n\n".join(parts)
