"""Data sets that are trees of image files: class folders, and ImageNet-C's layout."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from ggl.data.corruptions import CORRUPTIONS
from ggl.data.images import SUFFIXES
from ggl.data.listing import Item, Listing, split_named
from ggl.data.readers.clips import clip_folders
from ggl.data.readers.text import split_hinted, words
from ggl.runtime.errors import UserError
from ggl.runtime.outputs import Ledger
from ggl.runtime.runs import CONFIG, METRICS
from ggl.runtime.seeds import digest

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_MASKS = "masks"
_DOUBTFUL = {_MASKS, "edited", "runs", "results", "output", "outputs", "annotations"}
_UNLABELLED = {"images", "unknown", "unlabeled", "unlabelled", "test"}
_EDITS = ".ggl-edit.jsonl"
_SEVERITIES = {"1", "2", "3", "4", "5"}


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere, or back to a folder above it, is none."""
    if not entry.is_symlink():
        return entry.is_dir()
    return os.path.isdir(entry) and not Path(entry).parent.resolve().is_relative_to(
        os.path.realpath(entry)
    )


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if _is_folder(e) and not _is_junk(e.name))


def image_files(folder: Path, skipped: Counter[str], deep: bool = True) -> Iterator[str]:
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if _is_junk(entry.name):
            skipped["hidden or system files"] += 1
        elif _is_folder(entry):
            if deep and all(os.path.isfile(Path(entry, name)) for name in (CONFIG, METRICS)):
                skipped["folders of ggl's output"] += 1
            elif deep:
                yield from image_files(Path(entry.path), skipped)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path
        else:
            skipped[f"{os.path.splitext(entry.name)[1].lower() or 'other'} files"] += 1


def originals(paths: Iterable[str], skipped: Counter[str]) -> list[str]:
    """Drop the files that ggl wrote, unless there are no others: then edits were asked for."""

    @cache
    def ledgers(folder: Path) -> list[Ledger]:
        names = [path.stem.removeprefix(".ggl-") for path in folder.glob(".ggl-*.jsonl")]
        above = ledgers(folder.parent) if folder != folder.parent else []
        return [*above, *(Ledger(folder, name) for name in names)]

    paths, resolved = list(paths), cache(lambda folder: Path(folder).resolve())
    listed = {}
    for path in paths:
        folder, name = os.path.split(path)
        for ledger in ledgers(resolved(folder)):
            if (real := resolved(folder) / name) in ledger.origins:
                listed[path] = ledger, real
    if len(listed) == len(paths):
        return paths
    ours = {path for path, (ledger, real) in listed.items() if ledger.wrote(real)}
    if ours:
        skipped["images that ggl wrote"] += len(ours)
    return [path for path in paths if path not in ours]


def image_finder(table: Path) -> Callable[[str], list[str]]:
    """From a table's cell to the files that it may mean: a path, or else a bare name nearby."""

    @cache
    def by_name() -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        is_test = "test" in table.stem.lower()  # Kaggle's train/ and test/ may share names
        inner = [f for f in subfolders(table.parent) if is_test or split_named(f.name) != "test"]
        own = [f for f in inner if (split_named(f.name) or "") == split_named(table.stem)]
        paths = [path for folder in own or inner for path in image_files(folder, Counter())]
        paths += image_files(table.parent, Counter(), deep=False)
        for path in originals(paths, Counter()):
            for name in (Path(path).name, Path(path).stem):
                found.setdefault(name, []).append(path)
        return found

    def find(cell: str) -> list[str]:
        path = os.path.normpath(table.parent / cell.replace("\\", "/"))
        if os.path.lexists(path) and not os.path.isdir(path):
            return [path]
        return by_name().get(cell) or [path + s for s in SUFFIXES if os.path.isfile(path + s)]

    return find


def file_item(path: str, label: str, mask: str = "", folder: str = "") -> Item:
    size = os.path.getsize(path) if os.path.exists(path) else 0  # decoding names a dangling link
    return Item(path, label, digest(label, os.path.basename(path), size), mask=mask, folder=folder)


def _is_output(folder: Path) -> bool:
    """A run, a sweep or a report; or a folder that holds only those, as runs/ does."""
    names = set(os.listdir(folder))
    if names & {METRICS, "sweep.csv"}:
        return True
    if any(name.lower().endswith(SUFFIXES) for name in names):
        return False
    inner = subfolders(folder)
    is_ours = inner or names & {".lock", ".ggl-lock", "results.json"} or folder.name in _DOUBTFUL
    return bool(is_ours) and all(map(_is_output, inner))


def data_folders(root: Path) -> list[Path]:
    """Subfolders but ggl's own. Edits may be a class, though not beside splits or loose images."""
    folders = [folder for folder in subfolders(root) if not _is_output(folder)]
    others = [f for f in folders if split_named(f.name) or not (f / _EDITS).exists()]
    if others:
        return others if all(split_named(folder.name) for folder in others) else folders
    return [] if any(image_files(root, Counter(), deep=False)) else folders


def is_unlabelled(folder: Path) -> bool:
    """Whether its images are loose, or in one folder that only pretends to be a class."""
    names = [child.name.lower() for child in data_folders(folder)]
    return not names or (len(names) == 1 and names[0] in _UNLABELLED)


def _inner_names(folder: Path) -> set[str]:
    return {child.name for child in subfolders(folder)}


def _mirrors(folder: Path, names: set[str]) -> bool:
    """Whether it repeats the classes beside it. Numbers may as well be those of clips."""
    inner = set() if folder.name.isdecimal() else _inner_names(folder)
    return bool(inner) and folder.name not in inner and len(inner & names) >= min(2, len(inner))


def _like_splits(folders: list[Path]) -> list[Path]:
    """Such as train_256, or cars_train beside cars_test, but not a class like bullet_train."""
    hints = {f: s for f in folders for s in map(split_hinted, words(f.name)) if s}
    rests = {f: "".join(word for word in words(f.name) if not split_hinted(word)) for f in hints}

    def has_twin(folder: Path) -> bool:
        others = (other for other in hints if hints[other] != hints[folder])
        return any(len(hints) == len(folders) or rests[other] == rests[folder] for other in others)

    return [folder for folder in hints if rests[folder].isdecimal() or has_twin(folder)]


def _class_folders(root: Path, skipped: Counter[str]) -> list[Path]:
    folders = data_folders(root)
    if outputs := len(subfolders(root)) - len(folders):
        skipped["folders of ggl's output"] += outputs
    if is_unlabelled(root):
        raise UserError(f"{root} has no class folders; lay images out as CLASS/IMAGE or give a CSV")
    names = {folder.name for folder in folders}
    if _MASKS in names and names & {child.name for child in subfolders(root / _MASKS)}:
        folders.remove(root / _MASKS)
    if doubtful := [f for f in folders if f.name.lower() in _DOUBTFUL or _mirrors(f, names)]:
        raise UserError(
            f"{doubtful[0]} doesn't look like a class; move it out of the data or, "
            "if it is one, rename it"
        )
    if doubtful := _like_splits(folders):
        raise UserError(
            f"{doubtful[0]} looks like a split, not a class; name splits train, val and test or, "
            "if it is a class, rename it"
        )
    if 0 < len(edits := [f for f in folders if (f / _EDITS).exists()]) < len(folders):
        raise UserError(
            f"{edits[0]} holds edited images; move them and its {_EDITS} out of the data or, "
            "if the edits are a class, delete that file"
        )
    return folders


def _by_class(root: Path, skipped: Counter[str]) -> Iterator[tuple[str, str, str]]:
    """Each image's path, its label, and the folder inside its class that it belongs to."""
    if (annotations := root / "val_annotations.txt").is_file() and is_unlabelled(root):
        lines = [line.split() for line in annotations.read_text("latin-1").splitlines()]
        yield from ((str(root / "images" / c[0]), c[1], "") for c in lines if len(c) > 1)
        return  # as Tiny-ImageNet labels its val folder
    folders = {f: unicodedata.normalize("NFC", f.name) for f in _class_folders(root, skipped)}
    found = {path: folder for folder in folders for path in image_files(folder, skipped)}
    found = {path: found[path] for path in originals(found, skipped)}
    if loose := sum(1 for _ in image_files(root, skipped, deep=False)):
        skipped["images outside any class folder"] += loose
    if empty := folders.keys() - set(found.values()):
        raise UserError(f"class folder {min(empty)} has no images; add some or remove it")
    files = [(path, folders[folder]) for path, folder in found.items()]
    yield from ((*file, clip) for file, clip in zip(files, clip_folders(files), strict=True))


def _mask_of(path: str, root: Path) -> str:
    mask = root / _MASKS / Path(path).relative_to(root).with_suffix(".png")
    return str(mask) if mask.is_file() else ""


def _is_class(folder: Path, children: list[Path]) -> bool:
    """Whether the only folder that is named like a split is a class: "train" may be a vehicle."""
    others = [f for f in children if f != folder]
    if not (inner := _inner_names(folder)):
        return bool(others)
    others = [f for f in others if f.name.lower() not in _DOUBTFUL | _UNLABELLED]
    others = [f for f in others if any(image_files(f, Counter())) and not (f / _EDITS).exists()]
    # Clips are numbered, or differ from class to class. Classes repeat from split to split.
    worded = {name for name in inner if not any(map(str.isdecimal, name))}
    theirs = [_inner_names(other) for other in others]
    if len(others) == 1 or any(not names or names & worded for names in theirs):
        raise UserError(
            f"is {folder} a split or a class? If a split, give it as --data, or name the "
            "folders beside it train, val and test; if a class, rename it"
        )
    return bool(others)


def class_folders(root: Path) -> Listing:
    listing = Listing("class folders", {})
    children = data_folders(root)
    splits = [(split, child) for child in children if (split := split_named(child.name))]
    if not splits or (len(splits) == 1 and _is_class(splits[0][1], children)):
        splits = [(split_named(root.name) or "all", root)]
    elif others := len(children) - len(splits) - (root / _MASKS in children):
        listing.skipped["folders beside the splits"] = others
    for split, folder in splits:
        if (twin := folder / folder.name).is_dir() and subfolders(folder) == [twin]:
            folder = twin if subfolders(twin) else folder  # train/train/CLASS, as Kaggle unpacks
        if split == "test" and len(splits) > 1 and is_unlabelled(folder):
            listing.skipped["test folder without classes"] = 1
            continue
        has_masks = (root / _MASKS).is_dir()
        for path, label, inner in _by_class(folder, listing.skipped):
            mask = _mask_of(path, root) if has_masks else ""
            listing.splits.setdefault(split, []).append(file_item(path, label, mask, inner))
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
        for path, label, _ in _by_class(folder, listing.skipped):
            stem = os.path.splitext(os.path.basename(path))[0]
            source = digest(label, int(stem) if stem.isdecimal() else stem)
            listing.splits["all"].append(Item(path, label, source, corruption, severity))
    return listing
