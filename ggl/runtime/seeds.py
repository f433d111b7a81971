"""A hash that is the same in every process, for seeds and for identifying images."""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def digest(*parts: bytes | str | int) -> int:
    """A non-negative integer that fits int64."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part if isinstance(part, bytes) else str(part).encode(errors="replace"))
        state.update(b"\0")
    return int.from_bytes(state.digest()[:8], "little") >> 1


def generator(*key: str | int) -> torch.Generator:
    import torch  # not at the top: listing files needs `digest` before torch has loaded

    return torch.Generator().manual_seed(digest(*key))
