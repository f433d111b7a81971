"""Copy a run's prior into the package, or its adapter, in half precision and without its paths.

python scripts/ship.py RUN NAME
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from ggl.glasses.file import read_glasses
from ggl.runtime.hub import ASSETS, PRIOR_FILE

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("name")
    arguments = parser.parse_args()
    if Path(arguments.run, PRIOR_FILE).exists():
        path = ASSETS / "priors" / f"{arguments.name}.safetensors"
        shutil.copy(Path(arguments.run, PRIOR_FILE), path)
    else:
        glasses, path = read_glasses(arguments.run), ASSETS / f"{arguments.name}.safetensors"
        lora = {name: tensor.half() for name, tensor in glasses.lora.items()}
        weights = {
            name: tensor.half() if name.startswith("restorer.") else tensor
            for name, tensor in glasses.weights.items()
        }
        training = replace(glasses.training, data=None, class_names=None)
        seen = {name: x for name, x in glasses.seen.items() if name != "sources"}  # no test split
        replace(glasses, lora=lora, weights=weights, training=training, seen=seen).save(path)
    print(f"wrote {path}: {path.stat().st_size / 1e6:.1f} MB")
