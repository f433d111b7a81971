"""SIGKILL both trainers at random moments, resume, and compare with an uninterrupted run.

python benchmarks/kills.py [--kills 20]
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

import ggl.training.train  # noqa: F401
from ggl.cli import main

FORK = multiprocessing.get_context("fork")  # so that no restart pays for importing torch


def launch(arguments):
    def quietly():
        with tempfile.TemporaryFile("w") as sys.stdout:
            sys.exit(main([*arguments, "--resume"]))

    process = FORK.Process(target=quietly)
    process.start()
    return process


def finish(arguments):
    process = launch(arguments)
    process.join()
    assert process.exitcode == 0


def survives(arguments, root, kills, draws):
    started = time.perf_counter()
    finish([*arguments, "--out", f"{root}/whole"])
    seconds, cut, reached = time.perf_counter() - started, [*arguments, "--out", f"{root}/cut"], []
    for _ in range(kills):
        process = launch(cut)
        time.sleep(draws.uniform(0, min(0.3, 1.4 / kills) * seconds))
        process.kill()
        process.join()
        assert process.exitcode == -9, "the run ended before the kill"
        log = root / "cut/metrics.jsonl"
        reached.append(log.read_text().count("images_per_second") if log.exists() else 0)
    finish(cut)
    print(f"{arguments[0]}: killed after updates {reached}")
    names = ("adapter.safetensors", "last.safetensors")
    return all((root / "whole" / n).read_bytes() == (root / "cut" / n).read_bytes() for n in names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--updates", type=int, default=200)
    arguments, draws = parser.parse_args(), random.Random(0)
    kills = arguments.kills
    torch.set_num_threads(1)  # a thread pool doesn't survive a fork
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        data = tiny.class_folders(root / "data", 20)
        flags = f"""--data {data} --prior {tiny.ddpm(root / "prior")}
            --classifier probe:{tiny.vit(root / "vit")} --degrade all --batch 4 --rank 2
            --device cpu --updates {arguments.updates} --validations 10 --checkpoint-minutes 0"""
        for command in ("train-sft", "train-rl"):
            assert survives([command, *flags.split()], root / command, kills // 2, draws)
            print(f"{command}: the adapters are identical, byte for byte")
