"""What `ggl edit` and `ggl predict` share: loose files in, and glasses to look at them with."""

import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro
from PIL import Image

from ggl.config import BitDepth
from ggl.data.images import DepthError, check_depth_is_used, open_image, stored_size
from ggl.data.readers.folders import image_files, originals
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.runtime.outputs import Ledger
from ggl.runtime.runs import glasses_path

if TYPE_CHECKING:
    from ggl.glasses.module import Glasses

_BATCH_IMAGES, _BATCH_PIXELS = 256, 2**22


@dataclass(frozen=True, kw_only=True)
class UnlabelledOptions:
    run: tyro.conf.Positional[str]
    """A run folder, an adapter file or the name of shipped glasses."""
    images: tyro.conf.Positional[tuple[Path, ...]]
    """Image files, or folders to search."""
    overwrite: bool = False
    """Replace earlier output. An input is never replaced."""
    skip_unreadable: bool = False
    """Leave out broken images, and count them."""
    bit_depth: BitDepth | None = None
    """How many bits of 16-bit files the camera uses, such as 12."""
    policy: Literal["always"] | None = None
    """Use the edit whatever validation chose."""
    prior: str | None = None
    """Where the run's prior is now, if it has moved."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def files(self, ledger: Ledger | None = None) -> list[Path]:
        """Each image once. A search passes over ggl's output, unless that is all there is.

        What `ledger` lists is passed over even then, since this command is about to replace it.
        """
        glasses_path(self.run)  # the other thing that may be missing
        found: dict[Path, Path] = {}
        skipped: Counter[str] = Counter()
        for given in self.images:
            if not given.exists():
                raise UserError(f"{given} does not exist; check the path")
            earlier = ledger.files_under(given) if ledger else set()
            paths = [str(given)]
            if given.is_dir():
                paths = originals(image_files(given, skipped), skipped)
            for path in map(Path, paths):
                if (real := path.resolve()) not in earlier:
                    found.setdefault(real, path)
        if not found:
            raise UserError("no image was found; give JPEG, PNG, WebP, AVIF, BMP or TIFF files")
        if skipped:
            say("skipped: " + ", ".join(f"{number:,} {kind}" for kind, number in skipped.items()))
        for path in () if self.skip_unreadable else found.values():
            try:
                stored_size(str(path))
            except UserError as error:
                raise UserError(f"{error}, or pass --skip-unreadable") from error
        if self.bit_depth:
            check_depth_is_used(map(str, found))
        return list(found.values())

    def _read(self, path: Path) -> Image.Image | None:
        try:
            return open_image(str(path), self.bit_depth)
        except DepthError:
            raise
        except UserError as error:
            if not self.skip_unreadable:
                raise UserError(f"{error}, or pass --skip-unreadable") from error
            say(f"skipping: {error}")
            return None

    def batches(self, files: Sequence[Path], done: int = 0) -> Iterator[dict[Path, Image.Image]]:
        """The images, decoded on threads. `done` counts those of an earlier, stopped command."""
        unreadable, total = 0, done + len(files)
        with progress("images", total, initial=done) as bar, ThreadPoolExecutor() as threads:
            for group in _groups(files):
                read = threads.map if group[1:] else map  # a thread can't reuse our freed memory
                images = zip(group, read(self._read, group), strict=True)
                batch = {path: image for path, image in images if image}
                unreadable += len(group) - len(batch)
                if batch:
                    yield batch
                bar.update(len(group))
        if unreadable == total:
            raise UserError("no readable image is left; check the files")
        if unreadable:
            say(f"skipped {unreadable:,} unreadable of {total:,} images")

    def glasses(self, classifier: str | None = None) -> Glasses:
        from ggl.glasses.module import load
        from ggl.runtime import devices

        device, dtype, _ = devices.set_up(self.device, self.precision)
        glasses = load(self.run, device, dtype, self.prior, classifier, self.policy)
        if glasses.gate.kind == "never":
            say("These glasses' policy is never, so they edit nothing; --policy always makes them.")
        return glasses


def _groups(files: Sequence[Path]) -> Iterator[list[Path]]:
    """As many files at a time as fit in a little memory, by their headers."""
    group, pixels = list[Path](), 0
    for path in files:
        group.append(path)
        with suppress(UserError):  # decoding reports it
            pixels += math.prod(stored_size(str(path)))
        if len(group) == _BATCH_IMAGES or pixels >= _BATCH_PIXELS:
            yield group
            group, pixels = [], 0
    if group:
        yield group


def output_stems(files: Sequence[Path]) -> list[str]:
    """Each file's own stem. Namesakes get their folders, or else their suffixes or a number."""

    def key(name: str) -> str:  # some file systems tell neither case nor accents' forms apart
        return unicodedata.normalize("NFC", name).casefold()

    namesakes: dict[str, list[Path]] = {}
    for path in files:
        namesakes.setdefault(key(path.stem), []).append(path)
    taken = {name for name, group in namesakes.items() if len(group) == 1}
    stems, uses = {path: path.stem for path in files}, Counter[str]()
    for group in (group for group in namesakes.values() if len(group) > 1):
        folders = [Path(os.path.abspath(path)).parent for path in group]
        root, neighbours = os.path.commonpath(folders), Counter(folders)
        for path, folder in zip(group, folders, strict=True):
            suffix = [path.suffix[1:]] if neighbours[folder] > 1 else []
            name = stem = "-".join([*folder.relative_to(root).parts[-3:], path.stem, *suffix])
            while key(name) in taken:
                uses[key(stem)] += 1
                name = f"{stem}-{uses[key(stem)] + 1}"
            stems[path] = name
            taken.add(key(name))
    return list(stems.values())
