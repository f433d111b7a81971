"""Give classes their names, and match one set of classes to another."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from ggl.data.listing import Class
from ggl.data.tables import read_text, tidy
from ggl.errors import UserError

WORDNET_ID = re.compile(r"n\d{8}")
_PAIR = re.compile(r"""["']?([^\s,;:=|"']+)["']?\s*[\s,;:=|]\s*(.+)""")


@cache
def imagenet_names() -> dict[str, str]:
    """The 1,000 WordNet ids, in the order of ImageNet heads, each with its synonyms."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}


def default_name(label: str) -> str | None:
    if WORDNET_ID.fullmatch(label):
        return imagenet_names().get(label, "").partition(",")[0] or None
    return None if label.isdecimal() else label


def _unquoted(text: str) -> str:
    text = text.strip(" \t,;")
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return tidy(text[1:-1] if quoted else text)


def _key(label: str) -> str:
    return str(int(label)) if label.isdecimal() else label


def _read_names(path: Path, ids: Sequence[str]) -> dict[str, str] | list[str]:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            found = json.loads(text)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}); fix it") from error
        values = list(found.values()) if isinstance(found, dict) else found
        if not isinstance(values, list) or not all(isinstance(name, str) for name in values):
            raise UserError(f"{path} must hold a list of names, or an object from id to name")
        if isinstance(found, dict):
            return {_key(label): tidy(name) for label, name in found.items()}
        return [tidy(name) for name in values]
    lines = [line.strip(" \t,;") for line in text.splitlines() if _unquoted(line)]
    lines = [line for line in lines if not line.startswith("#")]
    pairs = [(_key(tidy(m[1])), _unquoted(m[2])) for m in map(_PAIR.fullmatch, lines) if m]
    wanted = set(map(_key, ids))
    if not any(label in wanted for label, _ in pairs):
        return [_unquoted(line) for line in lines]
    names: dict[str, str] = {}
    for label, name in pairs:
        if label in wanted and names.setdefault(label, name) != name:
            raise UserError(f"{path} names class {label} twice; keep one line")
    return names


def names_from_file(path: Path, ids: Sequence[str]) -> dict[str, str]:
    """Lines of `id,name`, or one name a line in the order of `ids`; or the same as JSON."""
    if not path.is_file():
        raise UserError(f"--class-names {path} does not exist; check the path")
    names = _read_names(path, ids)
    if isinstance(names, list):
        if len(names) != len(ids):
            raise UserError(
                f"{path} has {len(names)} names for {len(ids)} classes; "
                "give one a class with no heading, or write each line as id,name"
            )
        return dict(zip(ids, names, strict=True))
    for label in ids:
        if not names.get(_key(label)):
            raise UserError(f"{path} has no name for class {label}; add the line {label},NAME")
    return {label: names[_key(label)] for label in ids}


def prompts_for(classes: Sequence[Class], template: str) -> list[str]:
    for label in classes:
        if label.name is None:
            raise UserError(f"class {label.id} has no name for a prompt; give --class-names FILE")
    return [template.replace("{}", "{name}").replace("{name}", str(label)) for label in classes]


def plain(name: str) -> str:
    return name.casefold().replace("_", " ").strip()


def match_classes(found: Iterable[Class], known: Sequence[Class]) -> dict[str, int]:
    """Each found id's position in `known`, by name and then by id. Unknown ones are left out."""
    by_id = {_key(label.id): index for index, label in enumerate(known)}
    by_name: dict[str, list[int]] = {}
    for index, label in enumerate(known):
        by_name.setdefault(plain(str(label)), []).append(index)
    positions = {}
    for label in found:
        namesakes, same_id = by_name.get(plain(str(label)), []), by_id.get(_key(label.id))
        # Two sets may number their classes differently, so a number never overrules a name.
        numbered = label.id.isdecimal() and label.name is not None
        if same_id is not None and (same_id in namesakes or not (numbered and known[same_id].name)):
            positions[label.id] = same_id
        elif len(namesakes) == 1:
            positions[label.id] = namesakes[0]
    return positions
