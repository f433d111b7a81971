"""What each change to the paper's PPO is worth, on validation digits under haze.

python benchmarks/ppo.py MNIST OUT [--only VARIANT ...] [FLAGS OF train-rl]
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from ggl.cli.flags import read_config
from ggl.config import RlConfig
from ggl.diffusion.schedule import Gaussian
from ggl.runtime.runs import read_metrics
from ggl.training.train import train

REFERENCE = """--recipe paper --prior mnist --classifier probe:timm/resnet18.a1_in1k@32
    --degrade haze --no-augment --steps 10 --targets wide --lr 1e-3 --reward log-prob --batch 64
    --updates 200 --validation-size 1000 --validations 1"""
VARIANTS = {
    "untuned": "--updates 1 --lr 1e-12",
    "every-step": "",
    "weighed": "",
    "min-std": "--min-std 0.02",
    "rollouts": "--min-std 0.02 --rollouts 8 --batch 8",
}


def weighed_by_noise(gaussian, x, log_prob=Gaussian.log_prob):
    """A step's gradient grows as 1 / std, which this undoes."""
    return gaussian.std.mean() * log_prob(gaussian, x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments, others = parser.parse_known_args()
    for name in arguments.only:
        flags = [*REFERENCE.split(), *others, *VARIANTS[name].split(), "--data", arguments.data]
        config = read_config(RlConfig, [*flags, "--out", str(arguments.out / name)])
        with (
            patch.object(Gaussian, "log_prob", weighed_by_noise)
            if name == "weighed"
            else nullcontext()
        ):
            last = read_metrics(train(config))[-1]
        print(f"RESULT {name}: {last['validation_accuracy']:.1f}%, in {last['seconds']:.0f} s")
