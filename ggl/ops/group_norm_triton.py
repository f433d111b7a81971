"""The kernels of GroupNorm+SiLU. An image is a [pixels, channels] matrix.

Each direction is three launches: reduce spans of pixels channel by channel, merge those within
each group, and apply. Only the small middle one knows about groups, so the other two read whole
cache lines even with 10 channels a group, and a single large image still fills the GPU.
There are no atomics, so a result depends neither on the run nor on the rest of the batch.
"""

# mypy: allow-untyped-defs
# Triton reads a kernel's annotations, so only the compile-time constants have them.

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(64)  # a tile's pixels and channels
_WARPS = 8
_PROGRAMS = 1024  # an image, in a reduction: a few for each multiprocessor
_MERGE_ELEMENTS = 2048


@triton.jit
def _columns(channels):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return columns, columns < channels


@triton.jit
def _tile(first, pixels, channels):
    """The offsets and mask of this program's channels, from pixel `first` of its image."""
    rows = tl.arange(0, ROWS)
    columns, real = _columns(channels)
    corner = (tl.program_id(2).to(tl.int64) * pixels + first) * channels
    mask = (first + rows < pixels)[:, None] & real[None, :]
    return corner + (rows[:, None] * channels + columns[None, :]), mask


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_pair(pairs, row, columns, mask, channels):
    """From a [rows, 2, channels] table."""
    pointers = pairs + 2 * row * channels + columns
    return _load(pointers, mask), _load(pointers + channels, mask)


@triton.jit
def _store_pair(pairs, row, columns, mask, channels, first, second):
    pointers = pairs + 2 * row * channels + columns
    tl.store(pointers, first, mask)
    tl.store(pointers + channels, second, mask)


@triton.jit
def _constants(weight, bias, statistics, channels):
    columns, real = _columns(channels)
    mean, rstd = _load_pair(statistics, tl.program_id(2), columns, real, channels)
    gain, offset = _load(weight + columns, real), _load(bias + columns, real)
    return mean[None, :], rstd[None, :], gain[None, :], offset[None, :]


@triton.jit
def _store_span(spans, channels, first, second):
    columns, real = _columns(channels)
    row = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    _store_pair(spans, row, columns, real, channels, first, second)


@triton.jit
def _group(channels, WIDTH: tl.constexpr):
    width = channels // tl.num_programs(0)
    return tl.program_id(0) * width + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < width, width


@triton.jit
def _load_spans(spans, indices, count, columns, real, channels):
    mask = (indices < count)[:, None] & real[None, :]
    rows = tl.program_id(1) * count + indices
    return _load_pair(spans, rows[:, None], columns[None, :], mask, channels)


@triton.jit
def _silu_slope(z):
    sigmoid = tl.sigmoid(z)
    return sigmoid * (1 + z * (1 - sigmoid))


@triton.jit
def span_moments(x, spans, pixels, channels, span):
    """Each channel's mean over a span, and its sum of squared deviations."""
    start = tl.program_id(0) * span
    size = tl.minimum(span, pixels - start)
    # Sums of raw squares would cancel when the mean is large, so centre on the first tile's.
    offsets, mask = _tile(start, pixels, channels)
    centre = tl.sum(_load(x + offsets, mask), 0) / tl.minimum(size, ROWS)
    sums, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, start + size, ROWS):
        offsets, mask = _tile(first, pixels, channels)
        deviations = tl.where(mask, _load(x + offsets, mask) - centre[None, :], 0.0)
        sums += deviations
        squares += deviations * deviations
    shift = tl.sum(sums, 0) / size
    _store_span(spans, channels, centre + shift, tl.sum(squares, 0) - size * shift * shift)


@triton.jit
def merge_moments(
    spans, statistics, pixels, channels, span, eps, SPANS: tl.constexpr, WIDTH: tl.constexpr
):
    """A group's mean and reciprocal standard deviation, written for each of its channels."""
    columns, real, width = _group(channels, WIDTH)
    count = (pixels + span - 1) // span
    total = tl.zeros((SPANS, WIDTH), tl.float32)
    for first in range(0, count, SPANS):
        indices = first + tl.arange(0, SPANS)
        means, _ = _load_spans(spans, indices, count, columns, real, channels)
        total += tl.minimum(span, pixels - indices * span)[:, None] * means
    mean = tl.sum(total) / pixels / width
    total = tl.zeros((SPANS, WIDTH), tl.float32)
    for first in range(0, count, SPANS):
        indices = first + tl.arange(0, SPANS)
        means, squares = _load_spans(spans, indices, count, columns, real, channels)
        sizes = tl.maximum(tl.minimum(span, pixels - indices * span), 0)
        gaps = tl.where(real[None, :], means - mean, 0.0)
        total += squares + sizes[:, None] * gaps * gaps
    rstd = tl.rsqrt(tl.maximum(tl.sum(total) / pixels / width, 0.0) + eps)
    _store_pair(statistics, tl.program_id(1), columns, real, channels, mean, rstd)


@triton.jit
def normalise(x, weight, bias, statistics, y, pixels, channels):
    mean, rstd, gain, offset = _constants(weight, bias, statistics, channels)
    offsets, mask = _tile(tl.program_id(0) * ROWS, pixels, channels)
    z = (_load(x + offsets, mask) - mean) * (rstd * gain) + offset
    tl.store(y + offsets, z * tl.sigmoid(z), mask)


@triton.jit
def span_gradients(x, grad_y, weight, bias, statistics, spans, pixels, channels, span):
    """A span's share of the gradients of the bias and the weight."""
    mean, rstd, gain, offset = _constants(weight, bias, statistics, channels)
    start = tl.program_id(0) * span
    sums, products = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, tl.minimum(start + span, pixels), ROWS):
        offsets, mask = _tile(first, pixels, channels)
        normal = (_load(x + offsets, mask) - mean) * rstd
        grad_z = _load(grad_y + offsets, mask) * _silu_slope(normal * gain + offset)
        sums += grad_z
        products += grad_z * normal
    _store_span(spans, channels, tl.sum(sums, 0), tl.sum(products, 0))


@triton.jit
def merge_gradients(
    spans, weight, totals, means, pixels, channels, span, SPANS: tl.constexpr, WIDTH: tl.constexpr
):
    """Add up the spans by channel, then average those, times the weight, over the group."""
    columns, real, width = _group(channels, WIDTH)
    count, image = (pixels + span - 1) // span, tl.program_id(1)
    sums, products = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for first in range(0, count, SPANS):
        indices = first + tl.arange(0, SPANS)
        some_sums, some_products = _load_spans(spans, indices, count, columns, real, channels)
        sums += tl.sum(some_sums, 0)
        products += tl.sum(some_products, 0)
    _store_pair(totals, image, columns, real, channels, sums, products)
    shares = _load(weight + columns, real) / pixels / width
    mean, mean_product = tl.sum(shares * sums), tl.sum(shares * products)
    _store_pair(means, image, columns, real, channels, mean, mean_product)


@triton.jit
def input_gradient(x, grad_y, weight, bias, statistics, means, grad_x, pixels, channels):
    mean, rstd, gain, offset = _constants(weight, bias, statistics, channels)
    columns, real = _columns(channels)
    mean_grad, mean_product = _load_pair(means, tl.program_id(2), columns, real, channels)
    offsets, mask = _tile(tl.program_id(0) * ROWS, pixels, channels)
    normal = (_load(x + offsets, mask) - mean) * rstd
    grad_normal = gain * _load(grad_y + offsets, mask) * _silu_slope(normal * gain + offset)
    centred = grad_normal - mean_grad[None, :] - normal * mean_product[None, :]
    tl.store(grad_x + offsets, rstd * centred, mask)


class _Plan:
    """How images of one shape are shared among programs."""

    def __init__(self, x: Tensor, groups: int) -> None:
        batch, channels, height, width = x.shape
        blocks, tiles = -(-channels // COLUMNS.value), -(-height * width // ROWS.value)
        tiles_a_span = -(-tiles * blocks // _PROGRAMS)
        count = -(-tiles // tiles_a_span)
        self.shape, self.span = (height * width, channels), tiles_a_span * ROWS.value
        self.spans = x.new_empty(batch, count, 2, channels, dtype=torch.float32)
        self.by_span, self.by_tile = (count, blocks, batch), (tiles, blocks, batch)
        self.by_group = (groups, batch)
        padded = triton.next_power_of_2(channels // groups)
        self.merge = {"SPANS": max(1, _MERGE_ELEMENTS // padded), "WIDTH": padded}


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, y: Tensor, statistics: Tensor
) -> None:
    """Fill `y`, and `statistics` [B, 2, C] with the mean and the reciprocal deviation."""
    x, plan = _channels_last(x), _Plan(x, groups)
    spans, shape, span = plan.spans, plan.shape, plan.span
    inputs = x, weight.contiguous(), bias.contiguous(), statistics
    with torch.cuda.device_of(x):
        span_moments[plan.by_span](x, spans, *shape, span, num_warps=_WARPS)
        merge_moments[plan.by_group](spans, statistics, *shape, span, eps, **plan.merge)
        normalise[plan.by_tile](*inputs, y, *shape, num_warps=_WARPS)


def backward(
    x: Tensor,
    grad_y: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    groups: int,
    grad_x: Tensor,
    totals: Tensor,
) -> None:
    """Fill `grad_x`, and `totals` [B, 2, C] with each image's gradients of bias and weight."""
    plan, means, weight = _Plan(x, groups), torch.empty_like(totals), weight.contiguous()
    spans, shape, span = plan.spans, plan.shape, plan.span
    inputs = _channels_last(x), _channels_last(grad_y), weight, bias.contiguous(), statistics
    with torch.cuda.device_of(x):
        span_gradients[plan.by_span](*inputs, spans, *shape, span, num_warps=_WARPS)
        merge_gradients[plan.by_group](spans, weight, totals, means, *shape, span, **plan.merge)
        input_gradient[plan.by_tile](*inputs, means, grad_x, *shape, num_warps=_WARPS)
