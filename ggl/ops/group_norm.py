"""GroupNorm then SiLU: the plain definition, and the same as an operator with Triton kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.ops.cpu_forms import group_norm

FUSE_ON_CUDA = False  # until a GPU shows the kernels right and faster; see kernels/README.md


def group_norm_silu(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    return fused(x, norm) if FUSE_ON_CUDA and x.is_cuda else F.silu(group_norm(x, norm))


def plain(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    return F.silu(norm(x))


def fused(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """For [B, C, H, W]. The result is channels-last, and any other input is copied first."""
    if x.ndim != 4 or x.shape[1] != norm.num_channels or not norm.affine:
        raise ValueError(f"{norm} needs weights and [B, C, H, W], and got {list(x.shape)}")
    return _forward(x, norm.weight, norm.bias, norm.num_groups, norm.eps)[0]


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


@torch.library.custom_op("ggl::group_norm_silu", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    from ggl.ops import group_norm_triton

    y, statistics = _forward_outputs(x)
    group_norm_triton.forward(x, weight, bias, groups, eps, y, statistics)
    return y, statistics


@_forward.register_fake
def _forward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(x), x.new_empty(x.shape[0], 2, x.shape[1], dtype=torch.float32)


@torch.library.custom_op("ggl::group_norm_silu_backward", mutates_args=())
def _backward(
    x: Tensor, grad_y: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    from ggl.ops import group_norm_triton

    grad_x, sums = _backward_outputs(x)
    group_norm_triton.backward(x, grad_y, weight, bias, statistics, groups, grad_x, sums)
    return grad_x, sums


_backward_outputs = _forward_outputs  # a tensor like x, and two numbers an image and channel
_backward.register_fake(_backward_outputs)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.groups, _ = inputs
    ctx.save_for_backward(x, weight, bias, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_y: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, weight, bias, statistics = ctx.saved_tensors
    grad_x, sums = _backward(x, grad_y, weight, bias, statistics, ctx.groups)
    grad_weight = sums[:, 1].sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
    grad_bias = sums[:, 0].sum(0).to(bias.dtype) if ctx.needs_input_grad[2] else None
    return grad_x, grad_weight, grad_bias, None, None


_forward.register_autograd(_gradients, setup_context=_remember)
