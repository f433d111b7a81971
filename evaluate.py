"""The same as `ggl evaluate`."""

import sys

from ggl.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
