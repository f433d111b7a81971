"""ggl train-sft"""

from ggl.cli.flags import read_config
from ggl.config import SftConfig


def main(arguments: list[str]) -> None:
    config = read_config(SftConfig, arguments)
    from ggl.training.train import train

    train(config)
