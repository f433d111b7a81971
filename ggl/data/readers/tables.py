"""A CSV of image paths and labels."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path

from ggl.data.images import SUFFIXES
from ggl.data.listing import Listing, class_key, split_named
from ggl.data.readers.folders import file_item
from ggl.runtime.errors import UserError

_LABEL_HEADERS = {"label", "labels", "class", "classname", "category", "target"}
_SPLIT_HEADERS = {"split", "set", "subset"}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}

Rows = list[tuple[int, list[str]]]  # line numbers and cells


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (CSV UTF-8)") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 (CSV UTF-8)")
    return text


def tidy(label: str) -> str:
    """One spelling for spaces, accents, and the 3.0 that a spreadsheet makes of 3."""
    label = " ".join(unicodedata.normalize("NFC", label).replace("\u200b", "").split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label)


def heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _is_image(cell: str) -> bool:
    """Formats that we can't read count too, so that their rows are reported and not passed over."""
    return cell.lower().endswith((*SUFFIXES, ".gif", ".heic", ".heif", ".avif", ".dcm", ".svg"))


def _header_and_rows(path: Path) -> tuple[list[str], Rows]:
    """Data starts at the first image path. The row above it, if there is one, is the header."""
    text = read_text(path)
    for delimiter in "\t;,|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}; fix the quotes") from error
        rows = [(line, cells) for line, cells in rows if any(cells)]
        for start, (_, cells) in enumerate(rows):
            if len(cells) > 1 and any(map(_is_image, cells)):
                for index, (_, earlier) in enumerate(rows[:start]):
                    if sum(map(bool, earlier)) > 1 and _LABEL_HEADERS & set(map(heading, earlier)):
                        start = index + 1  # the rows between are faulty data, not titles
                above = rows[start - 1][1] if start else []
                if any(_is_image(cell) for _, earlier in rows[:start] for cell in earlier):
                    break  # this delimiter split only some of the rows
                header = [heading(cell) for cell in above]
                return header if sum(map(bool, header)) > 1 else [], rows[start:]
    raise UserError(f"{path} must have an image path and a label on each row; check its columns")


def _columns(path: Path, header: list[str], rows: Rows) -> tuple[int, int, int | None]:
    first = next(cells for _, cells in rows if any(map(_is_image, cells)))
    images = [i for i, cell in enumerate(first) if _is_image(cell)]
    if len(images) > 1:
        images = [i for i in images if header[i : i + 1] in (["path"], ["image"])]
    split = next((i for i, name in enumerate(header) if name in _SPLIT_HEADERS), None)
    for index in range(len(first)) if split is None else ():
        if all(len(cells) > index and split_named(cells[index]) for _, cells in rows):
            split = index
    others = [i for i, cell in enumerate(header or first) if cell and i not in (*images, split)]
    named = [i for i in others if header and header[i] in _LABEL_HEADERS]
    labels = [i for i in named if header[i] == "label"] or named or others
    if len(images) != 1 or len(labels) != 1:
        raise UserError(f"can't tell which columns of {path} to use; head them path and label")
    return images[0], labels[0], split


def csv_table(path: Path) -> Listing | None:
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file():
        return None
    header, rows = _header_and_rows(path)
    image_column, label_column, split_column = _columns(path, header, rows)
    width = len(header or rows[0][1])
    listing = Listing("CSV", {})
    listed: dict[str, tuple[str, str | None]] = {}
    spellings: dict[str, str] = {}
    for line, cells in rows:
        where = f"{path}, line {line}"
        if any(cells[width:]):
            raise UserError(f"{where} has too many cells; put quotes around text with a comma")
        cells = cells + [""] * (width - len(cells))
        file = os.path.normpath(path.parent / cells[image_column].replace("\\", "/"))
        label = tidy(cells[label_column])
        split = split_named(path.stem) or "all"
        if split_column is not None:
            split = split_named(cells[split_column]) or ""
        if not os.path.isfile(file):
            raise UserError(f"{where}: no image at {cells[image_column]!r}; fix or remove the row")
        if label.lower() in _MISSING or "\n" in cells[label_column]:
            raise UserError(f"{where}: {cells[label_column]!r} is no label; fix or remove the row")
        if not split:
            raise UserError(
                f"{where}: {cells[split_column or 0]!r} is no split; write train, val or test"
            )
        spelling = spellings.setdefault(class_key(label.casefold()), label)
        if spelling != label:
            raise UserError(f"{where}: is {label!r} the class {spelling!r}? Spell it one way")
        if file not in listed:
            listed[file] = (label, split)
            listing.splits.setdefault(split, []).append(file_item(file, label))
        elif listed[file] == (label, split):
            listing.skipped["repeated rows"] += 1
        else:
            raise UserError(f"{where} repeats an image with another label or split; keep one row")
    return listing
