"""Fill a network with weights, strictly, and put it on a device."""

import re

import torch
from torch import Tensor, nn

from ggl.nets.blocks import Upsample
from ggl.runtime.archive import check_tensors

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def fill(network: nn.Module, tensors: dict[str, Tensor], origin: object) -> None:
    """Give a network, which may be on the meta device, these frozen weights."""
    old_names = re.compile(rf"(?<=\.)({'|'.join(_OLD_ATTENTION_NAMES)})(?=\.)")
    renamed = {
        old_names.sub(lambda match: _OLD_ATTENTION_NAMES[match[0]], name): tensor
        for name, tensor in tensors.items()
    }
    check_tensors(network.state_dict(), renamed, origin)
    network.load_state_dict(renamed, assign=True)
    network.requires_grad_(False).eval()


def place(network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in network.modules():
        if isinstance(module, Upsample):
            module.fold()
