"""What code needs in order to be exported or compiled as one graph, for sizes yet unknown."""

from typing import cast

import torch


def is_being_traced() -> bool:
    """A graph can't hold a check on values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_symbolic(*lengths: int) -> bool:
    return any(isinstance(length, torch.SymInt) for length in lengths)


def larger(a: int, b: int) -> int:
    """`max`, without the comparison that would tie a graph to one of its answers."""
    return cast(int, torch.sym_max(a, b)) if is_symbolic(a, b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return cast(int, torch.sym_min(a, b)) if is_symbolic(a, b) else min(a, b)


def ceil_div(a: int, b: int) -> int:
    """ONNX divides integers towards zero, so the numerator is kept from being negative."""
    return (a + b - 1) // b
