"""ggl train-prior"""

from ggl.cli.flags import read_config
from ggl.lab.options import PriorConfig


def main(arguments: list[str]) -> None:
    config = read_config(PriorConfig, arguments)
    from ggl.lab.train_prior import train_prior

    train_prior(config)
