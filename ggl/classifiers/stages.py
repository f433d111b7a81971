"""A convolutional classifier's maps, by which to compare an edit with its clean picture."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ggl.runtime.compiling import Compiler

_SOFTNESS = 0.3  # of a channel's spread


class _SoftBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, slope = ctx.saved_tensors
        return (x * slope).sigmoid_().mul_(gradient), None


class SoftReLU(nn.Module):
    """ReLU forwards and softplus backwards, which takes much of the noise out of deep gradients.

    The first input that it sees sets each channel's scale.
    """

    slope: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.slope is None:
            spread = x.detach().float().std((0, 2, 3), keepdim=True, correction=0)
            self.slope = (1 / (_SOFTNESS * spread + 1e-6)).to(x.dtype)
        return _SoftBackward.apply(x, self.slope) if x.requires_grad else x.relu_()


def _intermediates(network: Any, x: Tensor, count: int) -> list[Tensor]:
    return network.forward_intermediates(
        x, indices=list(range(-4, count - 4)), stop_early=True, intermediates_only=True
    )


class Stages:
    """The outputs of a timm network's last four stages, usually at strides 4 to 32."""

    def __init__(self, network: nn.Module) -> None:
        self.original, self._run = network, _intermediates

    @cached_property
    def network(self) -> Any:
        from timm.models import ResNet

        if not isinstance(self.original, ResNet):
            return self.original
        network = copy.deepcopy(self.original)
        for parent in list(network.modules()):
            for (before, conv), (name, layer) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and type(layer) is nn.BatchNorm2d:
                    setattr(parent, before, fuse_conv_bn_eval(conv, layer))
                    setattr(parent, name, nn.Identity())
                elif isinstance(layer, nn.ReLU):
                    setattr(parent, name, SoftReLU())
        return network

    def __call__(self, x: Tensor, count: int) -> list[Tensor]:
        return self._run(self.network, x, count)

    def compile(self, compiler: Compiler) -> None:
        self._run = compiler(_intermediates)


def found_stages(modules: Sequence[nn.Module], run: Callable[[], object]) -> list[Tensor]:
    """Of any convolutional network: the last map at each of its last four sizes, during `run`."""
    convolved, last = set[torch.Size](), dict[torch.Size, Tensor]()

    def keep(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            if isinstance(module, nn.Conv2d) and output.shape[2:].numel() > 1:
                convolved.add(output.shape)
            if output.shape in convolved:  # so its channels come first
                last[output.shape[2:]] = output

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        run()
    if len(last) < 2:
        raise ValueError("it has no convolutions at two or more sizes")
    return [output.float() for output in last.values()][-4:]
