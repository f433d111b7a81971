"""The one line that ends a failed or stopped command. It names only that command's flags."""

import errno

from ggl.runtime.errors import ClassError, UserError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_KEPT = "saved work is kept"
_LESS_MEMORY = {
    "train-sft train-rl": "add --resume with a lower --micro-batch; if it is 1, lower --size",
    "evaluate sweep": "lower --micro-batch; if it is 1, lower --size",
    "reproduce sample probe-bias": "lower --micro-batch",
    "train-prior": "start again with a lower --batch or --size",
    "edit predict": "close other programs, or shrink the largest images",
}
_OTHER_CLASSES = {
    "predict": "choose another --classifier",
    "probe-bias": "change the --attributes, or choose another --classifier",
    "reproduce": "name the classes with --class-names, or choose another --classifier",
}


def stopped(command: str) -> str:
    if command in ("sample", "probe-bias"):  # they keep no progress
        return "stopped. To start again, run the same command with --overwrite"
    again = "add --resume" if command.startswith("train") else "run the same command"
    return f"stopped; {_KEPT}. To continue, {again}"


def explained(error: Exception, command: str) -> str | None:
    """A line for the user, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, ClassError) and command in _OTHER_CLASSES:
        return f"{str(error).rpartition('; ')[0]}; {_OTHER_CLASSES[command]}"
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
    ):
        remedies = (remedy for names, remedy in _LESS_MEMORY.items() if command in names.split())
        return f"out of memory, but {_KEPT}; {next(remedies, 'close other programs')}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full; {_KEPT}. Free space, or move the folder and change --out"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check the path and its permissions"
    return None
