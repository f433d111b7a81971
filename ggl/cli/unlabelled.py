"""What `ggl edit` and `ggl predict` share: loose files in, and glasses to look at them with."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro
from PIL import Image

from ggl.data.images import open_image, stored_size
from ggl.data.readers.folders import image_files
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.runtime.runs import glasses_path

if TYPE_CHECKING:
    from ggl.glasses.module import Glasses

_BATCH_IMAGES, _BATCH_PIXELS = 64, 2**22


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
    prior: str | None = None
    """Where the run's prior is now, if it has moved."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def files(self, ignored: Path | None = None) -> list[Path]:
        """Each image once. Searching passes over the subfolder `ignored`."""
        glasses_path(self.run)  # the other thing that may be missing
        found: dict[Path, Path] = {}
        skipped: Counter[str] = Counter()
        for given in self.images:
            if not given.exists():
                raise UserError(f"{given} does not exist; check the path")
            inside = ignored and given.resolve() in ignored.resolve().parents
            for path in map(Path, image_files(given, skipped)) if given.is_dir() else [given]:
                if not (ignored and inside and path.resolve().is_relative_to(ignored.resolve())):
                    found.setdefault(path.resolve(), path)
        if not found:
            raise UserError("no image was found; give JPEG, PNG, WebP, BMP or TIFF files")
        if skipped:
            say("skipped: " + ", ".join(f"{number:,} {kind}" for kind, number in skipped.items()))
        for path in () if self.skip_unreadable else found.values():
            try:
                stored_size(str(path))
            except UserError as error:
                raise UserError(f"{error}, or pass --skip-unreadable") from error
        return list(found.values())

    def batches(self, files: Sequence[Path]) -> Iterator[dict[Path, Image.Image]]:
        batch: dict[Path, Image.Image] = {}
        unreadable = 0
        with progress("images", len(files)) as bar:
            for index, path in enumerate(files, 1):
                try:
                    batch[path] = open_image(str(path))
                except UserError as error:
                    if not self.skip_unreadable:
                        raise UserError(f"{error}, or pass --skip-unreadable") from error
                    say(f"skipping: {error}")
                    unreadable += 1
                pixels = sum(image.width * image.height for image in batch.values())
                is_full = len(batch) == _BATCH_IMAGES or pixels >= _BATCH_PIXELS
                if batch and (is_full or index == len(files)):
                    yield batch
                    bar.update(index - bar.n)
                    batch = {}
        if unreadable == len(files):
            raise UserError("no readable image is left; check the files")
        if unreadable:
            say(f"skipped {unreadable:,} unreadable of {len(files):,} images")

    def glasses(self, classifier: str | None = None) -> "Glasses":
        from ggl.glasses.module import load
        from ggl.runtime import devices

        device, dtype, _ = devices.set_up(self.device, self.precision)
        return load(self.run, device, dtype, self.prior, classifier)


def output_stems(files: Sequence[Path]) -> list[str]:
    """Each file's own stem. Namesakes get their folders, or else their suffixes or a number."""

    def key(name: str) -> str:  # some file systems tell neither case nor accents' forms apart
        return unicodedata.normalize("NFC", name).casefold()

    namesakes: dict[str, list[Path]] = {}
    for path in files:
        namesakes.setdefault(key(path.stem), []).append(path)
    taken = {name for name, group in namesakes.items() if len(group) == 1}
    stems = {path: path.stem for path in files}
    for group in (group for group in namesakes.values() if len(group) > 1):
        folders = [Path(os.path.abspath(path)).parent for path in group]
        root = os.path.commonpath(folders)
        for path, folder in zip(group, folders, strict=True):
            suffix = [path.suffix[1:]] if folders.count(folder) > 1 else []
            stem = "-".join([*folder.relative_to(root).parts[-3:], path.stem, *suffix])
            candidates = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
            stems[path] = next(name for name in candidates if key(name) not in taken)
            taken.add(key(stems[path]))
    return list(stems.values())
