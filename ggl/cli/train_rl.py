"""ggl train-rl"""

from ggl.cli.flags import read_config
from ggl.config import RlConfig


def main(arguments: list[str]) -> None:
    config = read_config(RlConfig, arguments)
    from ggl.training.train import train

    train(config)
