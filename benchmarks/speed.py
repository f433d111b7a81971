"""Time ggl and its peers on the same work, with the same weights, precision and batch.

Each side runs in a process of its own. It first does the work on small images, and stops unless
its outputs or gradients agree with ours. Finished sides are kept in --work, so a run resumes.
A side is timed only while no other with that --work is running.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import speed_setup
import torch

from ggl.cli import HUGE_PAGES
from ggl.runtime import devices
from ggl.runtime.console import aligned
from ggl.runtime.files import write_json

HERE = Path(__file__).parent
PROMPT = "De-camouflage the animal"


def works(flags):
    """Each piece of work, and its peers. `steps` are taken from the end of a `grid`."""
    sd = {"size": flags.size, "check_size": min(128, flags.size), "batch": 1}
    sd |= {"prompt": "", "guidance": 1.0}
    sft = sd | {"grid": 10, "steps": 4, "eta": 0.0}
    rl = sd | {"kind": "rl", "grid": 50, "steps": flags.rl_steps, "eta": 1.0, "batch": 2}
    guided = {"prompt": PROMPT, "guidance": 7.0}
    long_edit = rl | guided | {"kind": "edit", "steps": 20, "batch": 1, "check_size": 64}
    cifar = {"size": 32, "check_size": 32, "batch": 16, "repeats": 5}
    return {
        "CIFAR prior, forward": (cifar | {"kind": "cifar_forward"}, ["plain", "tuned"]),
        "CIFAR prior, training step": (cifar | {"kind": "cifar_step"}, ["plain", "tuned"]),
        "paper edit": (sft | {"kind": "edit"}, ["plain", "tuned"]),
        "paper SFT update": (sft | {"kind": "sft"}, ["plain", "tuned"]),
        "paper RL round, empty prompt": (rl, ["imageddpo"]),
        "paper RL round, guided": (rl | guided, ["imageddpo"]),
        "restore edit / 20-step guided edit (different work)": (
            long_edit | {"ours": "restore"},
            ["plain"],
        ),
    }


def measure(side, work, flags):
    job = {"repeats": flags.repeats, "dtype": flags.dtype, "side": side, "folder": str(flags.work)}
    job |= {"device": str(flags.device), "cifar": flags.cifar}
    stem = speed_setup.stem(job | work | {"side": None})
    job |= {"compiles": {"tuned": not flags.quick, "ours": flags.compile}.get(side, False)}
    job |= {"reference": str(flags.work / f"{stem}.safetensors"), "seeds": speed_setup.SEEDS}
    job |= work
    result = flags.work / f"{speed_setup.stem(job)}.json"
    if not result.exists():
        script = {"ours": "ours.py", "imageddpo": "authors.py"}.get(side, "libraries.py")
        environment = (HUGE_PAGES if side in ("ours", "tuned") else {}) | dict(os.environ)
        if side == "imageddpo":
            environment["PYTHONPATH"] = str(speed_setup.authors_packages(flags.work))
        command = [sys.executable, HERE / "sides" / script, json.dumps(job), result]
        with speed_setup.turn(flags.work, fcntl.LOCK_SH) as lock:
            subprocess.run([*command, str(lock)], env=environment, check=True, pass_fds=[lock])
    return json.loads(result.read_text())


def rows_for(name, work, peers, flags):
    def each(sides, work):
        with ThreadPoolExecutor(len(sides) if flags.together else 1) as pool:
            return list(pool.map(lambda side: measure(side, work, flags), sides))

    # In half precision the peers draw other noise, so the sides are compared in fp32 first.
    check = {"dtype": "float32", "size": work["check_size"], "repeats": 0, "compiles": False}
    check = work if flags.dtype == "float32" else work | check
    measure("ours", check, flags)
    errors = [result["disagreement"] for result in each(peers, check)]
    ours, *others = each(["ours", *peers], work)
    rate = speed_setup.matrix_rate(flags.work, flags.device, flags.dtype)
    for peer, theirs, error in zip(peers, others, errors, strict=True):
        label = "channels-last" if peer == "tuned" and flags.quick else peer
        yield {
            "name": f"{name}, against {label}",
            "ours_s": ours["seconds"],
            "peer_s": theirs["seconds"],
            "ratio": theirs["seconds"] / ours["seconds"],
            "peak_mb": ours["peak_mb"],
            "peer_peak_mb": theirs["peak_mb"],
            "compile_s": ours["compile_s"],
            "peer_compile_s": theirs["compile_s"],
            "matrix_share": speed_setup.arithmetic(work, flags) / ours["seconds"] / rate,
            "matrix_gflops": rate / 1e9,
            "disagreement": error,
            "timed_runs": ours["timed_runs"],
            "work": work | {"device": str(flags.device), "dtype": flags.dtype},
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the rows")
    parser.add_argument("--quick", action="store_true", help="256 px, 2 RL steps, no compiling")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names to run")
    parser.add_argument("--size", type=int, help="512")
    parser.add_argument("--rl-steps", type=int, help="20")
    parser.add_argument("--repeats", type=int, help="3")
    parser.add_argument("--compile", action="store_true", help="compile our side too")
    parser.add_argument("--together", action="store_true", help="load and compile all at once")
    parser.add_argument("--device", default="auto", type=devices.pick_device)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--formats", type=Path, help="real configs; by default, built-in shapes")
    parser.add_argument("--offline", action="store_true", help="random CIFAR prior; no imageddpo")
    parser.add_argument("--work", type=Path, help="5 GB; by default a temporary folder")
    flags = parser.parse_args()
    usual = {"size": (512, 256), "rl_steps": (20, 2), "repeats": (3, 1)}
    vars(flags).update({k: getattr(flags, k) or pair[flags.quick] for k, pair in usual.items()})
    dtype = devices.pick_dtype(flags.device, flags.precision, training=True)
    dtype = torch.float32 if dtype == torch.float16 else dtype  # the peers don't scale their losses
    flags.dtype, rows = str(dtype).removeprefix("torch."), []
    with tempfile.TemporaryDirectory() as scratch:
        flags.work = (flags.work or Path(scratch)).resolve()
        flags.cifar = speed_setup.make_models(flags.work, flags.formats, flags.offline)
        has_authors = not flags.offline or (flags.work / "authors").exists()
        chosen = [
            (name, work, present, flags)
            for name, (work, peers) in works(flags).items()
            if any(part in name for part in flags.only)
            if (present := [peer for peer in peers if has_authors or peer != "imageddpo"])
        ]
        with ThreadPoolExecutor(len(chosen) if flags.together else 1) as pool:
            for found in pool.map(lambda each: list(rows_for(*each)), chosen):
                rows += found
                if flags.json:
                    write_json(flags.json, rows)
    columns = ["ours_s", "peer_s", "ratio", "peak_mb", "peer_peak_mb", "matrix_share"]
    lines = [[row["name"], *(f"{row[column]:.2f}" for column in columns)] for row in rows]
    print(aligned([["", *columns], *lines]))


if __name__ == "__main__":
    main()
