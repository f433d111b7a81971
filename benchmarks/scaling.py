"""Time and peak memory against the number of images, with tiny models so that data dominates.

python benchmarks/scaling.py [COUNT ...]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ggl.data.readers.discover import discover

CLASSES = [f"class{index}" for index in range(10)]
COUNTS = [int(count) for count in sys.argv[1:]] or [5_000, 50_000]


def make_inputs(root):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import tiny

    tiny.ddpm(root / "prior")
    tiny.vit(root / "vit")
    for count in COUNTS:
        tiny.class_folders(root / str(count), count // len(CLASSES), classes=CLASSES)


def measure(count, command):
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "ggl", *command.split()], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, name = time.perf_counter() - started, command.split()[0]
    print(
        f"{name}, {count:,} images: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB", flush=True
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        maker = multiprocessing.Process(target=make_inputs, args=(root,))  # keeps us small
        maker.start()
        maker.join()
        for count in COUNTS:
            started = time.perf_counter()
            discover(root / str(count))
            print(f"listing {count:,} images: {time.perf_counter() - started:.2f} s")
            models = f"--prior {root}/prior --classifier probe:{root}/vit"
            run = root / f"run{count}"
            measure(count, f"train-sft --data {root}/{count} {models} --updates 20 --out {run}")
            measure(count, f"evaluate {run} --no-base --out {run}/results")
