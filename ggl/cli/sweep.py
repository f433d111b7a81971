"""ggl sweep"""

from dataclasses import fields

from ggl.cli.flags import given_settings, parse
from ggl.glasses.migrate import is_earlier_result
from ggl.runtime.console import aligned, say
from ggl.runtime.errors import UserError
from ggl.runtime.files import locked, write_csv
from ggl.runtime.outputs import Ledger
from ggl.studies.sweep import ACCURACY, TRAINERS, SweepOptions, grid, plot, score


def main(arguments: list[str]) -> None:
    own_flags = {"--help", "-h", *(f"--{field.name}" for field in fields(SweepOptions))}
    own: list[str] = []
    trainers: list[str] = []
    taker = own
    for word in arguments:
        if word.startswith("--") or word in own_flags:
            taker = own if word.partition("=")[0] in own_flags else trainers
        taker.append(word)
    sweep = parse(SweepOptions, own, "ggl sweep")
    given = given_settings(TRAINERS[sweep.trainer], trainers)
    if given.get("dry_run"):
        raise UserError(f"a sweep has no dry run; time one of its runs with train-{sweep.trainer}")
    ledger = Ledger(sweep.out, "sweep", is_earlier_result)
    ledger.check(["sweep.csv", "sweep.png"], [given.get("data"), given.get("class_names")])
    points = grid(sweep, given)
    with locked(sweep.out):
        results = [score(point, sweep, given) for point in points]
        results.sort(key=lambda result: (-result[ACCURACY], result["cross-entropy"]))
        lines = [list(results[0]), *([f"{v:.4g}" for v in result.values()] for result in results)]
        with ledger.writing("sweep.csv") as path:
            write_csv(path, lines)
        with ledger.writing("sweep.png") as path:
            plot(results, path)
    say(f"\n{aligned(lines)}\n\nwrote {sweep.out / 'sweep.csv'} and sweep.png")
