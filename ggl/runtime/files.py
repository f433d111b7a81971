"""Write files whole or not at all, one process to a folder."""

import csv
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

_LOCK = ".ggl-lock"  # every hidden file of ours starts with .ggl, so that none is a user's
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden name to write to, which becomes `path` if all goes well."""
    draft = path.with_name(f".ggl-{digest(path.name):x}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(
    path: Path, mode: str = "wb", synced: bool = True, **options: Any
) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete and, if `synced`, on disk."""
    with staged(path) as draft, draft.open(mode, **options) as file:
        yield file
        if synced:
            file.flush()
            os.fsync(file.fileno())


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock with the process, however that ends."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, fallback_to_soft=False)  # a soft one would outlive a kill
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another process is writing to {folder}; wait, or change --out") from error
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        say(f"this file system has no locks, so let no other process write to {folder}")
    try:
        yield
    finally:
        with suppress(OSError):  # a start that failed leaves no empty folder behind
            if is_new and set(os.listdir(folder)) <= {_LOCK}:
                shutil.rmtree(folder)
        lock.release()
