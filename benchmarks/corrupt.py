"""Build a test set in ImageNet-C's layout from clean photos, with Michaelis et al.'s package.

In an environment of its own, since it needs an older NumPy:
pip install . imagecorruptions-imaug && python benchmarks/corrupt.py CLEAN OUT

CLEAN has a folder for each class. Each of the 15 corruptions gets its own sample of the photos.
"""

import argparse
import inspect
from pathlib import Path

import numpy as np
from imagecorruptions import corrupt, corruption_dict, get_corruption_names
from PIL import Image, ImageOps

from ggl.runtime.seeds import digest

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--each", type=int, default=100, help="photos for each corruption")
    parser.add_argument("--severity", type=int, default=5)
    flags = parser.parse_args()
    paths = sorted(flags.clean.glob("*/*"))
    flags.out.mkdir(parents=True)
    for name in get_corruption_names():
        np.random.seed(digest(name) % 2**32)
        takes_seed = "seed" in inspect.signature(corruption_dict[name]).parameters
        for index in np.random.permutation(len(paths))[: flags.each]:
            photo = ImageOps.fit(Image.open(paths[index]).convert("RGB"), (224, 224))
            seed = {"seed": int(index)} if takes_seed else {}
            pixels = corrupt(np.array(photo), flags.severity, name, **seed)
            folder = flags.out / name / str(flags.severity) / paths[index].parent.name
            folder.mkdir(parents=True, exist_ok=True)
            # As ImageNet-C was saved.
            Image.fromarray(pixels).save(folder / f"{paths[index].stem}.JPEG", quality=85)
