"""The folder of an evaluation's results. Imports no torch, so a clash is reported at once."""

from pathlib import Path

from ggl.config import EvaluateConfig
from ggl.glasses.migrate import is_earlier_result
from ggl.runtime.outputs import Ledger


def checked_ledger(folder: Path, config: EvaluateConfig) -> Ledger:
    ledger = Ledger(folder, "evaluate", is_earlier_result)
    inputs = config.dataset.data, config.dataset.class_names, config.train_data
    ledger.check(["predictions.csv", "results.json", "report.html"], inputs)
    return ledger
