"""ggl train-sft"""

from ggl.settings import SftOptions
from ggl.training.launch import read_options, train


def main(arguments: list[str]) -> None:
    train(read_options(SftOptions, arguments))
