"""Data sets whose images are rows of an array: .npz files, CIFAR and its -C sets, and MNIST."""

import gzip
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ggl.data.images import MAX_PIXELS
from ggl.data.listing import Item, Listing, split_named
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider
squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor train trout
tulip turtle wardrobe whale willow_tree wolf woman worm"""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error, gzip.BadGzipFile) as e:
        raise UserError(
            f"can't read {path} ({e}); it must be whole and hold plain arrays, not pickled objects"
        ) from e


def _checked(path: Path, images: np.ndarray, labels: np.ndarray) -> list[int]:
    """The labels, once both arrays are known to be sound."""
    channels = images.shape[3] if images.ndim == 4 else 1
    if images.dtype != np.uint8 or images.ndim not in (3, 4) or channels not in (1, 3, 4):
        raise UserError(
            f"{path} has {images.dtype} images of shape {images.shape}; "
            "save them as uint8 [N, H, W, 3] or [N, H, W]"
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise UserError(f"{path} has images over {MAX_PIXELS // 10**6} megapixels; shrink them")
    whole = labels.dtype.kind in "iuf" and np.all((labels % 1 == 0) & (labels >= 0))
    if not whole or labels.size != len(images) or not len(images):
        raise UserError(f"{path} needs one label an image, each a whole number from 0; fix labels")
    return [int(label) for label in labels.reshape(-1)]


def _add(
    listing: Listing,
    split: str,
    path: Path,
    images: np.ndarray,
    labels: np.ndarray,
    names: Sequence[str] | None,
) -> None:
    numbers = _checked(path, images, labels)
    if names is not None and max(numbers) >= len(names):
        raise UserError(f"{path} has label {max(numbers)} but {len(names)} classes; fix one")
    # Names are the ids where they can be, so that files which order them differently agree.
    unique = names is not None and len(set(names)) == len(names)
    ids = list(names or ()) if unique else [str(i) for i in range(len(names or ()))]
    listing.names |= dict(zip(ids, names or (), strict=True))
    file, stamp = str(path), digest(images[0].tobytes(), len(images))
    listing.splits.setdefault(split, []).extend(
        Item(file, ids[n] if ids else str(n), digest(stamp, row), array=images, row=row)
        for row, n in enumerate(numbers)
    )


def _mapped_images(path: Path) -> np.ndarray:
    """Unpack to a nameless file and map that, so that the images needn't fit in memory."""
    with zipfile.ZipFile(path) as archive, archive.open("images.npy") as member:
        formats = np.lib.format
        first = formats.read_magic(member) == (1, 0)
        header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, fortran, dtype = header(member)
        if dtype.hasobject:
            raise ValueError("images is an object array")
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(member, unpacked)
            unpacked.flush()
            return np.memmap(unpacked, dtype, "r", shape=shape, order="F" if fortran else "C")


def npz_files(root: Path) -> Listing | None:
    """One .npz file, or a folder with train.npz, val.npz or test.npz."""
    paths = [root] if root.is_file() else [p for p in root.iterdir() if split_named(p.stem)]
    listing = Listing(".npz arrays", {})
    for path in sorted(path for path in paths if path.suffix.lower() == ".npz"):
        with _reading(path):
            images = _mapped_images(path)
            with np.load(path, allow_pickle=False) as arrays:
                names = arrays["classes"].astype(str).tolist() if "classes" in arrays else None
                _add(
                    listing, split_named(path.stem) or "all", path, images, arrays["labels"], names
                )
    return listing if listing.splits else None


def cifar_c(root: Path) -> Listing | None:
    """CORRUPTION.npy files beside labels.npy: the same pictures five times, by rising severity."""
    folder = root.parent if root.suffix == ".npy" else root
    if not (folder / "labels.npy").is_file():
        return None
    paths = [root] if root.is_file() else sorted(folder.glob("[!.]*.npy"))
    with _reading(folder / "labels.npy"):
        labels = np.load(folder / "labels.npy", allow_pickle=False).reshape(-1)
    count = len(labels) // 5
    if not np.array_equal(labels, np.tile(labels[:count], 5)):
        raise UserError(
            f"{folder} isn't CIFAR-10-C or CIFAR-100-C, whose labels repeat five times; "
            "save other arrays as an .npz of images, labels and classes"
        )
    hundred = labels.max() >= 10 or re.search(r"cifar.?100", folder.name.lower())
    names = (CIFAR100 if hundred else CIFAR10).split()
    if labels.max() >= len(names):
        raise UserError(f"{folder}/labels.npy has more classes than CIFAR; use an .npz file")
    listing = Listing(f"CIFAR-{len(names)}-C", {"all": []}, {n: n.replace("_", " ") for n in names})
    sources = [digest(names[int(label)], row) for row, label in enumerate(labels[:count])]
    for path in (path for path in paths if path.name != "labels.npy"):
        with _reading(path):
            images = np.load(path, mmap_mode="r", allow_pickle=False)
        file, corruption = str(path), path.stem
        listing.splits["all"].extend(
            Item(file, names[n], sources[row % count], corruption, row // count + 1, images, row)
            for row, n in enumerate(_checked(path, images, labels))
        )
    return listing


def mnist(root: Path) -> Listing | None:
    def read(stem: str, header: int) -> tuple[Path, np.ndarray] | None:
        for folder in (root, root / "raw", root / "MNIST" / "raw"):
            for path in filter(Path.is_file, sorted(folder.glob(f"{stem}?idx?-ubyte*"))):
                with _reading(path):
                    data = path.read_bytes()
                    data = gzip.decompress(data) if path.suffix == ".gz" else data
                    values = np.frombuffer(data, np.uint8, offset=header)
                    return path, values.reshape(-1, 28, 28) if header == 16 else values
        return None

    listing = Listing("MNIST", {})
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = read(f"{prefix}-images", 16), read(f"{prefix}-labels", 8)
        if images and labels:
            _add(listing, split, *images, labels[1], list("0123456789"))
    return listing if listing.splits else None


def cifar10(root: Path) -> Listing | None:
    root = root.parent if root.name == "cifar-10-batches-py" else root
    if not (root / "cifar-10-batches-py").is_dir():
        return None
    from torchvision.datasets import CIFAR10 as Official

    listing = Listing("CIFAR-10", {})
    for split in ("train", "test"):
        try:  # torchvision opens these pickles only if their checksums are the official ones
            data = Official(root, train=split == "train")
        except RuntimeError as error:
            raise UserError(f"{root} isn't the official CIFAR-10; add --download") from error
        _add(listing, split, root / split, data.data, np.array(data.targets), CIFAR10.split())
    return listing


def download(root: Path) -> None:
    from torchvision import datasets

    name = root.name.upper().replace("-", "")
    if name not in ("CIFAR10", "MNIST"):
        raise UserError("--download fetches CIFAR-10 or MNIST; name the folder cifar10 or mnist")
    try:
        getattr(datasets, name)(root, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"can't download {name}; copy its files into {root} instead") from error
