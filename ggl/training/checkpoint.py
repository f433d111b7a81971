"""The state from which a run continues exactly."""

from dataclasses import asdict, dataclass

import torch

from ggl import runs
from ggl.archive import Groups, read_archive, write_archive
from ggl.nets.weights import check_tensors
from ggl.training.job import Job


@dataclass
class State:
    update: int = 0
    seconds: float = 0.0
    validation_seconds: float = 0.0
    validated_at: int = 0  # the update
    best_accuracy: float = -1.0
    skipped: int = 0  # updates with a NaN gradient
    skipped_in_a_row: int = 0
    compiled: bool = False
    metrics_bytes: int = 0  # later lines of the log are dropped on resuming, and written again


class Snapshot:
    """A copy taken between updates, so that it can be saved whenever the run is cut short."""

    def __init__(self, job: Job, optimiser: torch.optim.Optimizer, state: State) -> None:
        self.path = job.folder / runs.CHECKPOINT
        self.header = {"fingerprint": job.fingerprint, "state": asdict(state)}
        self.groups: Groups = {"probe": job.spec.probe}
        for name, parameter in job.parameters().items():
            for group, value in {"weights": parameter, **optimiser.state[parameter]}.items():
                self.groups.setdefault(group, {})[name] = value.detach().clone()

    def save(self) -> None:
        write_archive(self.path, self.groups, self.header)


def restore(job: Job, optimiser: torch.optim.Optimizer) -> State:
    path = job.folder / runs.CHECKPOINT
    if not path.exists():
        return State()
    groups, header = read_archive(path)
    assert header
    parameters = job.parameters()
    check_tensors(dict(parameters), groups["weights"], path)
    saved = optimiser.state_dict()
    for index, (name, parameter) in enumerate(parameters.items()):
        parameter.data.copy_(groups["weights"][name])
        if name in groups.get("step", {}):
            saved["state"][index] = {g: groups[g][name] for g in ("step", "exp_avg", "exp_avg_sq")}
    optimiser.load_state_dict(saved)
    return State(**header["state"])
