"""Write files whole or not at all, one process to a folder."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ggl.errors import UserError


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2, default=str).encode() + b"\n")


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
