"""Recognise a data set from its path alone."""

from dataclasses import replace
from pathlib import Path

from ggl.config import SAMPLE, DamageOptions, DataOptions
from ggl.data.images import check_depth_is_used
from ggl.data.listing import Listing
from ggl.data.names import default_name
from ggl.data.readers import arrays, folders
from ggl.data.readers.cod10k import cod10k
from ggl.data.readers.label_files import label_file, labelled_by_file
from ggl.data.readers.name_files import names_from_file
from ggl.data.readers.pairs import loose_images, pair_up
from ggl.runtime.console import say
from ggl.runtime.errors import UserError


def _recognise(path: Path, labels_optional: bool) -> Listing:
    listing = labelled_by_file(path) or arrays.cifar_c(path) or arrays.npz_files(path)
    if listing:
        return listing
    if path.is_file():
        raise UserError(f"--data {path} isn't a data set; give a folder, a .csv or an .npz file")
    for reader in (arrays.mnist, arrays.cifar10, folders.corruption_folders, cod10k):
        if listing := reader(path):
            return listing
    children = folders.data_folders(path)
    if len(children) == 1 and not folders.split_named(children[0].name):
        wrapped = children[0]  # an archive unpacked into a folder of its own
        if folders.subfolders(wrapped) or any(wrapped.glob("*.np[yz]")) or label_file(wrapped):
            return _recognise(wrapped, labels_optional)
    return (loose_images(path) if labels_optional else None) or folders.class_folders(path)


def _check_splits_agree(listing: Listing) -> None:
    by_split = [{item.label for item in items} for items in listing.splits.values()]
    spellings: dict[str, str] = {}
    for label in sorted(listing.names):
        other = spellings.setdefault(label.casefold(), label)
        if other != label and not any({label, other} <= labels for labels in by_split):
            raise UserError(f"the splits spell a class as both {other} and {label}; rename one")


def discover(
    path: Path,
    class_names: Path | None = None,
    download: bool = False,
    depth: int | None = None,
    labels_optional: bool = False,
) -> Listing:
    if download:
        arrays.download(path)
    if not path.exists():
        raise UserError(f"--data {path} does not exist; check the path")
    listing = _recognise(path.resolve(), labels_optional)
    if not any(listing.splits.values()):
        raise UserError(f"--data {path} holds no images; check the path")
    for label in {item.label for items in listing.splits.values() for item in items} - {""}:
        if label not in listing.names:
            listing.names[label] = default_name(label)
    _check_splits_agree(listing)
    if class_names and not listing.names:
        raise UserError("--class-names would have no effect: the data has no labels; drop it")
    if class_names:
        listing.names |= names_from_file(class_names, [label.id for label in listing.classes])
    for items in listing.splits.values() if depth else ():
        items[:] = [replace(item, depth=depth) for item in items]
    return listing


def read_data(
    options: DataOptions,
    own: Listing | None = None,
    damage: DamageOptions | None = None,
    role: str = "data",
) -> Listing:
    """A command's data, announced: a program's `own`, or --data, or else the bundled sample."""
    path, depth = options.data or SAMPLE, options.bit_depth
    has_clean = bool(damage and damage.leaves_clean_targets)
    listing = own or discover(path, options.class_names, options.download, depth, has_clean)
    if damage and damage.clean:
        pair_up(listing, path, damage.clean)
    say(f"{role}: {listing}")
    if depth:
        items = (item for split in listing.splits.values() for item in split)
        check_depth_is_used(item.path for item in items if item.array is None)
    return listing
