"""Choose the device, the precision and how many images a pass can take."""

import ctypes
import gc
import math
import platform
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from ggl.runtime import distributed
from ggl.runtime.compiling import Compiler
from ggl.runtime.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        if str(name) == "cuda" and distributed.world_size() > 1:
            torch.cuda.set_device(distributed.local_rank())
        return torch.ones(1, device=name).device  # zeros would need no kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        if "no kernel image" in str(error):
            raise UserError(
                f"torch {torch.__version__} has no kernels for this graphics card; install a build "
                "that has, from pytorch.org (an older CUDA for an old card), or pass --device cpu"
            ) from error
        raise UserError(f"device {name} is not available; try --device auto or cpu") from error


def pick_dtype(
    device: torch.device, precision: str = "auto", training: bool = False
) -> torch.dtype:
    """Half precision where it is fast. Only CUDA trains in fp16, with a scaled loss."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cpu":
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.bfloat16 if fast else torch.float32
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.float32 if training else torch.float16


def upload(x: Tensor, device: torch.device) -> Tensor:
    """From the host. A plain copy would first wait for all the work that a GPU has queued."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    compiler: Compiler


def set_up(device: str, precision: str, compile: str = "off", training: bool = False) -> Hardware:
    """How every command starts."""
    chosen = pick_device(device)
    keep_freed_memory()
    dtype = pick_dtype(chosen, precision, training)
    return Hardware(chosen, dtype, Compiler(compile, chosen, training))


def micro_batch_for(device: torch.device, size: int, training: bool) -> int:
    """Images a pass: enough to keep the device busy, few enough to fit a small one."""
    pixels = 2**15
    if device.type == "cuda":  # about 8 GiB for each 512 px image, in powers of two
        gib = torch.cuda.get_device_properties(device).total_memory / 2**30
        pixels *= 2 ** int(math.log2(max(1, gib)))
    return max(1, pixels * (1 if training else 2) // size**2)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began or, on CUDA, since `forget_peak`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def forget_peak(device: torch.device) -> None:
    gc.collect()  # an editor's bound methods keep it in a cycle
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def keep_freed_memory() -> None:
    """Have glibc reuse activation buffers: faulting fresh pages in costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**26)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
