"""The same as `ggl train-sft`."""

import sys

from ggl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-sft", *sys.argv[1:]]))
