"""ggl train-sft"""

from ggl.settings import SftOptions
from ggl.training.launch import open_job, read_options


def main(arguments: list[str]) -> None:
    options = read_options(SftOptions, arguments)
    with open_job(options) as job:
        from ggl.training.backprop import backprop
        from ggl.training.loop import Loop

        Loop(job).run(backprop(job, options))
