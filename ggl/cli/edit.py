"""ggl edit"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ggl.cli.flags import parse
from ggl.cli.unlabelled import UnlabelledOptions, output_stems
from ggl.runtime.console import say
from ggl.runtime.files import locked
from ggl.runtime.outputs import Ledger, check_writable, checksum
from ggl.runtime.runs import glasses_path
from ggl.runtime.seeds import digest

_MOST_WAITING_PIXELS = 2**24  # a larger photo is written before the next is read, to save memory


@dataclass(frozen=True, kw_only=True)
class Flags(UnlabelledOptions):
    """Write each image as the glasses edit it, at its own size. Run it again to resume."""

    out: Path
    """The folder for STEM.png."""
    keep_tree: bool = False
    """Keep the images' folders, so that ggl evaluate can read their classes."""

    def outputs(self, files: list[Path]) -> dict[Path, Path]:
        groups = {self.out: files}
        if self.keep_tree:
            tops = [os.path.abspath(path if path.is_dir() else path.parent) for path in self.images]
            groups, root = {}, os.path.commonpath(tops)
            for path in files:
                groups.setdefault(self.out / os.path.relpath(path.parent, root), []).append(path)
        return {
            path: folder / f"{stem}.png"
            for folder, group in groups.items()
            for path, stem in zip(group, output_stems(group), strict=True)
        }


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl edit")
    ledger = Ledger(flags.out, "edit")
    files = flags.files(ledger)
    outputs = flags.outputs(files)
    settings = flags.prior, flags.policy, flags.bit_depth
    job = digest(checksum(glasses_path(flags.run)), str(settings))

    def origin(path: Path) -> str:
        return f"{job:x} {checksum(path)}"

    def is_done(path: Path) -> bool:
        recorded = None if flags.overwrite else ledger.origin(outputs[path])
        return recorded is not None and recorded == origin(path)

    left = [path for path in files if not is_done(path)]
    check_writable([outputs[path] for path in left], files, lambda path: flags.overwrite)
    if renamed := [path for path in files if outputs[path].stem != path.stem]:
        say(f"{len(renamed):,} images share names, so {renamed[0]} is {outputs[renamed[0]]}, etc.")
    if done := len(files) - len(left):
        say(f"{flags.out} already holds these glasses' edits of {done:,} images")
    if not left:
        return
    with locked(flags.out), ThreadPoolExecutor() as threads:
        from ggl.data.pictures import is_grey, save_edit

        def save(path: Path, edited: Image.Image, was_grey: bool) -> int:
            with ledger.recording(outputs[path], origin(path)) as draft:
                save_edit(draft, edited, path, was_grey)
            return min(edited.size)

        glasses, sides, saving = flags.glasses(), list[int](), iter(list[int]())
        for batch in flags.batches(left, done):  # PNGs are written while the next are edited
            greys = [is_grey(image) for image in batch.values()]
            glasses.edit_in_place(list(batch.values()))
            sides += saving
            if any(image.width * image.height > _MOST_WAITING_PIXELS for image in batch.values()):
                sides += map(save, batch, batch.values(), greys, strict=True)
                batch.clear()
            else:
                saving = threads.map(save, batch, batch.values(), greys)
        sides += saving
    if glasses.gate.kind == "never":
        say(f"wrote {len(sides):,} images to {flags.out}, unedited")
        return
    say(f"wrote {len(sides):,} images to {flags.out}")
    if not glasses.config.tile and max(sides, default=0) > 2 * (size := glasses.config.size) > 0:
        say(f"These glasses work at {size} px, so they can't mend a larger image's finer detail.")
