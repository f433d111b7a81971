"""ggl train-rl"""

from ggl.config import RlOptions
from ggl.training.launch import read_options, train


def main(arguments: list[str]) -> None:
    train(read_options(RlOptions, arguments))
