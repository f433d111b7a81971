"""Our safetensors files: named groups of tensors, and one versioned JSON header."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from ggl.files import replacing
from ggl.nets.weights import read_tensors
from ggl.runs import FORMAT, check_format

Groups = dict[str, dict[str, Tensor]]


def write_archive(path: Path, groups: Groups, header: dict[str, Any]) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    with replacing(path) as file:
        file.write(save(tensors, {"ggl": json.dumps({"format": FORMAT, **header})}))


def read_archive(path: Path) -> tuple[Groups, dict[str, Any] | None]:
    """The header is None for another tool's file, whose tensors all come in the group ''."""
    tensors, metadata = read_tensors(path)
    if "ggl" not in metadata:
        return {"": tensors}, None
    header = json.loads(metadata["ggl"])
    check_format(header, path)
    groups: Groups = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor.clone()  # let go of the mapped file
    return groups, header
