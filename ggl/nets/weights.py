"""Read safetensors files and fill networks from them, strictly."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ggl.errors import UserError
from ggl.hub import PICKLE_REMEDY, PICKLE_SUFFIXES

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata."""
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise UserError(f"{path} is a pickled file: {PICKLE_REMEDY}")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}); download or copy it again"
        ) from error


def check_tensors(expected: dict[str, Tensor], found: dict[str, Tensor], origin: object) -> None:
    """Name the first missing, unexpected or misshapen tensor."""
    problems = [f"lacks tensor {name}" for name in expected if name not in found]
    for name, tensor in found.items():
        if name not in expected:
            problems.append(f"has an unexpected tensor {name}")
        elif tensor.shape != expected[name].shape:
            problems.append(f"has {name} as {list(tensor.shape)}, not {list(expected[name].shape)}")
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise UserError(f"{origin} {problems[0]}{more}; check that it was made for this model")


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
