"""Rebuild ggl/assets/sample.npz: images drawn from the CIFAR prior, labelled by a model.

    python scripts/make_sample.py cifar10/train.npz

The argument is the labelled data on which the labelling probe is fitted.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import trange

from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.config import SAMPLE, SAMPLE_CLASSIFIER, ClassifierOptions
from ggl.data.dataset import Dataset
from ggl.data.loader import Loader
from ggl.data.readers.discover import discover
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import sample
from ggl.glasses.classifier_choice import choose_classifier
from ggl.priors.loading import load_prior
from ggl.runtime import devices

DRAWN, KEPT, STEPS, BATCH = 2200, 2000, 20, 50


@torch.no_grad()
def draw() -> torch.Tensor:
    prior = load_prior("google/ddpm-cifar10-32")
    times, batches = prior.schedule.times(STEPS), []
    for first in trange(0, DRAWN, BATCH, desc="drawing"):
        noise = Noise(0, range(first, first + BATCH))
        x = noise(torch.empty(BATCH, 3, 32, 32, device=prior.device))
        *_, last = sample(prior.unet, prior.schedule, x, times, 0.0, noise)
        batches.append(prior.codec.decode(last.x_next).clamp(0, 1).mul(255).round().byte().cpu())
    return torch.cat(batches)


@torch.no_grad()
def label(images: torch.Tensor, labelled: Path) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    device, listing = devices.pick_device(), discover(labelled)
    spec, positions = choose_classifier(SAMPLE_CLASSIFIER, listing, ClassifierOptions())
    classifier = load_classifier(spec, device, devices.pick_dtype(device))
    fit_probe(
        classifier, spec, Loader(Dataset.checked(listing.splits["train"]), 32, positions, device)
    )
    logits = torch.cat([classifier(part.to(device)).cpu() for part in images.split(BATCH)])
    confidence, labels = logits.softmax(1).max(1)
    return confidence, labels, [str(name) for name in spec.classes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--drawn", type=Path, default=Path("runs/drawn.npy"), help="a cache")
    arguments = parser.parse_args()
    devices.keep_freed_memory()
    if not arguments.drawn.exists():
        arguments.drawn.parent.mkdir(parents=True, exist_ok=True)
        np.save(arguments.drawn, draw().numpy())
    images = np.load(arguments.drawn)
    confidence, labels, classes = label(torch.from_numpy(images) / 255, arguments.labelled)
    kept = confidence.topk(KEPT).indices.sort().values.numpy()  # drop the least recognisable
    pixels = images[kept].transpose(0, 2, 3, 1).copy()
    np.savez_compressed(SAMPLE, images=pixels, labels=labels.numpy()[kept], classes=classes)
    print(f"wrote {SAMPLE}; images a class: {labels[kept].bincount().tolist()}")


if __name__ == "__main__":
    main()
