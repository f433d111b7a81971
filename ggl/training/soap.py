"""SOAP (Vyas et al., 2024): Adam along the principal axes of each weight's recent gradients.

A network that starts from nothing learns much sooner with it. A LoRA has no need of it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE, _COVARIANCE = 0.9, 0.99, 0.98  # what each running mean keeps
_WIDEST = 256  # a longer axis costs too much to diagonalise, and is left as it is
_REFRESH = 10  # updates between new axes, after the first few
_LONGEST_STRIDE = 3  # in learning rates


def _turned(x: Tensor, matrices: Iterable[tuple[int, Tensor]]) -> Tensor:
    for axis, matrix in matrices:
        x = (x.movedim(axis, -1) @ matrix).movedim(-1, axis)
    return x


def _folded(x: Tensor) -> Tensor:
    """A kernel's height and width count as one axis."""
    return x.flatten(2) if x.dim() > 3 else x


def _axes(x: Tensor) -> list[int]:
    return [i for i, n in enumerate(x.shape) if x.dim() > 1 and 1 < n <= _WIDEST]


def first_state(weight: Tensor) -> dict[str, Tensor]:
    x = _folded(weight)
    state = {"step": torch.zeros(())}
    state["exp_avg"], state["exp_avg_sq"] = x.new_zeros(2, *x.shape).unbind()
    for axis in _axes(x):
        state[f"basis_{axis}"] = torch.eye(x.shape[axis]).to(x)
        state[f"covariance_{axis}"] = torch.zeros_like(state[f"basis_{axis}"])
    return state


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], weight_decay: float = 0.0) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    def _direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        axes = _axes(gradient)
        if not state:
            state |= first_state(gradient)

        def bases(back: bool = False) -> Iterator[tuple[int, Tensor]]:
            return ((i, state[f"basis_{i}"].T if back else state[f"basis_{i}"]) for i in axes)

        step = int(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM**step)
        variance = state["exp_avg_sq"].lerp_(_turned(gradient, bases()).square(), 1 - _VARIANCE)
        spread = (variance / (1 - _VARIANCE**step)).sqrt() + 1e-8
        direction = _turned(_turned(mean, bases()) / spread, bases(back=True))
        for axis, old in bases():
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance = state[f"covariance_{axis}"].lerp_(rows @ rows.T, 1 - _COVARIANCE)
            if step <= _REFRESH // 2 or step % _REFRESH == 0:
                new = torch.linalg.eigh(covariance.cpu().double()).eigenvectors.to(gradient)
                variance = _turned(variance, [(axis, (old.T @ new).square())]).contiguous()
                state["exp_avg_sq"], state[f"basis_{axis}"] = variance, new.contiguous()
        return direction.clamp(-_LONGEST_STRIDE, _LONGEST_STRIDE)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                # Several processes give an unused weight zeros, where one gives it no gradient.
                if weight.grad is not None and (self.state.get(weight) or weight.grad.any()):
                    gradient = _folded(weight.grad)
                    direction = self._direction(gradient, self.state[weight]).reshape_as(weight)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction, alpha=group["lr"])
