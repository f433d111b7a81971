"""Write files whole or not at all, one process to a folder."""

import csv
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ggl.runtime.errors import UserError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(
    path: Path, mode: str = "wb", synced: bool = True, **options: Any
) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete and, if `synced`, on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            if synced:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2, default=str).encode() + b"\n")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """A cell that a spreadsheet would run as a formula is marked as text."""
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell for cell in map(str, row)]
            for row in rows
        )


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """No input is ever replaced, by whatever name or link it is reached."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    taken, precious = [path for path in outputs if path.exists()], set(map(identity, inputs))
    if lost := [path for path in taken if identity(path) in precious]:
        raise UserError(f"writing {lost[0]} would replace an input; change --out")
    if taken and not overwrite:
        raise UserError(f"{taken[0]} exists; change --out, or add --overwrite")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock with the process, however that ends."""
    if folder.is_file():
        raise UserError(f"--out {folder} is a file; give a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another process is writing to {folder}; wait, or change --out") from error
    try:
        yield
    finally:
        with suppress(OSError):  # a start that failed leaves no empty folder behind
            if is_new and os.listdir(folder) == [".lock"]:
                shutil.rmtree(folder)
        lock.release()
