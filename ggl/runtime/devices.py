"""Choose the device, the precision and whether to compile."""

import ctypes
import math
import os
import platform
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from ggl.runtime import distributed
from ggl.runtime.errors import UserError

# Compiling takes minutes and saves a fraction of each step, so short jobs never get it back.
COMPILE_PAYS_AFTER_S = {"cpu": 3600.0, "cuda": 600.0}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        if str(name) == "cuda" and distributed.world_size() > 1:
            torch.cuda.set_device(distributed.local_rank())
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {name} is not available; try --device auto or cpu") from error


def pick_dtype(
    device: torch.device, precision: str = "auto", training: bool = False
) -> torch.dtype:
    """Half precision where it is fast. Never fp16 for training, where gradients would underflow."""
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if device.type == "cpu":
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.bfloat16 if fast else torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.bfloat16
    return torch.float32 if training else torch.float16


def micro_batch_for(device: torch.device, size: int, training: bool) -> int:
    """Images a pass: enough to keep the device busy, few enough to fit a small one."""
    pixels = 2**15
    if device.type == "cuda":  # about 8 GiB for each 512 px image, in powers of two
        gib = torch.cuda.get_device_properties(device).total_memory / 2**30
        pixels *= 2 ** int(math.log2(max(1, gib)))
    return max(1, pixels * (1 if training else 2) // size**2)


def should_compile(choice: str, device: torch.device, job_seconds: float) -> bool:
    has_compiler = shutil.which(os.environ.get("CXX", "c++")) is not None
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        has_compiler = has_compiler and has_triton()
    if choice == "on" and not has_compiler:
        raise UserError("--compile on needs a C++ compiler, and Triton on CUDA; drop the flag")
    if choice != "auto":
        return choice == "on"
    return has_compiler and job_seconds > COMPILE_PAYS_AFTER_S.get(device.type, float("inf"))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for each shape. A graph break is an error, so that none goes unnoticed."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def keep_freed_memory() -> None:
    """Have glibc reuse activation buffers: faulting fresh pages in costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**26)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
