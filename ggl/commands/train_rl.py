"""ggl train-rl"""

from ggl.settings import RlOptions
from ggl.training.launch import open_job, read_options


def main(arguments: list[str]) -> None:
    options = read_options(RlOptions, arguments)
    with open_job(options) as job:
        from ggl.training.loop import Loop
        from ggl.training.ppo import ppo

        Loop(job).run(ppo(job, options))
