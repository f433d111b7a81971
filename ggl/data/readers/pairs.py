"""Images that need no label, because each has a good picture: from --clean, or before --degrade."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from ggl.data.listing import Listing, split_named
from ggl.data.readers.folders import data_folders, file_item, image_files, is_unlabelled, originals
from ggl.runtime.errors import UserError


def loose_images(root: Path) -> Listing | None:
    """A folder of images, or train and test folders of them. None if it has classes."""
    children = data_folders(root) if root.is_dir() else []
    if children and all(split_named(child.name) and is_unlabelled(child) for child in children):
        folders = [(split_named(child.name), child) for child in children]
    elif root.is_dir() and is_unlabelled(root):  # such as train/bad
        folders = [(split_named(root.name) or split_named(root.parent.name), root)]
    else:
        return None
    listing = Listing("loose images", {})
    for split, folder in folders:
        paths = originals(image_files(folder, listing.skipped), listing.skipped)
        items = [file_item(path, "") for path in paths]
        listing.splits.setdefault(split or "all", []).extend(items)
    return listing if any(listing.splits.values()) else None


def pair_up(listing: Listing, data: Path, clean: Path) -> None:
    """Give each image the file of the same relative name in `clean`, whatever its suffix."""
    root, clean = (data if data.is_dir() else data.parent).resolve(), clean.resolve()
    if clean.is_relative_to(root) and data.is_dir():
        raise UserError("--clean lies inside --data, so it would be read as data; keep them apart")
    by_stem = defaultdict(list)
    for path in originals(image_files(clean, Counter()), Counter()):
        by_stem[os.path.splitext(path)[0]].append(path)
    for items in listing.splits.values():
        for place, item in enumerate(items):
            if item.array is not None:
                raise UserError("--clean pairs files by their names; give --data as image files")
            wanted = os.path.normpath(clean / os.path.relpath(item.path, root))
            found = by_stem[os.path.splitext(wanted)[0]]
            if wanted not in found and len(found) != 1:
                raise UserError(f"{item.path} has no good picture; put it at {wanted}")
            items[place] = replace(item, clean=wanted if wanted in found else found[0])
