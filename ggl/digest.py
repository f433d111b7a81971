"""A hash that is the same in every process, for seeds and for identifying images."""

import hashlib


def digest(*parts: bytes | str | int) -> int:
    """A non-negative integer that fits int64."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part if isinstance(part, bytes) else str(part).encode(errors="replace"))
        state.update(b"\0")
    return int.from_bytes(state.digest()[:8], "little") >> 1
