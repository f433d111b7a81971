"""Seeded inputs for each operation, shared by the parity check, the timings and the tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ggl.diffusion.schedule import Schedule
from ggl.nets.single_file import SCHEDULER
from ggl.ops import group_norm, guided_step


class Problem(NamedTuple):
    run: Callable[[], dict[str, Tensor]]  # the outputs, by name
    leaves: dict[str, Tensor]  # the inputs that get a gradient


def randn(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.channels_last

    def __str__(self) -> str:
        changed = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        words = [f"{name}={getattr(self, name)}".replace("torch.", "") for name in changed]
        return " ".join([type(self).__name__, "x".join(map(str, self.shape)), *words])

    def problem(self, fused: bool, device: str, exact: bool = False) -> Problem:
        """`exact` takes the same rounded inputs to a higher precision, for a reference."""
        raise NotImplementedError


@dataclass(frozen=True)
class Norm(Case):
    groups: int = 32
    mean: float = 0.0
    spread: float = 1.0
    frozen: bool = False

    def problem(self, fused: bool, device: str, exact: bool = False) -> Problem:
        channels, dtype = self.shape[1], torch.float64 if exact else self.dtype
        # Means differ between channels and along the image, so a wrong merge can't hide.
        x = randn(self.shape, 0) + randn((channels, 1, 1), 1)
        x = self.mean + self.spread * (x + torch.linspace(-1, 1, self.shape[2])[:, None])
        x = x.to(self.dtype).to(device, dtype, memory_format=self.layout).requires_grad_()
        norm = nn.GroupNorm(self.groups, channels, 1e-6).requires_grad_(not self.frozen)
        norm.weight.data, norm.bias.data = (randn((channels,), s).to(self.dtype) for s in (2, 4))
        norm.to(device, dtype)
        function = group_norm.fused if fused else group_norm.plain
        weights = {} if self.frozen else dict(norm.named_parameters())
        return Problem(lambda: {"y": function(x, norm)}, {"x": x, **weights})


@dataclass(frozen=True)
class Step(Case):
    """The dtype and the layout are the predictions'. The sampler's state is always fp32."""

    t: int | tuple[int, ...] = 381
    t_next: int | tuple[int, ...] = 361
    eta: float = 1.0
    min_std: float = 0.0
    guidance: float | None = 7.0
    clip: float | None = None
    replays: bool = False

    def problem(self, fused: bool, device: str, exact: bool = False) -> Problem:
        clipping = {"clip_sample_range": self.clip}  # on DDPM's schedule, which ends with no noise
        schedule = Schedule(clipping if self.clip else SCHEDULER).to(device)
        times = (torch.tensor(t, device=device) for t in (self.t, self.t_next))
        scale = 1.0 if self.guidance is None else self.guidance
        move = guided_step.Move(schedule, *times, self.eta, self.min_std, scale)
        x, eps, difference, noise = randn((4, *self.shape), 0).to(device)
        predictions = {"eps": eps}
        if self.guidance is not None:
            predictions["without"] = eps + 0.1 * difference
        dtype = torch.float32 if exact else self.dtype
        leaves = {"x": x.clone().requires_grad_()} | {
            name: tensor.to(self.dtype).to(dtype, memory_format=self.layout).requires_grad_()
            for name, tensor in predictions.items()
        }
        landing = {"x_next": x + 0.1 * noise} if self.replays else {"noise": noise}
        function = guided_step.fused if fused else guided_step.plain
        has_density = bool(self.eta or self.min_std)

        def run() -> dict[str, Tensor]:
            x_next, log_prob = function(move, **leaves, **landing)
            return {"x_next": x_next} | ({"log_prob": log_prob} if has_density else {})

        return Problem(run, leaves)
