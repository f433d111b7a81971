"""Ablate the RL default on validation data, one change at a time, from rewards alone.

python benchmarks/rl_ablations.py --data CIFAR10 --out DIR [NAME ...]
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from ggl.config import RlOptions
from ggl.runtime import runs
from ggl.training import ppo, subspace
from ggl.training.launch import read_options, train

COMMON = "--classifier cifar10-c --degrade blur contrast --pixel-weight 0 --updates 24 --resume"
COMMON += " --validations 1 --validation-size 160 --policy always --compile off"


def random_directions(edited, originals):
    lengths = DIRECTIONS(edited, originals).std((2, 3, 4), keepdim=True)
    return lengths * torch.randn(*lengths.shape[:2], *edited.shape[1:])


def unpaired(space, group, noise):
    return space.std * torch.stack([noise(space.std) for _ in range(group)])


def against_the_batch(rewards, among):
    return (rewards - among.mean()) / (among.std() + 1e-8)


def only_the_tone(options, parameter):
    return RATE_FOR(options, parameter) * parameter.startswith("tone.")


DIRECTIONS, RATE_FOR = subspace.directions, RlOptions.rate_for
VARIANTS = {
    "default": ("", []),
    "group 2": ("--group 2", []),
    "advantages across the batch": ("", [(ppo, "standardised", against_the_batch)]),
    "no opposite pairs": ("", [(subspace.Subspace, "moves", unpaired)]),
    "logit reward": ("--reward logit", []),
    "KL anchor": ("--kl-weight 0.01", []),
    "random directions": ("", [(subspace, "directions", random_directions)]),
    "no overflow loss": ("", [(ppo, "OVERFLOW_WEIGHT", 0.0)]),
    "no tone": ("--no-tone", []),
    "frozen LoRA": ("", [(RlOptions, "rate_for", only_the_tone)]),
    "pixel noise, no group": ("--group 1 --exploration 0.1", []),
    "untuned": ("--updates 1 --lr 1e-12", []),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIANTS))
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.names:
        flags, patches = VARIANTS[name]
        folder = arguments.out / name.replace(" ", "-").replace(",", "")
        words = [*f"{COMMON} {flags}".split(), "--data", arguments.data, "--out", str(folder)]
        torch.manual_seed(0)
        with ExitStack() as stack:
            for target in patches:
                stack.enter_context(patch.object(*target))
            train(read_options(RlOptions, words))
        print("RESULT", name, json.loads((folder / runs.METRICS).read_text().splitlines()[-1]))
