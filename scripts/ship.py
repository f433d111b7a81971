"""Copy a run's adapter into the package, in half precision and without this machine's paths.

python scripts/ship.py RUN NAME
"""

import argparse
from dataclasses import replace

from ggl.adapter import read_adapter
from ggl.hub import ASSETS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("name")
    arguments = parser.parse_args()
    adapter, path = read_adapter(arguments.run), ASSETS / f"{arguments.name}.safetensors"
    lora = {name: tensor.half() for name, tensor in adapter.lora.items()}
    training = adapter.training | {"data": None, "class_names": None}
    replace(adapter, lora=lora, training=training).save(path)
    print(f"wrote {path}: {path.stat().st_size / 1e6:.1f} MB")
