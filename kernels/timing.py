"""Time each kernel against eager PyTorch and torch.compile, forward and with the backward pass.

On the CPU this only rehearses, on tiny inputs under Triton's interpreter: the times mean nothing.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from bench import compiled, read_flags, save
from cases import Case, Norm, Problem
from torch import bfloat16

CASES = [
    Norm((1, 128, 512, 512), bfloat16, frozen=True),  # the decoder's largest
    Norm((2, 320, 64, 64), bfloat16, frozen=True),  # the UNet's
    Norm((2, 960, 64, 64), bfloat16, frozen=True),
    Norm((2, 1280, 16, 16), bfloat16, frozen=True),
    Norm((64, 128, 32, 32), bfloat16, frozen=True),  # the CIFAR prior's
]
REHEARSAL = [Norm((1, 4, 3, 3), groups=2, frozen=True)]
PERCENTILES = (10, 50, 90)
CALLS = 100


def wall_times(work: Callable[[], object], calls: int, wait: Callable[[], None]) -> list[float]:
    """Milliseconds from a call to the end of its work, with Python and launches included."""
    times = []
    for _ in range(calls):
        wait()
        started = time.perf_counter()
        work()
        wait()
        times.append(1000 * (time.perf_counter() - started))
    return times


def measure(work: Callable[[], object], device: str) -> dict[str, list[float]]:
    if device == "cpu":
        work()
        clocks = {"wall_ms": wall_times(work, 2, lambda: None)}
    else:
        from triton.testing import do_bench

        # do_bench warms up, then times with CUDA events, and empties the L2 cache between calls.
        clocks = {"gpu_ms": do_bench(work, return_mode="all")}
        clocks["wall_ms"] = wall_times(work, CALLS, torch.cuda.synchronize)
    quantiles = torch.tensor(PERCENTILES) / 100
    return {name: torch.tensor(ms).quantile(quantiles).tolist() for name, ms in clocks.items()}


def passes(problem: Problem) -> dict[str, Callable[[], object]]:
    def tracked() -> list[torch.Tensor]:
        return [output for output in problem.run().values() if output.requires_grad]

    leaves, weights = list(problem.leaves.values()), [torch.randn_like(y) for y in tracked()]
    return {
        "forward": torch.no_grad()(problem.run),
        "both": lambda: torch.autograd.grad(tracked(), leaves, weights),
    }


def time_case(case: Case, device: str) -> Iterator[dict[str, Any]]:
    """The product may be compiled or not, so each version is timed both ways."""
    for fused in (False, True):
        problem = case.problem(fused, device)
        for mode in ("eager", "compiled"):
            run = compiled(problem.run, device) if mode == "compiled" else problem.run
            for name, work in passes(problem._replace(run=run)).items():
                row = {"version": "triton" if fused else "plain", "mode": mode, "pass": name}
                yield {"case": str(case), **row, **measure(work, device)}


if __name__ == "__main__":
    flags, rows = read_flags(__doc__), []
    print(f"milliseconds, at percentiles {PERCENTILES}")
    for case in REHEARSAL if flags.device == "cpu" else CASES:
        print(case)
        for row in time_case(case, flags.device):
            clocks = [f"{k} " + " ".join(f"{ms:8.3f}" for ms in row[k]) for k in row if "_ms" in k]
            print(f"  {row['version']:7}{row['mode']:9}{row['pass']:8}", *clocks, flush=True)
            rows.append(row | {"percentiles": PERCENTILES})
        save(flags, rows)  # after each case, in case time runs out
