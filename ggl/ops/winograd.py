"""A frozen 3x3 convolution with a quarter of the multiplications (Lavin and Gray, 2016).

Each 6x6 patch and each kernel is transformed, 36 matrix products mix the channels, and a last
transform gives 4x4 outputs. A transform is a sparse matrix over pixels, which is what
`embedding_bag` applies; its table takes care of tiling and padding too.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE, PATCH = 4, 6
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round less than 1 and 2 do
# Below these, the transforms cost more than they save. AVX-512 multiplies twice as fast.
_FEWEST_CHANNELS = 32 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 96
_FEWEST_TILES = 16
_STRIP_TILES, _BLOCK_WEIGHTS = 256, 2**16  # so that what is transformed stays in the cache


def pays(x: Tensor, weight: Tensor) -> bool:
    """Only an fp32 CPU is so short of multipliers. Half precision would also round too much."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # others lack our operator
        return False
    tiles = x.shape[0] * (x.shape[2] // TILE) * (x.shape[3] // TILE)
    is_large = min(weight.shape[:2]) >= _FEWEST_CHANNELS and tiles >= _FEWEST_TILES
    is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and is_fp32 and is_large and not weight.requires_grad


class _Sparse(NamedTuple):
    columns: Tensor
    offsets: Tensor
    values: Tensor

    @staticmethod
    def of(columns: Tensor, values: Tensor) -> _Sparse:
        """The last two axes list a row's entries, and the others count the rows."""
        columns, values = (
            t.flatten(-2).flatten(0, -2) for t in torch.broadcast_tensors(columns, values)
        )
        kept = values.abs() > 1e-9
        counts = kept.sum(1)
        return _Sparse(columns[kept].int(), (counts.cumsum(0) - counts).int(), values[kept].float())

    def __call__(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, rows, self.offsets, mode="sum", per_sample_weights=self.values
        )


def _at_points(length: int) -> Tensor:
    """[6, length]: evaluates a polynomial, from its coefficients."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(length)
    return torch.cat([powers, torch.eye(length)[-1:]])


def _axes(*lengths: int) -> list[Tensor]:
    return [torch.arange(n).view(-1, *[1] * later) for later, n in enumerate(lengths[::-1])][::-1]


@lru_cache(maxsize=64)
def _for_kernels(count: int, flipped: bool) -> _Sparse:
    i, j, kernel, y, x = _axes(PATCH, PATCH, count, 3, 3)
    matrix = _at_points(3).flip(1) if flipped else _at_points(3)
    return _Sparse.of((kernel * 3 + y) * 3 + x, matrix[i, y] * matrix[j, x])


@lru_cache(maxsize=64)
def _for_pixels(count: int, height: int, width: int, above: int, below: int) -> tuple[_Sparse, ...]:
    """Into and out of the transformed space, for a strip that has these rows of margin."""
    down, across, rows = -(-height // TILE), -(-width // TILE), above + height + below
    i, j, image, row, column, a, b = _axes(PATCH, PATCH, count, down, across, PATCH, PATCH)
    y, x = TILE * row + a - 1 + above, TILE * column + b - 1
    inside = (y >= 0) & (y < rows) & (x >= 0) & (x < width)
    matrix = _at_points(PATCH).inverse().T
    into = _Sparse.of((image * rows + y) * width + x, matrix[i, a] * matrix[j, b] * inside)

    image, y, x, i, j = _axes(count, height, width, PATCH, PATCH)
    tile, matrix = (image * down + y // TILE) * across + x // TILE, _at_points(TILE)
    place = (i * PATCH + j) * count * down * across + tile
    return into, _Sparse.of(place, matrix[i, y % TILE] * matrix[j, x % TILE])


def _strips(count: int, height: int, width: int) -> Iterator[tuple[slice, int, int]]:
    """Several whole images, or some rows of one."""
    rows = TILE * max(1, _STRIP_TILES * TILE // width)
    images = max(1, rows // height)
    for first in range(0, count, images):
        for top in range(0, height, rows):
            yield slice(first, first + images), top, min(top + rows, height)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    result = _empty_result(x, weight, bias, transposed)
    pixels, outputs = x.permute(0, 2, 3, 1).contiguous(), result.permute(0, 2, 3, 1)
    count, height, width, channels = pixels.shape
    blocks = weight.permute(0, 2, 3, 1).split(max(32, _BLOCK_WEIGHTS // weight.shape[1]))
    kernels: Any = (
        _for_kernels(len(block), transposed)(block.flatten(0, 2)).unflatten(0, (PATCH**2, -1))
        for block in blocks
    )
    strips = list(_strips(count, height, width))
    if len(strips) > 1:
        kernels = [torch.cat(list(kernels), 1)] if len(blocks) > 1 else list(kernels)
    for images, top, bottom in strips:
        above, below = int(top > 0), int(bottom < height)
        strip, target = pixels[images, top - above : bottom + below], outputs[images, top:bottom]
        into, out_of = _for_pixels(len(strip), bottom - top, width, above, below)
        patches, first = into(strip.flatten(0, 2)).view(PATCH**2, -1, channels), 0
        for kernel in kernels:
            span = slice(first, first := first + kernel.shape[1])
            if not transposed:
                mixed = out_of((patches @ kernel.mT).flatten(0, 1)).view(*target.shape[:3], -1)
                torch.add(mixed, 0 if bias is None else bias[span], out=target[..., span])
            elif span.start == 0:
                mixed = patches[..., span] @ kernel
            else:
                mixed.baddbmm_(patches[..., span], kernel)
        if transposed:
            target.copy_(out_of(mixed.flatten(0, 1)).view_as(target))
    return result


def _empty_result(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    shape = x.shape[0], weight.shape[int(transposed)], *x.shape[2:]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


_operator = torch.library.custom_op("ggl::winograd", _convolve, mutates_args=())
_operator.register_fake(_empty_result)


def _run(*arguments: Any) -> Tensor:
    # The compiler needs an operator. Otherwise it would only cost seconds, to import the compiler.
    return (_operator if torch.compiler.is_compiling() else _convolve)(*arguments)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)  # not x, which F.conv2d would keep for no purpose
        return _run(x, weight, bias, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _run(gradient, ctx.saved_tensors[0], None, True), None, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.conv2d(x, weight, bias, padding=1). Only x gets a gradient."""
    return _Convolution.apply(x, weight, bias)
