"""Choose the device, the precision and how many images a pass can take."""

import ctypes
import math
import platform
import sys
from typing import NamedTuple

import torch

from ggl.runtime import distributed
from ggl.runtime.compiling import Compiler
from ggl.runtime.errors import UserError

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


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    compiler: Compiler


def set_up(device: str, precision: str, compile: str = "off", training: bool = False) -> Hardware:
    """How every command starts."""
    chosen = pick_device(device)
    keep_freed_memory()
    return Hardware(chosen, pick_dtype(chosen, precision, training), Compiler(compile, chosen))


def micro_batch_for(device: torch.device, size: int, training: bool) -> int:
    """Images a pass: enough to keep the device busy, few enough to fit a small one."""
    pixels = 2**15
    if device.type == "cuda":  # about 8 GiB for each 512 px image, in powers of two
        gib = torch.cuda.get_device_properties(device).total_memory / 2**30
        pixels *= 2 ** int(math.log2(max(1, gib)))
    return max(1, pixels * (1 if training else 2) // size**2)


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
