"""ggl reproduce"""

from ggl.cli.flags import parse
from ggl.glasses.migrate import is_earlier_result
from ggl.runtime.console import aligned, say
from ggl.runtime.files import locked, write_csv
from ggl.runtime.outputs import Ledger
from ggl.studies.tables import TableOptions, measure


def main(arguments: list[str]) -> None:
    options = parse(TableOptions, arguments, "ggl reproduce")
    options.check()
    ledger = Ledger(options.out, "reproduce", is_earlier_result)
    ledger.check(["table.csv"], [options.data, options.class_names])
    with locked(options.out):
        lines = measure(options)
        with ledger.writing("table.csv") as path:
            write_csv(path, lines)
    say(f"\n{aligned(lines)}\n")
    say("The published figures are for SD 1.5 and CLIP ViT-B/16, under the authors' evaluator.")
    say(f"wrote {options.out / 'table.csv'}; each row's report is under {options.out / 'results'}")
