"""The state from which a run continues exactly."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from ggl.glasses import migrate
from ggl.runtime import distributed, runs
from ggl.runtime.archive import Groups, read_archive, write_archive
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import PRIOR_FILE
from ggl.runtime.records import Natural, Weight, record


@dataclass
class State:
    update: Natural = 0
    seconds: Weight = 0.0  # of training and validation, without compilation
    validation_seconds: Weight = 0.0
    validated_at: Natural = 0  # the update
    best_score: float | None = None
    queries: Natural = 0
    skipped: Natural = 0  # updates with a NaN gradient
    skipped_in_a_row: Natural = 0
    compiled: bool = False
    metrics_bytes: Natural = 0  # later lines of the log are dropped on resuming, and written again


@dataclass(frozen=True)
class _Header:
    format: int
    fingerprint: int
    state: State


@dataclass
class Checkpoint:
    fingerprint: int  # of the images and their labels
    state: State = field(default_factory=State)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimiser: Groups = field(default_factory=dict)
    probe: dict[str, Tensor] = field(default_factory=dict)  # so that resuming needn't fit it again

    def save(self, folder: Path) -> None:
        if distributed.is_main():
            groups = {"weights": self.weights, "probe": self.probe, **self.optimiser}
            header = {"fingerprint": self.fingerprint, "state": asdict(self.state)}
            write_archive(folder / runs.CHECKPOINT, groups, header)


def _read(path: Path) -> tuple[Groups, _Header]:
    groups, stored = read_archive(path)
    if stored:
        migrate.checkpoint(groups, stored)
    return groups, record(_Header, stored, path)


def updates_done(folder: Path) -> int:
    return _read(folder / runs.CHECKPOINT)[1].state.update


def _recover_best(folder: Path, state: State) -> None:
    """If the best weights are lost, forget their score, so that the next validation saves anew."""
    if state.best_score is None or any((folder / n).exists() for n in (runs.BEST, PRIOR_FILE)):
        return
    if state.queries:  # a validation that was not budgeted for
        raise UserError(
            f"{folder} has lost {runs.BEST}; put it back, or copy {runs.LAST} to that name"
        )
    say(f"{folder} has lost its best weights; the latest weights will take their place")
    state.best_score, state.validated_at = None, 0


def read_checkpoint(folder: Path, fingerprint: int) -> Checkpoint:
    """The folder's, which must be for the same data; or an empty one for a new run."""
    path = folder / runs.CHECKPOINT
    if not path.exists():
        return Checkpoint(fingerprint)
    groups, header = _read(path)
    if header.fingerprint != fingerprint:
        raise UserError(
            f"the images or classes in --data differ from those that {folder} was started "
            "with; put them back, or use a new --out"
        )
    _recover_best(folder, header.state)
    weights, probe = groups.pop("weights", {}), groups.pop("probe", {})
    return Checkpoint(fingerprint, header.state, weights, groups, probe)
