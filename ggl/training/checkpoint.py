"""The state from which a run continues exactly."""

from dataclasses import asdict, dataclass

import torch

from ggl.runtime import distributed, runs
from ggl.runtime.archive import Groups, check_tensors, read_archive, write_archive
from ggl.runtime.errors import UserError
from ggl.training.task import Task


@dataclass
class State:
    update: int = 0
    seconds: float = 0.0
    validation_seconds: float = 0.0
    validated_at: int = 0  # the update
    best_score: float | None = None
    queries: int = 0
    skipped: int = 0  # updates with a NaN gradient
    skipped_in_a_row: int = 0
    compiled: bool = False
    metrics_bytes: int = 0  # later lines of the log are dropped on resuming, and written again


class Snapshot:
    """A copy taken between updates, so that it can be saved whenever the run is cut short."""

    def __init__(self, task: Task, optimiser: torch.optim.Optimizer, state: State) -> None:
        self.task, self.state = task, asdict(state)
        self.groups: Groups = dict(task.constants())
        for name, parameter in task.parameters().items():
            for group, value in {
                "weights": parameter,
                **optimiser.state.get(parameter, {}),
            }.items():
                self.groups.setdefault(group, {})[name] = value.detach().clone()

    def save(self) -> None:
        if distributed.is_main():
            header = {"fingerprint": self.task.fingerprint, "state": self.state}
            write_archive(self.task.folder / runs.CHECKPOINT, self.groups, header)


def check_same_data(header: dict[str, object] | None, fingerprint: int, folder: object) -> None:
    if not header or header["fingerprint"] != fingerprint:
        raise UserError(
            f"the images or classes in --data differ from those that {folder} was started "
            "with; put them back, or use a new --out"
        )


def restore(task: Task, optimiser: torch.optim.Optimizer) -> State:
    path = task.folder / runs.CHECKPOINT
    if not path.exists():
        return State()
    groups, header = read_archive(path)
    check_same_data(header, task.fingerprint, task.folder)
    assert header
    parameters = task.parameters()
    check_tensors(parameters, groups["weights"], path)
    for name, parameter in parameters.items():
        parameter.data.copy_(groups["weights"][name])
    saved = optimiser.state_dict()
    for index, name in enumerate(name for name, p in parameters.items() if p.requires_grad):
        if name in groups.get("step", {}):
            kept = (group for group in groups if group != "weights" and name in groups[group])
            saved["state"][index] = {group: groups[group][name] for group in kept}
    optimiser.load_state_dict(saved)
    state = header["state"]
    if header["format"] == 1:
        state["best_score"] = state.pop("best_accuracy")
    return State(**state)
