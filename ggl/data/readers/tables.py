"""A table of images and labels."""

import re
from collections.abc import Callable
from pathlib import Path

from ggl.data.images import SUFFIXES
from ggl.data.listing import Listing, class_key, split_named
from ggl.data.readers.folders import file_item, image_finder
from ggl.data.readers.text import Rows, heading, read_table, split_hinted, tidy, words
from ggl.runtime.errors import UserError

_LABEL_HEADERS = {"label", "labels", "class", "classname", "category", "target"}
_PATH_HEADERS = ("path", "image", "filename", "file", "imageid", "imagename", "id")
_SPLIT_HEADER = re.compile(r"(data)?(split|subset|partition)|set")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_TRUE, _FALSE = {"1", "true", "t", "yes", "y"}, {"0", "false", "f", "no", "n"}


def _is_image(cell: str) -> bool:
    """Formats that we can't read count too, so that their rows are reported and not passed over."""
    return cell.lower().endswith((*SUFFIXES, ".gif", ".heic", ".heif", ".dcm", ".svg"))


def _bit(cell: str) -> str:
    return class_key(tidy(cell))


def _truth(cell: str) -> bool | None:
    word = tidy(cell).lower()
    return word in _TRUE if word in _TRUE | _FALSE else None


def _is_start(cells: list[str]) -> bool:
    has_label = sum(map(bool, cells)) > 1 and not _LABEL_HEADERS.isdisjoint(map(heading, cells))
    return has_label or (len(cells) > 1 and any(map(_is_image, cells)))


def _flagged(head: str) -> str | None:
    """The split that a column of true and false marks: test, is_valid, in_train, holdout."""
    return split_hinted(heading(re.sub(r"^(is|in |for)", "", " ".join(words(head)))))


def is_split_heading(head: str) -> bool:
    return bool(_SPLIT_HEADER.fullmatch(heading(head)) or _flagged(head))


def _columns(path: Path, header: list[str], rows: Rows) -> tuple[int, list[int], int | None]:
    """Of the images, of the labels (several if they are one-hot), and of the split."""
    heads = [heading(cell) for cell in header]
    columns = [[cells[i] for _, cells in rows if cells[i]] for i in range(len(heads))]
    images = [i for i, cells in enumerate(columns) if any(map(_is_image, cells))]
    if len(images) != 1:
        named = [heads.index(head) for head in _PATH_HEADERS if head in heads]
        images = [i for i in named if i in images or not images][:1]
    others = [i for i, head in enumerate(heads) if head and i not in images]

    def share(i: int, holds: Callable[[str], object]) -> float:
        return sum(bool(holds(cell)) for cell in columns[i]) / max(len(columns[i]), 1)

    def is_split(i: int) -> bool:
        if is_split_heading(header[i]) or (heads[i] == "dataset" and len(set(columns[i])) > 1):
            return True
        if any(map(split_hinted, words(header[i]))) and share(i, _truth):
            return True  # it may be one, so _split asks for a clearer heading
        least = 0.5 if len(others) > 1 else 1  # a lone column may hold buses and trains
        return heads[i] not in _LABEL_HEADERS and share(i, split_named) >= least

    named = [i for i in others if heads[i] in _LABEL_HEADERS]
    bits = [i for i in others if share(i, lambda cell: _bit(cell) in ("0", "1")) >= 0.75]
    splits = list(filter(is_split, others))
    # A one-hot class may be called train or test tube, though not is_train.
    classes = [
        i
        for i in bits
        if i not in splits or split_hinted(heads[i]) or not is_split_heading(header[i])
    ]
    marks_one = all([_bit(cells[i]) for i in classes].count("1") == 1 for _, cells in rows)
    has_no_other_label = len(classes) == 2 and not named
    if len(classes) > 1 and set(named) <= set(classes) and (marks_one or has_no_other_label):
        splits = [i for i in splits if i not in classes]
    others, bits = ([i for i in each if i not in splits] for each in (others, bits))
    is_one_hot = len(bits) > 1 and set(named) <= set(bits)
    labels = bits if is_one_hot else [i for i in named if heads[i] == "label"] or named or others
    if len(images) != 1 or len(splits) > 1 or not labels or (len(labels) > 1 and not is_one_hot):
        raise UserError(f"can't tell which columns of {path} to use; keep path, label and split")
    return images[0], labels, splits[0] if splits else None


def _split(where: str, head: str, cell: str) -> str:
    split, truth = split_named(cell), _truth(cell)
    if truth is not None and (flagged := _flagged(head)):
        split = flagged if truth else "test" if flagged == "train" else "train"
    if not split:
        raise UserError(
            f"{where}: {cell!r} under {head} is no split; write train, val or test, "
            "or remove the column"
        )
    return split


def _holds_a_row(cells: list[str], image: int, find: Callable[[str], list[str]]) -> bool:
    """Two stray quotes make one cell of the rows between them. Unlike a note, those name images."""
    for place, cell in enumerate(cells):
        for line in ("," * place + cell).split("\n") if "\n" in cell else ():
            parts = [part.strip() for part in re.split(r"[\t;,|]", line)]
            if len(parts) > max(place, image, 1) and parts[image] and find(parts[image]):
                return True
    return False


def add_rows(listing: Listing, path: Path, header: list[str], rows: Rows, usual: str) -> None:
    """`usual` is the split where no column gives one."""
    rows = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows]
    image, labels, splits = _columns(path, header, rows)
    listed: dict[str, tuple[str, str]] = {}
    spellings: dict[str, str] = {}
    find = image_finder(path)
    header_line = rows[0][0] - 1 - "".join(header).count("\n")
    for line, cells in [(header_line, header), *rows]:
        if _holds_a_row(cells, image, find):
            raise UserError(
                f"{path}, line {line}: a cell holds other rows; close or remove its quote"
            )
    for line, cells in rows:
        where, label = f"{path}, line {line}", tidy(cells[labels[0]])
        if any(cells[len(header) :]):
            raise UserError(f"{where} has too many cells; put quotes around text with a comma")
        if len(labels) > 1:
            marked = [tidy(header[i]) for i in labels if _bit(cells[i]) == "1"]
            if len(marked) != 1:
                raise UserError(f"{where} isn't one-hot; mark one class, or keep one 0/1 column")
            label = marked[0]
        if len(files := find(cells[image])) != 1:
            found = "several images" if files else "no image"
            raise UserError(f"{where}: {found} at {cells[image]!r}; give the path to one")
        if label.lower() in _MISSING or "\n" in cells[labels[0]]:
            raise UserError(f"{where}: {cells[labels[0]]!r} is no label; fix or remove the row")
        split = usual if splits is None else _split(where, header[splits], cells[splits])
        if (spelling := spellings.setdefault(class_key(label.casefold()), label)) != label:
            raise UserError(f"{where}: is {label!r} the class {spelling!r}? Spell it one way")
        if files[0] not in listed:
            listed[files[0]] = (label, split)
            listing.splits.setdefault(split, []).append(file_item(files[0], label))
        elif listed[files[0]] == (label, split):
            listing.skipped["repeated rows"] += 1
        else:
            raise UserError(f"{where} repeats an image with another label or split; keep one row")


def csv_rows(path: Path) -> tuple[list[str], Rows]:
    above, rows = read_table(path, _is_start)
    if rows and not any(map(_is_image, rows[0][1])):
        above, rows = rows[:1], rows[1:]
    if not rows:
        raise UserError(f"{path} must have an image and a label on each row; head them path,label")
    if above and sum(map(bool, above[-1][1])) > 1:
        return above[-1][1], rows
    return [str(i) if cell else "" for i, cell in enumerate(rows[0][1])], rows
