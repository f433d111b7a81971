"""Safetensors files. Ours hold named groups of tensors, and one versioned JSON header."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ggl.runtime.errors import UserError
from ggl.runtime.files import replacing
from ggl.runtime.hub import PICKLE_REMEDY, PICKLE_SUFFIXES
from ggl.runtime.runs import FORMAT, check_format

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
    header: Any = None
    with suppress(ValueError):
        header = json.loads(metadata["ggl"])
    check_format(header, path)
    groups: Groups = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        if tensor.isnan().any():
            raise UserError(f"{path} has NaN in {key}; use an earlier copy")
        groups.setdefault(group, {})[name] = tensor.clone()  # let go of the mapped file
    return groups, header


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


def check_tensors(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], origin: object
) -> None:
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
