"""One step of the optimiser: the rate's schedule, clipping, and skipping what is not finite."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.amp import GradScaler

from ggl.config import OptimiserOptions
from ggl.runtime import distributed, runs
from ggl.runtime.archive import Groups, check_tensors
from ggl.training.soap import Soap, first_state

UNSCALED = GradScaler("cpu", enabled=False)


def loss_scaler(device: torch.device, dtype: torch.dtype, replays: bool = False) -> GradScaler:
    """Gradients underflow in fp16. The scale starts low, since each overflow costs an update.

    `replays` for PPO's later epochs, whose loss is divided among thousands of steps.
    """
    start = 2 ** (16 if replays else 10)
    scaler = GradScaler(device.type, start, growth_interval=200, enabled=dtype == torch.float16)
    scaler.scale(torch.ones((), device=device))  # sets it up, even in a process that gets no image
    return scaler


class Optimiser:
    """AdamW or SOAP. `multiples` scales the rate of the parameters of a submodule, by its name."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        options: OptimiserOptions,
        multiples: Mapping[str, float] | None = None,
        soap: bool = False,
        scaler: GradScaler = UNSCALED,
    ) -> None:
        self.options, self.scaler = options, scaler
        self.parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        by_rate: dict[float, list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            multiple = (multiples or {}).get(name.partition(".")[0], 1)
            by_rate.setdefault(options.lr * multiple, []).append(parameter)
        groups = [{"params": members, "peak_lr": rate} for rate, members in by_rate.items()]
        self.inner = (
            Soap(groups, options.weight_decay)
            if soap
            else torch.optim.AdamW(groups, weight_decay=options.weight_decay, foreach=True)
        )

    def step(self, update: int, share_done: float) -> bool:
        """Apply the gradients and clear them. False if they were not finite, and so skipped."""
        options, parameters = self.options, list(self.parameters.values())
        scale = min(1, (update + 1) / max(1, options.warmup))
        scale *= 1 - share_done if options.lr_decay else 1
        for group in self.inner.param_groups:
            group["lr"] = group["peak_lr"] * scale
        distributed.sum_gradients(parameters)
        self.scaler.unscale_(self.inner)
        self.scaler.update()
        norm = torch.nn.utils.clip_grad_norm_(parameters, options.max_grad_norm or math.inf)
        if is_finite := bool(norm.isfinite()):
            self.inner.step()
        self.inner.zero_grad()
        return is_finite

    @property
    def is_finding_its_scale(self) -> bool:
        """If so, a gradient that is not finite is to be expected."""
        return self.scaler.get_scale() > 1

    def state(self) -> Groups:
        """By kind, such as exp_avg, and then by the parameter's name."""
        groups: Groups = {}
        for name, parameter in self.parameters.items():
            for kind, value in self.inner.state.get(parameter, {}).items():
                groups.setdefault(kind, {})[name] = value
        return groups

    def load_state(self, groups: Groups) -> None:
        """A parameter has all of its tensors, or none if it has never had a gradient."""
        self.inner.state.clear()
        for name, parameter in self.parameters.items():
            if not (saved := {kind: each[name] for kind, each in groups.items() if name in each}):
                continue
            adam = {"step": torch.zeros(()), "exp_avg": parameter, "exp_avg_sq": parameter}
            expected = first_state(parameter) if isinstance(self.inner, Soap) else adam
            check_tensors(
                {f"{kind}/{name}": tensor for kind, tensor in expected.items()},
                {f"{kind}/{name}": tensor for kind, tensor in saved.items()},
                f"the run's {runs.CHECKPOINT}",
            )
            self.inner.state[parameter] = {
                kind: tensor.to(expected[kind]) for kind, tensor in saved.items()
            }
