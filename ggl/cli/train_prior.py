"""ggl train-prior"""

from ggl.lab.options import PriorOptions
from ggl.training.launch import claimed, read_options


def main(arguments: list[str]) -> None:
    options = read_options(PriorOptions, arguments)
    with claimed(options) as folder:
        from ggl.lab.training import PriorTask
        from ggl.training.loop import Loop

        task = PriorTask(options, folder)
        Loop(task).run(task.update)
