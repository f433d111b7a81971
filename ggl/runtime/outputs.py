"""Whether a command may write a path, and the ledger that proves which files it wrote."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggl.runtime.errors import UserError
from ggl.runtime.files import staged

NOT_EMPTY = "--out holds other files, such as {}; give a new or empty folder"
_NOT_OURS = "{} would be replaced, and isn't as this command wrote it; move it, or change --out"


def check_writable(
    paths: Iterable[Path],
    inputs: Iterable[str | Path | None] = (),
    may_replace: Callable[[Path], bool] = lambda path: False,
    refusal: str = "{} exists; change --out, or add --overwrite",
) -> None:
    """The one rule for every command's output.

    A free name may be written. An input never may, by whatever name or link it is reached.
    Any other file needs `may_replace`: a proof that the command wrote it, or --overwrite.
    """
    paths = list(paths)
    for parent in {path.parent for path in paths}:
        for folder in (parent, *parent.parents):
            if os.path.lexists(folder) and not folder.is_dir():
                raise UserError(f"{folder} is a file, where a folder is needed; change --out")
    taken = [path for path in paths if os.path.lexists(path)]
    read = {_identity(path) for path in inputs if path and os.path.exists(path)} if taken else ()
    if lost := [path for path in taken if path.exists() and _identity(path) in read]:
        raise UserError(f"writing {lost[0]} would replace an input; change --out")
    for path in taken:
        if not may_replace(path):
            raise UserError(refusal.format(path))
        if path.is_dir():
            raise UserError(f"{path} is a folder, where a file is needed; change --out")


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class Ledger:
    """The files that a command wrote in a folder, by name and content, and what each was made from.

    `is_earlier` vouches for files that it doesn't list, from releases that kept no ledger.
    """

    def __init__(
        self, folder: Path, command: str, is_earlier: Callable[[Path], bool] = lambda path: False
    ) -> None:
        self.folder, self.is_earlier = folder, is_earlier
        self.path = folder / f".ggl-{command}.jsonl"
        self.origins: dict[Path, dict[str, str]] = {}  # by file, then by its checksum
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, TypeError):  # a kill or a full disk cut it short
                name, content, origin = map(str, json.loads(line))
                self.origins.setdefault(folder / name, {})[content] = origin

    def origin(self, path: Path) -> str | None:
        """None unless the command wrote this file, and nobody has changed it since."""
        versions = self.origins.get(path)
        return versions.get(checksum(path)) if versions and path.is_file() else None

    def wrote(self, path: Path) -> bool:
        # Remembered, since the proof may be a neighbour that the command replaces first.
        if path not in self.origins and self.is_earlier(path):
            self.origins[path] = {checksum(path): ""}
        return self.origin(path) is not None

    def files_under(self, searched: Path) -> set[Path]:
        """The real paths of what the command wrote, if its folder lies within `searched`."""
        is_inside = self.folder.resolve().is_relative_to(searched.resolve())
        return {path.resolve() for path in self.origins if is_inside and self.wrote(path)}

    def check(self, names: Iterable[str], inputs: Iterable[str | Path | None] = ()) -> None:
        check_writable((self.folder / name for name in names), inputs, self.wrote, _NOT_OURS)

    @contextmanager
    def recording(self, path: Path, origin: str = "") -> Iterator[Path]:
        """Where to write the file. It is listed before it gets its name, so no stop orphans it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as draft:
            yield draft
            entry = path.relative_to(self.folder).as_posix(), checksum(draft), origin
            with self.path.open("a") as file:  # the newline comes first, to end a line cut short
                file.write("\n" + json.dumps(entry))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """`recording`, after a last look: a file may have appeared during the work."""
        self.check([name])
        with self.recording(self.folder / name) as draft:
            yield draft
