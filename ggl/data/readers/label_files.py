"""Data sets whose labels are in a file: any CSV, or the one that each of their folders holds."""

import json
from dataclasses import replace
from pathlib import Path

from ggl.data.listing import Listing, split_named
from ggl.data.readers.clips import clip_folders
from ggl.data.readers.folders import subfolders
from ggl.data.readers.tables import add_rows, csv_rows, is_split_heading
from ggl.data.readers.text import Rows, read_text
from ggl.runtime.errors import UserError


def _json_rows(path: Path) -> tuple[list[str], Rows]:
    header = ["file_name", "label"]
    rows: Rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            entry = json.loads(line) if line.strip() else None
            if entry is None:
                continue
            header += [] if rows else [key for key in dict(entry) if is_split_heading(key)]
            if not all(isinstance(entry[key], str | int) for key in header):
                raise TypeError
        except (ValueError, KeyError, TypeError) as error:
            keys = ", ".join(header)
            raise UserError(f"{path}, line {number} must be JSON with one {keys}") from error
        rows.append((number, [str(entry[key]) for key in header]))
    return header, rows


def label_file(folder: Path) -> Path | None:
    """Roboflow's, or Hugging Face's unless it holds only captions."""
    for path in (folder / "metadata.jsonl", folder / "metadata.csv"):
        start = path.read_bytes().lstrip().partition(b"\n")[0] if path.is_file() else b""
        if b"file_name" in start and b"label" in start:
            return path
    return path if (path := folder / "_classes.csv").is_file() else None


def labelled_by_file(root: Path) -> Listing | None:
    if root.is_file():
        is_table = root.suffix.lower() in (".csv", ".tsv", ".txt", ".jsonl")
        files = {root: root.stem} if is_table else {}
    else:
        splits = [child for child in subfolders(root) if split_named(child.name)]
        folders = [root] if label_file(root) else splits
        files = {path: folder.name for folder in folders if (path := label_file(folder))}
    listing = Listing("label file", {})
    for path, name in files.items():
        header, rows = _json_rows(path) if path.suffix.lower() == ".jsonl" else csv_rows(path)
        add_rows(listing, path, header, rows, split_named(name) or "all")
    for items in listing.splits.values():
        clips = clip_folders([(item.path, item.label) for item in items])
        items[:] = [replace(item, folder=clip) for item, clip in zip(items, clips, strict=True)]
    return listing if files else None
