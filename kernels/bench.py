"""What the workbench's scripts share: flags, compiling and the results file."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ggl.runtime.files import write_json


def read_flags(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", type=Path, help="a new file for the results")
    flags = parser.parse_args()
    if flags.json and (flags.json.exists() or not flags.json.parent.is_dir()):
        parser.exit(2, f"can't write {flags.json}; name a new file in a folder that exists\n")
    if flags.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported
    elif not torch.cuda.is_available():
        parser.exit(2, "no CUDA GPU was found; --device cpu uses Triton's interpreter\n")
    return flags


def compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """On the CPU, trace both directions but generate no code: that takes a slow C++ build."""
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def save(flags: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    if flags.json:
        device = "Triton's interpreter" if flags.device == "cpu" else torch.cuda.get_device_name()
        versions = {name: version(name) for name in ("torch", "triton")}
        write_json(flags.json, {"format": 1, "device": device, **versions, "rows": rows})
