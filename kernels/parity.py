"""Compare each kernel's outputs and gradients with its plain definition's, at awkward shapes.

On the CPU the kernels run under Triton's interpreter, and the full-size cases are left out.
"""

import sys
from typing import Any
from unittest.mock import patch

import torch
from bench import compiled, read_flags, save
from cases import Case, Norm, Problem, randn
from torch import Tensor, bfloat16, contiguous_format, float16, float32

# Of the largest error over the largest value. The half types' are a little over one rounding.
TOLERANCES = {float32: 1e-4, float16: 1e-3, bfloat16: 1e-2}

COMPILED = [Norm((2, 20, 3, 5), groups=2)]
AWKWARD = [
    Norm((2, 70, 9, 15), groups=7),  # 10 channels a group; ragged tiles in both directions
    Norm((1, 90, 7, 11), bfloat16, groups=3),
    Norm((1, 160, 5, 3), float16, groups=2, frozen=True),
    Norm((3, 6, 1, 1), groups=2),
    Norm((2, 3, 13, 5), layout=contiguous_format, groups=3),
    Norm((1, 8, 17, 19), groups=2, mean=300.0),  # a sum of squares is 1% out here
    Norm((1, 8, 9, 9), float16, groups=2, spread=1000.0),  # and overflows here
    Norm((1, 8, 9, 9), groups=2, spread=1e-3),  # eps matters
]
# With so few programs, a small image takes the paths of a large one: spans of several tiles,
# and merges of several rounds.
CROWDED = [Norm((2, 6, 25, 28), groups=2)]
FULL_SIZE = [
    Norm((1, 128, 512, 512), bfloat16),
    Norm((1, 128, 512, 512), mean=100.0),
    Norm((1, 256, 333, 217), float16, frozen=True),
    Norm((2, 320, 64, 64), bfloat16),
    Norm((2, 960, 64, 64), bfloat16),
    Norm((2, 2560, 8, 8), bfloat16),
]


def results(problem: Problem) -> dict[str, Tensor]:
    """The outputs, and the gradients of a fixed random sum of them."""
    outputs = problem.run()
    tracked = [output for output in outputs.values() if output.requires_grad]
    # Every dtype holds these weights exactly.
    weights = [randn(y.shape, 3).mul(16).round().to(y) / 256 for y in tracked]
    leaves = list(problem.leaves.values())
    gradients = torch.autograd.grad(tracked, leaves, weights, materialize_grads=True)
    return outputs | {f"d/d {name}": g for name, g in zip(problem.leaves, gradients, strict=True)}


def error(ours: Tensor, reference: Tensor) -> float:
    assert ours.shape == reference.shape
    gap = (ours - reference).detach().abs().max().nan_to_num(torch.inf)
    return min(1e9, float(gap) / (float(reference.detach().abs().max()) or 1))


def check(case: Case, device: str, mode: str) -> dict[str, Any]:
    problem = case.problem(fused=True, device=device)
    if mode == "compiled":
        problem = problem._replace(run=compiled(problem.run, device))
    ours, reference = results(problem), results(case.problem(False, device, exact=True))
    errors = {name: error(ours[name], reference[name]) for name in reference}
    agrees = all(errors[name] <= TOLERANCES[ours[name].dtype] for name in errors)
    print(
        f"{'ok' if agrees else 'WRONG':5} {max(errors.values()):.1e}  {mode:8} {case}", flush=True
    )
    return {"case": str(case), "mode": mode, "agrees": agrees, "errors": errors}


def check_all(device: str) -> list[dict[str, Any]]:
    rows = [check(case, device, "eager") for case in AWKWARD + FULL_SIZE * (device != "cpu")]
    with patch.multiple("ggl.ops.group_norm_triton", _PROGRAMS=4, _MERGE_ELEMENTS=8):
        rows += [check(case, device, "crowded") for case in CROWDED]
    return rows + [check(case, device, "compiled") for case in COMPILED]


if __name__ == "__main__":
    flags = read_flags(__doc__)
    rows = check_all(flags.device)
    save(flags, rows)
    sys.exit(not all(row["agrees"] for row in rows))
