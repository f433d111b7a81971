"""Images a second that training can decode, augment and degrade, with no model to wait for.

python benchmarks/feeding.py [--side PIXELS] [--workers N]

Each JPEG is decoded once, as in a set that is too large to keep.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ggl.config import DamageOptions, DataOptions
from ggl.data.loader import Loader
from ggl.data.readers.discover import read_data
from ggl.training.anchors import PHOTOS
from ggl.training.batches import Batches, checked_sets
from ggl.training.feeding import feed, from_workers

BATCH = 8


def write_photos(folder, side, count):
    """Grainy, so that they are as hard to decode as a camera's."""
    with Image.open(PHOTOS) as sheet:
        scene = np.asarray(sheet.resize((side, side * 2 // 3)))
    grain = np.random.default_rng(0).normal(0, 6, scene.shape)
    photo = Image.fromarray((scene + grain).clip(0, 255).astype(np.uint8))
    for index in range(count):
        path = folder / f"class-{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        photo.rotate(360 * index / count).save(path, quality=90)


def images_a_second(data, size, degrade, workers):
    positions = {item.label: 0 for item in data.items}
    loader = Loader(data, size, positions, torch.device("cpu"))
    batches = Batches(loader, BATCH, 0, DamageOptions(degrade), augment=True)
    started = time.perf_counter()
    with closing(from_workers(batches, 0, workers) if workers else feed(batches, 0)) as source:
        count = sum(len(batch.ids) for batch in islice(source, len(data) // BATCH))
        return count / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=3000)
    parser.add_argument("--count", type=int, default=144)
    parser.add_argument("--workers", type=int, default=os.process_cpu_count())
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch), flags.side, flags.count)
        options = DataOptions(Path(scratch), group_copies=False)
        train = checked_sets(read_data(options), 1, options).train
        for name, job in {
            "the paper's recipe, 512 px, threads": (512, (), 0),
            "--degrade all, 224 px, threads": (224, ("all",), 0),
            "--degrade all, 224 px, processes": (224, ("all",), flags.workers),
        }.items():
            print(f"RESULT {name}: {images_a_second(train, *job):.1f} images a second")
