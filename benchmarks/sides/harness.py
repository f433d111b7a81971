"""What every side does: check, warm up, time. It imports no ggl, whose needs the peers lack."""

import fcntl
import json
import resource
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

job = SimpleNamespace(**json.loads(sys.argv[1]))
folder, device, dtype = Path(job.folder), torch.device(job.device), getattr(torch, job.dtype)
TOLERANCE = 1e-3  # of the error's length over the result's, in fp32
torch.backends.cudnn.allow_tf32 = False  # or fp32 on a GPU would not be fp32


def images(size):
    source = torch.Generator().manual_seed(0)
    return torch.rand(job.batch, 3, size, size, generator=source).to(device)


def labels():
    return torch.arange(job.batch, device=device) % 2


def strength():
    """A quarter of a step short, so that rounding and truncating agree on the count."""
    return (job.steps - 0.25) / job.grid


def lora_factors():
    prior = "cifar" if job.kind.startswith("cifar") else "sd15"
    return load_file(folder / f"{prior}-lora.safetensors")


def watch_gradient(optimiser, factors):
    """A list that gets the gradient's direction at each step, with `factors` in order of name."""
    seen = []

    def record(*_):
        flat = torch.cat([factors[name].grad.flatten().float() for name in sorted(factors)])
        seen[:] = [flat / flat.norm()]

    optimiser.register_step_pre_hook(record)
    return seen


def _seconds(work):
    started = time.perf_counter()
    work(job.size).flatten()[0].item()
    return time.perf_counter() - started


def run(work, compile_it=None):
    """`work(size)` returns its output or its gradient."""
    checked, disagreement = work(job.check_size).detach().float().cpu().contiguous(), None
    if job.side == "ours":
        save_file({"result": checked}, job.reference)
    elif dtype == torch.float32 and not hasattr(job, "ours"):
        ours = load_file(job.reference)["result"]
        disagreement = float((checked - ours).norm() / ours.norm())
        assert disagreement < TOLERANCE, f"{job.side} differs from ours by {disagreement:.1e}"
    if not job.repeats:
        Path(sys.argv[2]).write_text(json.dumps({"disagreement": disagreement}))
        return
    if job.compiles:
        compile_it()
    # The check has warmed an eager CPU up. A compiler or a GPU has to meet the real shapes.
    first = _seconds(work) if job.compiles or device.type != "cpu" else 0
    fcntl.flock(int(sys.argv[3]), fcntl.LOCK_EX)  # waits until every other side is still
    print("timing", job.side, job.kind, flush=True)
    seconds = statistics.median(_seconds(work) for _ in range(job.repeats))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)
    peak = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak
    result = {"seconds": seconds, "peak_mb": peak / 2**20, "timed_runs": job.repeats}
    result |= {"compile_s": first - seconds if job.compiles else 0, "disagreement": disagreement}
    print("timed", job.side, job.kind, result, flush=True)
    Path(sys.argv[2]).write_text(json.dumps(result))
