"""Data sets that are trees of image files: class folders, and ImageNet-C's layout."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ggl.data.corruptions import CORRUPTIONS
from ggl.data.images import SUFFIXES
from ggl.data.listing import Item, Listing, split_named
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_MASKS = "masks"
_SEVERITIES = {"1", "2", "3", "4", "5"}


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not _is_junk(e.name))


def image_files(folder: Path, skipped: Counter[str], deep: bool = True) -> Iterator[str]:
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if _is_junk(entry.name):
            skipped["hidden or system files"] += 1
        elif entry.is_dir():
            yield from image_files(Path(entry.path), skipped) if deep else ()
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path
        else:
            skipped[f"{os.path.splitext(entry.name)[1].lower() or 'other'} files"] += 1


def file_item(path: str, label: str, mask: str = "") -> Item:
    # The size keeps apart the many cat/1.jpg of this world, and survives moving the data.
    source = digest(label, os.path.basename(path), os.path.getsize(path))
    return Item(path, label, source, mask=mask)


def _by_class(root: Path, skipped: Counter[str]) -> Iterator[tuple[str, str]]:
    folders = subfolders(root)
    if not folders:
        raise UserError(f"{root} has no class folders; lay images out as CLASS/IMAGE or give a CSV")
    if loose := sum(1 for _ in image_files(root, skipped, deep=False)):
        skipped["images outside any class folder"] += loose
    for folder in folders:
        paths = list(image_files(folder, skipped))
        if not paths:
            raise UserError(f"class folder {folder} has no images; add some or remove the folder")
        label = unicodedata.normalize("NFC", folder.name)
        yield from ((path, label) for path in paths)


def _mask_of(path: str, root: Path) -> str:
    mask = root / _MASKS / Path(path).relative_to(root).with_suffix(".png")
    return str(mask) if mask.is_file() else ""


def class_folders(root: Path) -> Listing:
    listing = Listing("class folders", {})
    children = subfolders(root)
    splits = [(split, child) for child in children if (split := split_named(child.name))]
    if not any(subfolders(child) for _, child in splits) and len(splits) < max(1, len(children)):
        splits = [(split_named(root.name) or "all", root)]  # "train" may be a vehicle
    elif others := len(children) - len(splits) - (root / _MASKS).is_dir():
        listing.skipped["folders beside the splits"] = others
    for split, folder in splits:
        if split == "test" and len(splits) > 1 and not subfolders(folder):
            listing.skipped["test folder without classes"] = 1
            continue
        has_masks = folder != root and (root / _MASKS).is_dir()
        for path, label in _by_class(folder, listing.skipped):
            mask = _mask_of(path, root) if has_masks else ""
            listing.splits.setdefault(split, []).append(file_item(path, label, mask))
    return listing


def _severity_folders(root: Path, depth: int = 2) -> list[Path]:
    """Each CORRUPTION/SEVERITY at or under root, with or without a level of groups."""
    if root.name in _SEVERITIES and root.parent.name in CORRUPTIONS and subfolders(root):
        return [root]
    children = subfolders(root)
    if children and all(c.name in _SEVERITIES and subfolders(c) for c in children):
        return children
    if depth == 0 or len(children) > 100:  # that many are classes, not corruptions
        return []
    return [found for child in children for found in _severity_folders(child, depth - 1)]


def corruption_folders(root: Path) -> Listing | None:
    folders = _severity_folders(root)
    if not any(folder.parent.name in CORRUPTIONS for folder in folders):
        return None
    listing = Listing("corruption benchmark", {"all": []})
    for folder in folders:
        corruption, severity = folder.parent.name, int(folder.name)
        for path, label in _by_class(folder, listing.skipped):
            stem = os.path.splitext(os.path.basename(path))[0]
            source = digest(label, int(stem) if stem.isdecimal() else stem)
            listing.splits["all"].append(Item(path, label, source, corruption, severity))
    return listing
