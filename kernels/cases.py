"""Seeded inputs for each operation, shared by the parity check, the timings and the tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ggl.ops import group_norm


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
