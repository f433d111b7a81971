"""Low-rank adapters for linear and convolutional layers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.runtime.errors import UserError

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
TARGETS = {
    "attention": _ATTENTION,
    "wide": (*_ATTENTION, "conv1", "conv_shortcut", "conv_in", "conv_out"),
}


class LoRA(nn.Module):
    """base(x) + (alpha / rank) up(down(x)). The factors stay in fp32 whatever the base's dtype."""

    def __init__(self, base: nn.Linear | nn.Conv2d, rank: int, alpha: float) -> None:
        super().__init__()
        outputs, inputs, *kernel = base.weight.shape
        self.base = base
        self.scale = alpha / rank
        self.enabled = True
        self.copies: list[Tensor] = []  # see per_image
        device = base.weight.device
        self.down = nn.Parameter(torch.zeros(rank, inputs, *kernel, device=device))
        self.up = nn.Parameter(torch.zeros(outputs, rank, *[1] * len(kernel), device=device))

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        if not self.enabled:
            return y
        if not self.copies:
            return y + self._low_rank(x, self.down, self.up)
        branches = x.unflatten(0, (-1, len(self.copies[0])))  # guidance doubles the batch
        return y + torch.vmap(self._low_rank, (1, 0, 0), 1)(branches, *self.copies).flatten(0, 1)

    def _low_rank(self, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        down, up = down.to(x.dtype), (self.scale * up).to(x.dtype)
        if isinstance(self.base, nn.Linear):
            return F.linear(F.linear(x, down), up)
        return F.conv2d(F.conv2d(x, down, None, self.base.stride, self.base.padding), up)

    def delta(self) -> Tensor:
        return self.scale * (self.up.flatten(1) @ self.down.flatten(1)).view(self.base.weight.shape)


def adaptable(network: nn.Module) -> list[str]:
    kinds = (nn.Linear, nn.Conv2d)
    return [name for name, module in network.named_modules() if isinstance(module, kinds)]


def targeted(network: nn.Module, targets: str) -> list[str]:
    suffixes = tuple(f".{target}" for target in TARGETS[targets])
    return [name for name in adaptable(network) if f".{name}".endswith(suffixes)]


def layers(network: nn.Module) -> dict[str, LoRA]:
    return {name: module for name, module in network.named_modules() if isinstance(module, LoRA)}


def _wrap(network: nn.Module, name: str, rank: int, alpha: float) -> LoRA:
    base = network.get_submodule(name)
    assert isinstance(base, nn.Linear | nn.Conv2d)
    layer = LoRA(base, rank, alpha)
    network.set_submodule(name, layer)
    return layer


def attach(
    network: nn.Module, targets: str, rank: int, generator: torch.Generator, gaussian: bool = False
) -> None:
    """Add adapters, with alpha = rank, that change nothing until they are trained."""
    for name in targeted(network, targets):
        down = _wrap(network, name, rank, rank).down
        start, bound = torch.empty(down.shape), 1 / math.sqrt(down[0].numel())
        if gaussian:
            start.normal_(0, 1 / rank, generator=generator)
        else:
            start.uniform_(-bound, bound, generator=generator)
        down.data.copy_(start)


def state(network: nn.Module) -> dict[str, Tensor]:
    """`LAYER.down`, `LAYER.up` and `LAYER.alpha` for each adapted layer."""
    tensors = {}
    for name, layer in layers(network).items():
        tensors[f"{name}.down"] = layer.down.detach()
        tensors[f"{name}.up"] = layer.up.detach()
        tensors[f"{name}.alpha"] = torch.tensor(layer.scale * len(layer.down))
    return tensors


def load(network: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Attach the adapters that `state` describes. Any tensor that doesn't fit is an error."""
    known, remedy = set(adaptable(network)), "check that the LoRA was made for this prior"
    for key in tensors:
        name, _, part = key.rpartition(".")
        if name not in known or part not in ("down", "up", "alpha"):
            raise UserError(f"LoRA tensor {key} matches no layer of the prior; {remedy}")
    for name in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        for part in ("down", "up", "alpha"):
            if f"{name}.{part}" not in tensors:
                raise UserError(f"LoRA tensor {name}.{part} is missing; get a whole copy")
        layer = _wrap(network, name, len(tensors[f"{name}.down"]), float(tensors[f"{name}.alpha"]))
        for part, factor in (("down", layer.down), ("up", layer.up)):
            found = tensors[f"{name}.{part}"]
            if found.squeeze().shape != factor.squeeze().shape:  # 1x1 kernels may be left out
                shapes = f"{list(found.shape)}, not {list(factor.shape)}"
                raise UserError(f"LoRA tensor {name}.{part} is {shapes}; {remedy}")
            if not (found.isfinite().all() and math.isfinite(layer.scale)):
                raise UserError(f"LoRA tensor {name}.{part} is not finite; use another checkpoint")
            factor.data.copy_(found.reshape(factor.shape))


@torch.no_grad()
def merge(network: nn.Module) -> None:
    """Fold the adapters into fp32 weights. Cast afterwards: half precision would drop them."""
    for name, layer in layers(network).items():
        layer.base.weight = nn.Parameter(layer.base.weight.float() + layer.delta(), False)
        network.set_submodule(name, layer.base)


@contextmanager
def per_image(network: nn.Module, count: int) -> Iterator[dict[Tensor, Tensor]]:
    """Each factor's `count` copies, one an image, so that each image leaves its own gradient."""
    adapted, copies = layers(network).values(), {}
    for layer in adapted:
        for factor in (layer.down, layer.up):
            copies[factor] = factor.detach().expand(count, *factor.shape).clone().requires_grad_()
        layer.copies = [copies[layer.down], copies[layer.up]]
    try:
        yield cast(dict[Tensor, Tensor], copies)
    finally:
        for layer in adapted:
            layer.copies = []


@contextmanager
def disabled(network: nn.Module) -> Iterator[None]:
    adapted = layers(network).values()
    for layer in adapted:
        layer.enabled = False
    try:
        yield
    finally:
        for layer in adapted:
            layer.enabled = True
