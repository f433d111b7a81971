"""ggl reproduce"""

from ggl.cli.flags import parse
from ggl.runtime.console import aligned, say
from ggl.runtime.files import locked, write_csv
from ggl.studies.tables import TableOptions, measure


def main(arguments: list[str]) -> None:
    options = parse(TableOptions, arguments, "ggl reproduce")
    options.check()
    with locked(options.out):
        lines = measure(options)
        write_csv(options.out / "table.csv", lines)
    say(f"\n{aligned(lines)}\n")
    say("The published figures are for SD 1.5 and CLIP ViT-B/16, under the authors' evaluator.")
    say(f"wrote {options.out / 'table.csv'}; each row's report is under {options.out / 'results'}")
