"""SOAP (Vyas et al., 2024): Adam along the principal axes of each weight's recent gradients.

A network that starts from nothing learns much sooner with it. A LoRA has no need of it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE, _COVARIANCE = 0.9, 0.99, 0.98  # what each running mean keeps
_WIDEST = 256  # a longer axis costs too much to diagonalise, and is left as it is
_REFRESH = (
    (5, 1),
    (500, 10),
    (math.inf, 40),
)  # up to which update, and how often, axes are renewed
_LONGEST_STRIDE = 3  # in learning rates


def _turned(x: Tensor, matrices: Iterable[tuple[int, Tensor]]) -> Tensor:
    """Each of a stack of tensors, along each of its own axes, by its own matrix."""
    for axis, matrix in matrices:
        x = x.movedim(axis + 1, -1)
        x = (x.flatten(1, -2) @ matrix).view(x.shape).movedim(-1, axis + 1)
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


def _directions(gradient: Tensor, state: dict[str, Tensor], step: int) -> Tensor:
    """For a stack of weights of one shape. Updates `state`, which is stacked too."""
    axes = _axes(gradient[0])

    def bases(back: bool = False) -> Iterator[tuple[int, Tensor]]:
        return ((i, state[f"basis_{i}"].mT if back else state[f"basis_{i}"]) for i in axes)

    mean = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM**step)
    variance = state["exp_avg_sq"].lerp_(_turned(gradient, bases()).square(), 1 - _VARIANCE)
    spread = (variance / (1 - _VARIANCE**step)).sqrt() + 1e-8
    direction = _turned(_turned(mean, bases()) / spread, bases(back=True))
    for axis, old in bases():
        rows = gradient.movedim(axis + 1, 1).flatten(2)
        covariance = state[f"covariance_{axis}"].lerp_(rows @ rows.mT, 1 - _COVARIANCE)
        if step % next(period for until, period in _REFRESH if step <= until) == 0:
            new = torch.linalg.eigh(covariance.cpu().double()).eigenvectors.to(gradient)
            variance = _turned(variance, [(axis, (old.mT @ new).square())]).contiguous()
            state["exp_avg_sq"], state[f"basis_{axis}"] = variance, new.contiguous()
    return direction.clamp(-_LONGEST_STRIDE, _LONGEST_STRIDE)


class Soap(torch.optim.Optimizer):
    """Weights of one shape move together, since a GPU would wait for so many small operations."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float = 0.0) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    def _alike(self, weights: list[Tensor]) -> dict[tuple[int, torch.Size], list[Tensor]]:
        """The weights that have a gradient, by their count of steps and their shape."""
        alike: dict[tuple[int, torch.Size], list[Tensor]] = {}
        for weight in weights:
            # Several processes give an unused weight zeros, where one gives it no gradient.
            if weight.grad is not None and (self.state.get(weight) or weight.grad.any()):
                self.state[weight] = state = self.state[weight] or first_state(weight)
                alike.setdefault((int(state["step"].add_(1)), weight.shape), []).append(weight)
        return alike

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for (step, shape), weights in self._alike(group["params"]).items():
                states = [self.state[weight] for weight in weights]
                kinds = [kind for kind in states[0] if kind != "step"]
                stacks = {kind: torch.stack([state[kind] for state in states]) for kind in kinds}
                gradients = torch.stack([_folded(w.grad) for w in weights if w.grad is not None])
                directions = _directions(gradients, stacks, step).reshape(-1, *shape)
                for kind, stack in stacks.items():
                    for state, tensor in zip(states, stack, strict=True):
                        state[kind] = tensor
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(weights, directions.unbind(), alpha=group["lr"])
