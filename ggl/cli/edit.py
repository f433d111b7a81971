"""ggl edit"""

from dataclasses import dataclass
from pathlib import Path

from ggl.cli.flags import parse
from ggl.cli.unlabelled import UnlabelledOptions, output_stems
from ggl.runtime.console import say
from ggl.runtime.files import check_outputs, locked


@dataclass(frozen=True, kw_only=True)
class Flags(UnlabelledOptions):
    """Write each image as the glasses edit it, at its own size."""

    out: Path
    """The folder for STEM.png."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl edit")
    files, written, largest = flags.files(flags.out), 0, 0
    stems = output_stems(files)
    outputs = {path: flags.out / f"{stem}.png" for path, stem in zip(files, stems, strict=True)}
    check_outputs(list(outputs.values()), files, flags.overwrite)
    if renamed := [path for path in files if outputs[path].stem != path.stem]:
        say(f"{len(renamed):,} images share names, so {renamed[0]} is {outputs[renamed[0]]}, etc.")
    with locked(flags.out):
        from ggl.data.dataset import ahead
        from ggl.data.pictures import save_image

        glasses = flags.glasses()
        edits = (zip(b, glasses(list(b.values())), strict=True) for b in flags.batches(files))

        def save(batch: list) -> list[int]:
            for path, image in batch:
                save_image(outputs[path], image)
            return [min(image.size) for _, image in batch]

        for sides in ahead(save, map(list, edits)):  # PNGs are written while the next are edited
            written, largest = written + len(sides), max(largest, *sides)
    say(f"wrote {written:,} images to {flags.out}")
    if not glasses.config.tile and largest > 2 * (size := glasses.config.size) > 0:
        say(f"These glasses work at {size} px, so they leave a larger image's finer detail alone.")
