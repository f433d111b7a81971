"""Class-name files: a table of ids and names, a list of names, or the same as JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from ggl.data.listing import class_key
from ggl.data.names import WORDNET_ID
from ggl.data.readers.text import heading, read_table, read_text, tidy
from ggl.runtime.errors import UserError

_NAME_HEADINGS = ("name", "classname", "labelname", "description", "label", "class", "category")
_ROW_NUMBERS = ("", "index", "unnamed0")  # pandas adds them, so any other ids come first
_PAIR = re.compile(r"""["']?([^\s,;:=|"']+)["']?(\s+-\s+|\s*[\s,;:=|]\s*)(.+)""")
_NUMBERED = re.compile(r"\W*\d+\W+\w.*|.*\w\W+\d+\W*")

Pairs = list[tuple[str, str]]


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if quoted else text


def _from_json(path: Path, text: str) -> Pairs | list[str]:
    try:
        found = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); fix it") from error
    names = list(found.values()) if isinstance(found, dict) else found
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{path} must hold a list of names, or an object from id to name")
    return list(found.items()) if isinstance(found, dict) else names


def _under_headings(path: Path, wanted: set[str]) -> Pairs:
    """The names of a headed table, each with its id from the column that holds the data's ids."""

    def is_header(cells: list[str]) -> bool:
        return len(cells) > 1 and any(heading(cell) in _NAME_HEADINGS for cell in cells)

    if not (table := read_table(path, is_header)[1]) or table[0][1][0] in wanted:
        return []
    heads = [heading(cell) for cell in table[0][1]]
    rows = [cells + [""] * len(heads) for _, cells in table[1:]]
    name = next(heads.index(head) for head in _NAME_HEADINGS if head in heads)
    for (line, _), row in zip(table[1:], rows, strict=True):
        if re.search(r"\n.*[\t;,|]", row[name]):
            raise UserError(f"{path}, line {line}: a name holds rows; close or remove its quote")
    columns = {i: tuple(class_key(tidy(row[i])) for row in rows) for i in range(len(heads))}
    ids = [i for i, cells in columns.items() if i != name and wanted & set(cells)]
    ids = [i for i in ids if heads[i] not in _ROW_NUMBERS] or ids
    ids = [i for i in ids if wanted <= set(columns[i])] or ids
    if len({columns[i] for i in ids}) > 1:
        raise UserError(f"can't tell which column of {path} holds the ids; keep only id and name")
    return [(row[ids[0]], row[name]) for row in rows] if ids else []


def _from_lines(path: Path, text: str, wanted: set[str]) -> Pairs | list[str]:
    lines = [line.strip(" \t,;") for line in text.splitlines()]
    lines = [line for line in lines if tidy(_unquoted(line)) and not line.startswith("#")]
    found = [m for m in map(_PAIR.fullmatch, lines) if m and class_key(tidy(m[1])) in wanted]
    for match in (match for match in found if match[3] == _unquoted(match[3])):
        if match[3][0] == '"' or any(d in match[2] and d in match[3] for d in "\t;,|"):
            raise UserError(f"{path} has extra cells or quotes in '{match[0]}'; write id,name")
    if lines and not found and all(map(_NUMBERED.fullmatch, lines)):
        raise UserError(
            f"the number in '{lines[0]}' in {path} may be an id; write lines as id,name"
        )
    return [(m[1], _unquoted(m[3])) for m in found] or [_unquoted(line) for line in lines]


def _check_order(path: Path, pairs: Pairs) -> None:
    """Position alone pairs names with ids only where the ids say nothing themselves."""
    for label, name in pairs:
        if not (label.isdecimal() or WORDNET_ID.fullmatch(label)):
            raise UserError(f"{path} doesn't say which line is class {label}; write {label},NAME")
        if re.fullmatch(r"\d+\s*[,;\t:].*|.*[,;\t:=|]\s*\d+", name):
            raise UserError(f"'{name}' in {path} starts with no class id; write lines as id,name")


def names_from_file(path: Path, ids: Sequence[str]) -> dict[str, str]:
    """A name for each id. A file of names alone must list them in the order of `ids`."""
    if not path.is_file():
        raise UserError(f"--class-names {path} does not exist; check the path")
    text, by_key = read_text(path), {class_key(label): label for label in ids}
    if path.suffix.lower() == ".json":
        entries = _from_json(path, text)
    else:
        entries = _under_headings(path, set(by_key)) or _from_lines(path, text, set(by_key))
    pairs = [entry for entry in entries if isinstance(entry, tuple)]
    if not pairs:
        if len(entries) != len(ids):
            raise UserError(
                f"{path} has {len(entries)} names for {len(ids)} classes; "
                "give one a class with no heading, or write each line as id,name"
            )
        pairs = list(zip(ids, map(str, entries), strict=True))
        _check_order(path, pairs)
    names: dict[str, str] = {}
    for key, name in pairs:
        label = by_key.get(class_key(tidy(key)))
        if label and tidy(name).isdecimal() and not label.isdecimal():
            raise UserError(f"{path} gives class {label} a number for a name; write {label},NAME")
        if label and names.setdefault(label, tidy(name)) != tidy(name):
            raise UserError(f"{path} names class {label} twice; keep one line")
    for label in ids:
        if not names.get(label):
            raise UserError(f"{path} has no name for class {label}; add the line {label},NAME")
    return names
