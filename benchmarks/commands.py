"""Time whole commands, from start to exit, on small and large inputs.

python benchmarks/commands.py [NAME ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from ggl.config import SAMPLE

ROOT = Path(__file__).resolve().parents[1]
LOAD = "import ggl, PIL.Image as I; ggl.load('cifar10-c')(I.open('small/0.png'))"
TRAIN = "--classifier cifar10-c --updates 2 --validation-size 16 --validations 1"
COMMANDS = {
    "help": "-m ggl --help",
    "help of a script": f"{ROOT}/train_rl.py --help",
    "mistake in a flag": f"{ROOT}/train_sft.py --lr fast",
    "mistake in the data": "-m ggl train-sft --data small",
    "mistake in a run": f"{ROOT}/evaluate.py nowhere",
    "edit 1": "-m ggl edit cifar10-c small/0.png --out a",
    "edit 1 from Python": ["-c", LOAD],
    "edit 200": "-m ggl edit cifar10-c small --out b",
    "edit 12 megapixels": "-m ggl edit cifar10-c large.jpg --out c",
    "photos, 1 at 224 px": "-m ggl edit photos medium/0.png --out g",
    "photos, 11 at 224 px": "-m ggl edit photos medium --out h",
    "photos, 1 megapixel": "-m ggl edit photos mega.jpg --out i",
    "photos, 12 megapixels": "-m ggl edit photos large.jpg --out j",
    "predict 1": "-m ggl predict cifar10-c small/0.png",
    "predict 200": "-m ggl predict cifar10-c small",
    "predict 12 megapixels": "-m ggl predict cifar10-c large.jpg",
    "export": "-m ggl export cifar10-c --out d",
    "sample 1": "-m ggl sample mnist --prompt 7 --count 1 --out e",
    "sample 100": "-m ggl sample mnist --prompt 7 --count 100 --out f",
    "evaluate 20": f"{ROOT}/evaluate.py cifar10-c --limit 20 --no-base",
    "train-sft, 2 updates": f"{ROOT}/train_sft.py {TRAIN}",
    "train-rl, 2 updates": f"-m ggl train-rl {TRAIN}",
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.mkdir("small")
        for index, pixels in enumerate(np.load(SAMPLE)["images"][:200]):
            Image.fromarray(pixels).save(f"small/{index}.png")
        grain = np.random.default_rng(0).integers(256, size=(750, 1000, 3), dtype=np.uint8)
        Image.fromarray(grain).resize((4000, 3000)).save("large.jpg")
        Image.fromarray(grain).resize((1155, 866)).save("mega.jpg")
        os.mkdir("medium")
        for index in range(11):
            Image.fromarray(grain[:224, index : index + 224]).save(f"medium/{index}.png")
        for name in (n for n in COMMANDS if any(part in n for part in sys.argv[1:] or [""])):
            words = COMMANDS[name].split() if isinstance(COMMANDS[name], str) else COMMANDS[name]
            started, quiet = time.perf_counter(), subprocess.DEVNULL
            process = subprocess.Popen([sys.executable, *words], stdout=quiet, stderr=quiet)
            _, status, usage = os.wait4(process.pid, 0)
            assert os.waitstatus_to_exitcode(status) == 2 * ("mistake" in name), name
            seconds = time.perf_counter() - started
            print(f"{name:24} {seconds:6.2f} s {usage.ru_maxrss / 1024:6.0f} MiB", flush=True)
        os.chdir(ROOT)
