"""ggl train-sft"""

from ggl.config import SftOptions
from ggl.training.launch import read_options, train


def main(arguments: list[str]) -> None:
    train(read_options(SftOptions, arguments))
