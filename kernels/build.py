"""Compile every kernel for an H100 (sm_90), with the arguments of a real call. Needs no GPU."""

from unittest.mock import patch

import torch
import triton
from cases import Norm
from parity import results
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

CASES = [
    Norm((1, 320, 8, 8), torch.bfloat16),
]


def build(kernel, *arguments, grid, warmup, num_warps=4, **named):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    fixed = {p.name for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {k: "constexpr" if k in fixed else mangle_type(values[k]) for k in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {name: values[name] for name in fixed})
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    print(kernel.__name__, len(built.asm["cubin"]), "bytes")


if __name__ == "__main__":
    with patch.object(JITFunction, "run", build):
        for case in CASES:
            results(case.problem(fused=True, device="cpu"))
