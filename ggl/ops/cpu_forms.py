"""GroupNorm and attention in the forms that a CPU runs fastest. The maths is unchanged."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_SCORES = 1024**2  # a head; more would leave the cache


class _FrozenGroupNorm(torch.autograd.Function):
    """PyTorch's own backward pass is ten times slower on channels-last bf16."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        count, channels, height, width = x.shape
        y, mean, rstd = torch.native_group_norm(
            x, weight, bias, count, channels, height * width, groups, eps
        )
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        rstd, weight = rstd.float()[..., None], weight.float().view(mean.shape[1], -1)

        def by_channel(values: Tensor) -> Tensor:
            return values.expand(len(x), *weight.shape).reshape(len(x), -1, 1, 1).to(x.dtype)

        def group_mean(values: Tensor) -> Tensor:
            sums = values.sum((2, 3)).view(len(x), *weight.shape) * weight
            return sums.mean(2, keepdim=True) / (x.shape[2] * x.shape[3])

        centred = x - by_channel(mean[..., None])
        slope, offset = rstd**3 * group_mean(centred * gradient), rstd * group_mean(gradient)
        result = torch.addcmul(by_channel(-offset), centred, by_channel(-slope), out=centred)
        return result.addcmul_(gradient, by_channel(rstd * weight)), None, None, None, None


def group_norm(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    is_plain = not (x.is_cpu and x.requires_grad) or norm.weight.requires_grad
    if is_plain or torch.compiler.is_compiling():
        return norm(x)
    return _FrozenGroupNorm.apply(x, norm.weight, norm.bias, norm.num_groups, norm.eps)


def _blocks(q: Tensor, k: Tensor) -> Iterator[tuple[tuple[int, int], slice, Tensor]]:
    """Each head, a run of its queries, and their attention weights."""
    rows = max(1, _MOST_SCORES * torch.get_num_threads() // k.shape[2])
    for head in product(range(q.shape[0]), range(q.shape[1])):
        keys = k[head].T.contiguous()
        for first in range(0, q.shape[2], rows):
            run = slice(first, first + rows)
            yield head, run, (q[head][run] @ keys).softmax(-1)


class _BlockedAttention(torch.autograd.Function):
    """For scaled queries. The weights are made again for the gradient, and never kept."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        result, values = torch.empty_like(q), v.mT.contiguous()
        for head, run, weights in _blocks(q, k):
            result[head][run] = (values[head] @ weights.T).T  # narrow heads multiply best this way
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = ctx.saved_tensors
        keys, values = k.mT.contiguous(), v.mT.contiguous()
        for_q, (for_k, for_v) = torch.empty_like(q), torch.zeros(2, *keys.shape)
        for head, run, weights in _blocks(q, k):
            outer = gradient[head][run].contiguous()
            scores = torch._softmax_backward_data(outer @ values[head], weights, -1, q.dtype)
            for_q[head][run] = (keys[head] @ scores.T).T
            for_k[head] += q[head][run].T.contiguous() @ scores
            for_v[head] += outer.T.contiguous() @ weights
        return for_q, for_k.mT.to(k.dtype), for_v.mT.to(v.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For [B, heads, tokens, width]. On a CPU, matrix products beat the fused kernel."""
    is_small = q.shape[2] * k.shape[2] <= _MOST_SCORES
    if not q.is_cpu or (not is_small and torch.compiler.is_compiling()):
        return F.scaled_dot_product_attention(q, k, v)
    q = q * q.shape[3] ** -0.5
    return (q @ k.mT).softmax(-1) @ v if is_small else _BlockedAttention.apply(q, k, v)
