"""ggl reproduce"""

from ggl.cli.flags import parse
from ggl.glasses.migrate import is_earlier_result
from ggl.runtime.console import aligned, say
from ggl.runtime.files import locked, write_csv
from ggl.runtime.outputs import Ledger
from ggl.studies.study import Study, TableOptions, checked_settings
from ggl.studies.tables import measure


def _dry_run(options: TableOptions) -> None:
    checked_settings(options)
    from ggl.studies.estimates import estimate

    say(f"\n{aligned(estimate(Study(options)))}\n")
    say("Rough, uncompiled, and without other rows that need no training. Nothing was saved.")


def main(arguments: list[str]) -> None:
    options = parse(TableOptions, arguments, "ggl reproduce").with_models()
    options.check()
    ledger = Ledger(options.out, "reproduce", is_earlier_result)
    ledger.check(["table.csv"], [options.data, options.class_names])
    if options.dry_run:
        return _dry_run(options)
    with locked(options.out):
        lines = measure(options)
        with ledger.writing("table.csv") as path:
            write_csv(path, lines)
    say(f"\n{aligned(lines)}\n")
    if "published" in lines[0]:
        say("The published figures are for SD 1.5 and CLIP ViT-B/16, under the authors' evaluator.")
    say(f"wrote {options.out / 'table.csv'}; each row's report is under {options.out / 'results'}")
