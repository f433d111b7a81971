"""A run's metrics: a line of JSON each, curves, and TensorBoard if it was asked for."""

import json
import math
from pathlib import Path
from typing import Any

from ggl.evaluation.curves import save_curves
from ggl.runtime import distributed, runs
from ggl.runtime.files import replacing
from ggl.training.checkpoint import State


class Log:
    """Only the main process writes."""

    def __init__(self, folder: Path, state: State, tensorboard: bool) -> None:
        self.path, self.state = folder / runs.METRICS, state
        self.board: Any = None
        if not distributed.is_main():
            return
        kept = self.path.read_bytes()[: state.metrics_bytes] if self.path.exists() else b""
        with replacing(self.path, synced=False) as file:  # a backup may be a hard link to it
            file.write(kept[: kept.rfind(b"\n") + 1])
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / "tensorboard", purge_step=state.update + 1)

    def add(self, metrics: dict[str, Any]) -> None:
        if not distributed.is_main():
            return
        state = self.state
        entry = {"update": state.update, "seconds": round(state.seconds, 2), **metrics}
        entry |= {"queries": state.queries} if state.queries else {}
        numbers = {name: value for name, value in entry.items() if isinstance(value, int | float)}
        entry |= {name: None for name, value in numbers.items() if not math.isfinite(value)}
        with self.path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
            state.metrics_bytes = file.tell()
        for name, value in numbers.items() if self.board else ():
            self.board.add_scalar(name, value, state.update)

    def draw(self) -> None:
        if distributed.is_main():
            save_curves(self.path.parent)

    def close(self) -> None:
        if self.board:
            self.board.close()
