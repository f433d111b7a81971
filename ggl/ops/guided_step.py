"""Guidance, DDIM's step and its log-probability: plainly, and as an operator with Triton kernels.

Give `noise` to draw a step, or `x_next` to replay one. Either way the result is `x_next` and its
log-probability. As in PPO, that takes `x_next` as a constant; it needs a step with some noise.
`without` is the empty prompt's prediction, or None for no guidance.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ggl.diffusion.guidance import guided
from ggl.diffusion.sampler import step_distribution
from ggl.diffusion.schedule import Schedule

FUSE_ON_CUDA = False  # until a GPU shows the kernels right and faster; see kernels/README.md


class Move(NamedTuple):
    """Which step to take. A timestep is one for the batch, or one an image."""

    schedule: Schedule
    t: Tensor
    t_next: Tensor
    eta: float
    min_std: float = 0.0
    guidance: float = 1.0


def guided_step(
    move: Move, x: Tensor, eps: Tensor, without: Tensor | None = None, **landing: Tensor
) -> tuple[Tensor, Tensor]:
    return (fused if FUSE_ON_CUDA and x.is_cuda else plain)(move, x, eps, without, **landing)


def _one_of(noise: Tensor | None, x_next: Tensor | None) -> Tensor:
    given = [tensor for tensor in (noise, x_next) if tensor is not None]
    if len(given) != 1:
        raise ValueError("give either noise or x_next")
    return given[0].detach()


def plain(
    move: Move,
    x: Tensor,
    eps: Tensor,
    without: Tensor | None = None,
    *,
    noise: Tensor | None = None,
    x_next: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = _one_of(noise, x_next)
    # The predictions are already made, so they stand in for the prompts that would give them.
    scale = 1 if without is None else move.guidance
    eps_fn = guided(lambda x, t, made: cast(Tensor, made).float(), eps, without, scale)
    step = step_distribution(eps_fn, move.schedule, x, move.t, move.t_next, move.eta, move.min_std)
    x_next = given if noise is None else step.sample(given)
    return x_next, step.log_prob(x_next.detach())


def fused(
    move: Move,
    x: Tensor,
    eps: Tensor,
    without: Tensor | None = None,
    *,
    noise: Tensor | None = None,
    x_next: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given, schedule = _one_of(noise, x_next), move.schedule
    if any(other is not None and other.shape != x.shape for other in (eps, without, given)):
        raise ValueError(f"predictions, noise and x_next must have the shape {list(x.shape)}")
    times = [t.reshape(-1).expand(x.shape[0]) for t in (move.t, move.t_next)]
    clip = -1.0 if schedule.clip is None else schedule.clip
    numbers = [float(number) for number in (move.guidance, move.eta, move.min_std, clip)]
    drawn, log_prob = _forward(
        x, eps, without, given, schedule.alpha_bars, *times, numbers, noise is not None
    )
    return given if noise is None else drawn, log_prob


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@torch.library.custom_op("ggl::guided_step", mutates_args=())
def _forward(
    x: Tensor,
    eps: Tensor,
    without: Tensor | None,
    given: Tensor,
    alpha_bars: Tensor,
    t: Tensor,
    t_next: Tensor,
    numbers: list[float],
    draws: bool,
) -> tuple[Tensor, Tensor]:
    from ggl.ops.guided_step_triton import Launch

    x_next = _empty_like(x)
    launch = Launch(x, eps, without, alpha_bars, t, t_next, numbers)
    return x_next, launch.forward(given, draws, x_next)


@_forward.register_fake
def _forward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(x), x.new_empty(x.shape[0], dtype=torch.float32)


@torch.library.custom_op("ggl::guided_step_backward", mutates_args=())
def _backward(
    x: Tensor,
    eps: Tensor,
    without: Tensor | None,
    alpha_bars: Tensor,
    t: Tensor,
    t_next: Tensor,
    x_next: Tensor,
    grad_next: Tensor,
    grad_log_prob: Tensor,
    numbers: list[float],
) -> list[Tensor]:
    from ggl.ops.guided_step_triton import Launch

    gradients = _backward_outputs(x, eps, without)
    launch = Launch(x, eps, without, alpha_bars, t, t_next, numbers)
    launch.backward(x_next, grad_next, grad_log_prob, *gradients)
    return gradients


@_backward.register_fake
def _backward_outputs(x: Tensor, eps: Tensor, without: Tensor | None, *_: Any) -> list[Tensor]:
    return [_empty_like(tensor) for tensor in (x, eps, without) if tensor is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, eps, without, _, alpha_bars, t, t_next, ctx.numbers, _ = inputs
    ctx.save_for_backward(x, eps, without, alpha_bars, t, t_next, output[0])


def _gradients(ctx: Any, grad_next: Tensor, grad_log_prob: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(*ctx.saved_tensors, grad_next, grad_log_prob, ctx.numbers)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward.register_autograd(_gradients, setup_context=_remember)
