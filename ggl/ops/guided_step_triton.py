"""The kernels of guidance + DDIM step + log-probability. The names are Schedule.transition's.

They look up the schedule themselves: on latents this small, the launches are the whole cost.
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only the compile-time constants have them.

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(1024)
LOG_ROOT_TAU = tl.constexpr(0.5 * math.log(2 * math.pi))


@triton.jit
def _block(size):
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(1).to(tl.int64) * size + indices, indices < size


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _alpha_bar(alpha_bars, length, times, stride):
    t = tl.load(times + tl.program_id(1) * stride)
    index = tl.where(t < 0, t + length, t)  # FINAL and CLEAN count from the end
    return tl.load(alpha_bars + index, (index >= 0) & (index < length), other=float("nan"))


@triton.jit
def _coefficients(alpha_bars, length, t, t_stride, t_next, t_next_stride, eta, min_std):
    now = _alpha_bar(alpha_bars, length, t, t_stride)
    after = _alpha_bar(alpha_bars, length, t_next, t_next_stride)
    # Triton's usual division is approximate, and 1 - now / after would magnify that.
    std = eta * tl.sqrt_rn(tl.div_rn(1 - after, 1 - now) * (1 - tl.div_rn(now, after)))
    direction = tl.sqrt_rn(tl.maximum(1 - after - std * std, 0.0))
    signal, noise = tl.sqrt_rn(now), tl.sqrt_rn(1 - now)
    return signal, noise, tl.sqrt_rn(after), direction, tl.maximum(std, min_std)


@triton.jit
def _mean(x, eps, without, size, guidance, clip, signal, noise, signal_after, direction):
    """The step's mean, and where x0 was clipped. A negative `clip` is none."""
    offsets, mask = _block(size)
    state, predicted = _load(x + offsets, mask), _load(eps + offsets, mask)
    if without is not None:
        unprompted = _load(without + offsets, mask)
        predicted = unprompted + guidance * (predicted - unprompted)
    x0 = (state - noise * predicted) / signal
    clipped = (clip >= 0) & (tl.abs(x0) > clip)
    x0 = tl.where(clipped, tl.where(x0 > 0, clip, -clip), x0)
    predicted = tl.where(clipped, (state - signal * x0) / noise, predicted)
    return signal_after * x0 + direction * predicted, clipped


# fmt: off
@triton.jit
def step(
    x, eps, without, size, alpha_bars, length, t, t_stride, t_next, t_next_stride,
    guidance, eta, min_std, clip, given, x_next, shares, DRAWS: tl.constexpr,
):
    signal, noise, signal_after, direction, std = _coefficients(
        alpha_bars, length, t, t_stride, t_next, t_next_stride, eta, min_std
    )
    mean, _ = _mean(x, eps, without, size, guidance, clip, signal, noise, signal_after, direction)
    offsets, mask = _block(size)
    landed = _load(given + offsets, mask)
    if DRAWS:
        landed = mean + std * landed
    tl.store(x_next + offsets, landed, mask)
    z = (landed - mean) / std
    densities = tl.where(mask, -0.5 * z * z - tl.log(std) - LOG_ROOT_TAU, 0.0)
    share = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(shares + share, tl.sum(densities) / size)


@triton.jit
def step_gradients(
    x, eps, without, size, alpha_bars, length, t, t_stride, t_next, t_next_stride,
    guidance, eta, min_std, clip, x_next, grad_next, grad_log_prob, grad_x, grad_eps, grad_without,
):
    signal, noise, signal_after, direction, std = _coefficients(
        alpha_bars, length, t, t_stride, t_next, t_next_stride, eta, min_std
    )
    mean, clipped = _mean(
        x, eps, without, size, guidance, clip, signal, noise, signal_after, direction
    )
    offsets, mask = _block(size)
    # A step with no noise has no density, and must not turn x_next's gradient into NaN.
    pull = tl.where(std > 0, tl.load(grad_log_prob + tl.program_id(1)) / (std * std * size), 0.0)
    grad_mean = _load(grad_next + offsets, mask) + pull * (_load(x_next + offsets, mask) - mean)
    by_x = tl.where(clipped, direction / noise, signal_after / signal)
    by_eps = tl.where(clipped, 0.0, direction - signal_after * noise / signal)
    tl.store(grad_x + offsets, by_x * grad_mean, mask)
    grad_guided = by_eps * grad_mean
    if without is not None:
        tl.store(grad_without + offsets, (1 - guidance) * grad_guided, mask)
        grad_guided *= guidance
    tl.store(grad_eps + offsets, grad_guided, mask)
# fmt: on


class Launch:
    """The arguments that both kernels start with. `numbers`: guidance, eta, min_std and clip."""

    def __init__(
        self,
        x: Tensor,
        eps: Tensor,
        without: Tensor | None,
        alpha_bars: Tensor,
        t: Tensor,
        t_next: Tensor,
        numbers: list[float],
    ) -> None:
        size = math.prod(x.shape[1:])
        tensors = [None if each is None else each.contiguous() for each in (x, eps, without)]
        times = alpha_bars, len(alpha_bars), t, t.stride(0), t_next, t_next.stride(0)
        self.arguments = *tensors, size, *times, *numbers
        self.grid = -(-size // BLOCK.value), len(x)

    def forward(self, given: Tensor, draws: bool, x_next: Tensor) -> Tensor:
        """Fill `x_next`, and return its log-probability."""
        shares = x_next.new_empty(self.grid[::-1], dtype=torch.float32)
        with torch.cuda.device_of(x_next):
            step[self.grid](*self.arguments, given.contiguous(), x_next, shares, DRAWS=draws)
        return shares.sum(1)

    def backward(
        self,
        x_next: Tensor,
        grad_next: Tensor,
        grad_log_prob: Tensor,
        grad_x: Tensor,
        grad_eps: Tensor,
        grad_without: Tensor | None = None,
    ) -> None:
        """Fill the last three."""
        incoming = x_next, grad_next.contiguous(), grad_log_prob.contiguous()
        with torch.cuda.device_of(x_next):
            step_gradients[self.grid](*self.arguments, *incoming, grad_x, grad_eps, grad_without)
