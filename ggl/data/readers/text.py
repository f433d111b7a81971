"""Text files as people and spreadsheets save them: characters, cells and rows."""

import csv
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from ggl.data.listing import split_named
from ggl.runtime.errors import UserError

Rows = list[tuple[int, list[str]]]  # line numbers and cells
_HELD_OUT = {"holdout": "test", "heldout": "test", "eval": "val"}


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (CSV UTF-8)")
    return text


def tidy(label: str) -> str:
    """One spelling for spaces, accents, and the 3.0 or 3e+00 that programs make of 3."""
    label = " ".join(unicodedata.normalize("NFC", label).replace("\u200b", "").split())
    return re.sub(r"^(\d+)([.,]0+)?([eE]\+0+)?$", r"\1", label)


def heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def split_hinted(word: str) -> str | None:
    """`split_named`, and other words that suggest a split in a heading or a folder's name."""
    return split_named(word) or _HELD_OUT.get(word)


def _rows(path: Path, lines: list[str], delimiter: str) -> Rows:
    reader = csv.reader((f"{x}\n" for x in lines), delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # a cell runs on, so its quotes must be in order
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            rows.append((start + 1, [cell.strip() for cell in cells]))
            start = reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 1}: {error}; close or remove its quote") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def read_table(path: Path, is_start: Callable[[list[str]], bool]) -> tuple[Rows, Rows]:
    """The rows above the first that `is_start`, and the rest. That row sets the delimiter."""
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        for delimiter in "\t;,|":
            if any(is_start(cells) for _, cells in _rows(path, [line], delimiter)):
                rows = _rows(path, lines, delimiter)
                return [r for r in rows if r[0] < number], [r for r in rows if r[0] >= number]
    return [], []
