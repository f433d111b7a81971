"""The same as `ggl train-rl`."""

import sys

from ggl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-rl", *sys.argv[1:]]))
