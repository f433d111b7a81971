"""Messages and progress go to standard output, which leaves standard error to mistakes."""

import sys
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any

from tqdm import tqdm

from ggl.runtime.distributed import is_main


def say(message: str) -> None:
    if is_main():
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def aligned(lines: list[list[str]]) -> str:
    """A table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def row(line: list[str]) -> str:
        others = map(str.rjust, line[1:], widths[1:], strict=True)
        return "  ".join([line[0].ljust(widths[0]), *others]).rstrip()

    return "\n".join(map(row, lines))


def progress(description: str, total: float, **options: Any) -> tqdm:
    """A bar that appears only if the work is slow, and doesn't flood a log file."""
    live = sys.stdout.isatty()
    return tqdm(
        desc=description,
        total=total,
        file=sys.stdout,
        leave=False,
        disable=not is_main(),
        delay=1 if live else 20,
        mininterval=0.2 if live else 20,
        maxinterval=60,
        **options,
    )


def tracked[T](description: str, work: Iterable[T]) -> Iterator[T]:
    """The items of `work`, under a bar."""
    with progress(description, length_hint(work)) as bar:
        for item in work:
            yield item
            bar.update()
