"""The diffusion lab's results, on MNIST's test set and with a judge trained on its training set.

python benchmarks/lab.py MNIST [--prior mnist] [--denoiser RUN] [--seed 0]
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import ggl
from ggl.data.dataset import Dataset
from ggl.data.filters import blurred
from ggl.data.loader import Loader
from ggl.data.readers.discover import discover
from ggl.diffusion.illusions import VIEWS
from ggl.lab.denoising import BLURS, psnr

PAIRS = [("6", "9"), ("2", "7"), ("3", "8"), ("4", "6"), ("0", "8")]  # chosen before measuring


def load(listing, split):
    items = listing.splits[split]
    data, places = Dataset(items, [0] * len(items), 28), {str(d): d for d in range(10)}
    batch = Loader(data, 28, places, torch.device("cpu"))(range(len(items)))
    return batch.images[:, :1].contiguous(), batch.labels


def judge(listing, saved):
    """A small CNN, which meets a fifth of its images blurred, so that it can read from afar."""
    torch.manual_seed(0)
    blocks = [
        (nn.Conv2d(a, b, 5, 2, 2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 16), (16, 48))
    ]
    head = nn.Flatten(), nn.Linear(48 * 49, 128), nn.ReLU(), nn.Linear(128, 10)
    network = nn.Sequential(*blocks[0], *blocks[1], *head)
    if not saved.exists():
        images, labels = load(listing, "train")
        batches = torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128)
        optimiser = torch.optim.AdamW(network.parameters())
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, len(batches))
        for rows in batches:
            x = torch.cat([blurred(images[rows[:25]], 2), images[rows[25:]]])
            F.cross_entropy(network(x), labels[rows]).backward()
            optimiser.step(), rates.step(), optimiser.zero_grad()
        save_file(network.state_dict(), saved)
    network.load_state_dict(load_file(saved))
    network.eval().requires_grad_(False)
    return lambda x: torch.cat([network(part[:, :1]).argmax(1) for part in x.split(500)])


def percent(hits):
    return f"{100 * hits.float().mean():.1f}% (n = {len(hits):,})"


def digits(lab, read, each):
    asked, started = torch.arange(25 * each) % 10, time.perf_counter()
    drawn = lab.generate([str(digit) for digit in asked.tolist()])
    print(
        f"class asked for: {percent(read(drawn) == asked)}; {time.perf_counter() - started:.0f} s"
    )
    print(f"spread within a class: {spread(drawn, asked):.3f}")


def spread(images, labels):
    return float(torch.stack([images[labels == d].var(0).mean() for d in range(10)]).mean().sqrt())


def illusions(name, draw, second_look, read):
    hits = []
    for first, second in PAIRS:
        images = draw(first, second)
        hits.append((read(images) == int(first)) & (read(second_look(images)) == int(second)))
        print(f"  {first} and {second}: {percent(hits[-1])}", flush=True)
    print(f"{name}: {percent(torch.cat(hits))}")


def anagrams(lab, read, each, view):
    def draw(upright, turned):
        return lab.anagram(upright, turned, view, each)

    illusions(f"anagrams, {view}", draw, VIEWS[view].show, read)


def hybrids(lab, read, each):
    def draw(near, far):
        return lab.hybrid(far, near, count=each)

    illusions("hybrids", draw, lab.from_afar, read)


def denoising(run, clean):
    denoiser, noise = ggl.load_denoiser(run, "cpu"), torch.randn(clean.shape)
    noisy = clean + 0.5 * noise
    blur, width = max((psnr(blurred(noisy, sigma), clean), sigma) for sigma in BLURS)
    ours = psnr(torch.cat([denoiser(part) for part in noisy.split(50)]), clean)
    print(
        f"sigma 0.5, n = {len(clean):,}: denoiser {ours:.2f} dB; blur of {width} px {blur:.2f} dB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--prior", default="mnist")
    parser.add_argument("--denoiser")
    parser.add_argument("--each", type=int, default=40, help="illusions a pair of digits")
    parser.add_argument("--steps", type=int, default=ggl.Lab.steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judge", type=Path, default=Path("runs/judge.safetensors"))
    parser.add_argument("--only", nargs="*", default=["digits", "rotate180", "flip", "hybrids"])
    flags = parser.parse_args()
    flags.judge.parent.mkdir(exist_ok=True)
    listing = discover(flags.mnist)
    read, (images, labels) = judge(listing, flags.judge), load(listing, "test")
    lab = ggl.Lab(ggl.load_prior(flags.prior, "cpu"), flags.steps, seed=flags.seed)
    print(f"judge: {percent(read(images) == labels)}; real spread: {spread(images, labels):.3f}")
    print(f"judge, from afar: {percent(read(lab.from_afar(images)) == labels)}", flush=True)
    for part in flags.only:
        if part in VIEWS:
            anagrams(lab, read, flags.each, part)
        else:
            {"digits": digits, "hybrids": hybrids}[part](lab, read, flags.each)
    if flags.denoiser:
        denoising(flags.denoiser, images)
