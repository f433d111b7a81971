"""Copy glasses with their lens deaf to the prior, to measure what the prior adds.

python benchmarks/lens_alone.py photos alone.safetensors
"""

import sys
from pathlib import Path

from ggl.glasses.file import read_glasses

if __name__ == "__main__":
    adapter = read_glasses(sys.argv[1])
    for name in ("lens.advice.weight", "lens.advice.bias"):
        adapter.tone[name].zero_()
    adapter.save(Path(sys.argv[2]))
