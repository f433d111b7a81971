"""ggl predict"""

from dataclasses import dataclass
from pathlib import Path

from ggl.cli.flags import parse
from ggl.cli.unlabelled import UnlabelledOptions
from ggl.runtime.console import aligned, say
from ggl.runtime.errors import UserError
from ggl.runtime.files import write_csv
from ggl.runtime.outputs import check_writable

HEADINGS = ["image", "before", "before_confidence", "after", "after_confidence", "changed"]


@dataclass(frozen=True, kw_only=True)
class Flags(UnlabelledOptions):
    """Classify images without the glasses, and with them under the run's policy."""

    out: Path | None = None
    """Write this .csv file, in place of printing a table."""
    classifier: str | None = None
    """Use this classifier, and not the run's."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl predict")
    if flags.overwrite and not flags.out:
        raise UserError("--overwrite would have no effect: there is no --out; drop it")
    files = flags.files()
    if flags.out:
        if flags.out.suffix.lower() != ".csv":
            raise UserError(f"--out {flags.out} isn't a spreadsheet's name; end it with .csv")
        check_writable([flags.out], files, lambda path: flags.overwrite)
    glasses, rows = flags.glasses(flags.classifier), []
    for batch in flags.batches(files):
        before, after = (logits.softmax(1) for logits in glasses.compare(list(batch.values())))
        for path, *pair in zip(batch, before, after, strict=True):
            guesses, row = [int(p.argmax()) for p in pair], [str(path)]
            for guess, probabilities in zip(guesses, pair, strict=True):
                row += [glasses.classes[guess], f"{probabilities[guess]:.3f}"]
            rows.append([*row, "no" if guesses[0] == guesses[1] else "yes"])
    if flags.out:
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(flags.out, [HEADINGS, *rows])
    say(f"wrote {flags.out}" if flags.out else aligned([HEADINGS, *rows]))
    changed = sum(row[-1] == "yes" for row in rows)
    say(f"the glasses changed {changed:,} of {len(rows):,} predictions")
