"""The one sampling loop."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from ggl.diffusion.schedule import Gaussian, Schedule

EpsFn = Callable[[Tensor, Tensor], Tensor]  # (x, t) -> predicted noise
Project = Callable[[Tensor, Tensor], Tensor]  # (x, t) -> x, with what is known of it put back


class Step(NamedTuple):
    x: Tensor
    t: Tensor
    t_next: Tensor
    x_next: Tensor
    distribution: Gaussian


def step_distribution(
    eps_fn: EpsFn,
    schedule: Schedule,
    x: Tensor,
    t: Tensor,
    t_next: Tensor,
    eta: float,
    std_floor: float = 0.0,
) -> Gaussian:
    """Where one step may land. `std_floor` lets PPO explore on a step that has no noise."""
    mean, std = schedule.transition(x, eps_fn(x, t), t, t_next, eta)
    return Gaussian(mean, std.clamp(min=std_floor))


def sample(
    eps_fn: EpsFn,
    schedule: Schedule,
    x: Tensor,
    times: Tensor,
    eta: float,
    noise: Callable[[Tensor], Tensor],
    std_floor: float = 0.0,
    project: Project | None = None,
) -> Iterator[Step]:
    """Walk x through `times`. The caller's gradient mode applies to each step as it is drawn."""
    for t, t_next in pairwise(times):
        distribution = step_distribution(eps_fn, schedule, x, t, t_next, eta, std_floor)
        x_next = distribution.sample(noise(x)) if eta or std_floor else distribution.mean
        x_next = project(x_next, t_next) if project else x_next
        yield Step(x, t, t_next, x_next, distribution)
        x = x_next
