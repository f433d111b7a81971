"""COD10K, in any of its layouts. A file's name gives its class, and its folders give its split."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ggl.data.listing import Listing, split_named
from ggl.data.readers.folders import file_item, image_files, subfolders

_CAMOUFLAGED = re.compile(r"COD10K-CAM-\d+-[A-Za-z]+-\d+-([A-Za-z]+)-\d+\.", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"gt($|_)|(edge|mask|instance|annotation)s?$", re.IGNORECASE)
_DEPTH = 6
_OFFICIAL = {"train": 3040, "test": 2026}


def _folders(root: Path, depth: int = _DEPTH) -> list[Path]:
    children = [c for c in subfolders(root) if depth and not _MASK_FOLDER.match(c.name)]
    return [root, *(folder for child in children for folder in _folders(child, depth - 1))]


def _holds_cod10k(folder: Path) -> bool:
    return any(name.upper().startswith("COD10K-CAM-") for name in os.listdir(folder))


def _mask_of(photo: Path) -> str:
    masks = (photo.parents[1] / name / f"{photo.stem}.png" for name in ("GT_Object", "GT"))
    return next((str(mask) for mask in masks if mask.is_file()), "")


def cod10k(root: Path) -> Listing | None:
    folders = _folders(root)
    listing = Listing("COD10K", {})
    copies: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for folder in filter(_holds_cod10k, folders):
        near = folder.parts[max(0, len(root.parts) - 3) :]  # --data may point inside a split
        split = next(filter(None, map(split_named, reversed(near))), "all")
        for path in image_files(folder, listing.skipped, deep=False):
            name = os.path.basename(path)
            if match := _CAMOUFLAGED.match(name):
                copies[split, match[0], match[1]].append(path)
            else:
                listing.skipped["NonCAM images" if "NonCAM" in name else "non-COD10K images"] += 1
    for (split, _, label), paths in copies.items():  # photos are JPEGs; depth maps and such aren't
        photo = min(paths, key=lambda path: path.lower().endswith(".png"))
        item = file_item(photo, label, _mask_of(Path(photo)))
        listing.splits.setdefault(split, []).append(item)
        if len(paths) > 1:
            listing.skipped["maps and copies"] += len(paths) - 1
    if not listing.splits:
        return None
    if {split: len(items) for split, items in listing.splits.items()} != _OFFICIAL:
        listing.kind += " (not the official 3,040 training and 2,026 test images)"
    # The official lists name all 69 classes, even where only some images are present.
    for names in (path for folder in folders for path in folder.glob("CAM_*.txt")):
        listing.names |= {name: name for name in _CAMOUFLAGED.findall(names.read_text("latin-1"))}
    return listing
