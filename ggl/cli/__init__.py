"""Dispatch to a command, and turn a user's mistake into one line.

Each command has a file with `main(arguments)`, which imports torch only after checking its flags.
"""

import errno
import importlib
import io
import os
import signal
import sys

from ggl.runtime import distributed
from ggl.runtime.errors import UserError

COMMANDS = {
    "train-sft": "train glasses by backpropagation through the classifier",
    "train-rl": "train glasses from rewards, without the classifier's gradients",
    "evaluate": "measure what glasses do to the classifier's accuracy",
    "edit": "write images as glasses edit them",
    "predict": "classify images, with and without glasses",
    "export": "write a run's LoRA in the format of diffusers",
    "sweep": "compare noise strengths, learning rates and guidance on validation data",
    "reproduce": "measure one of the paper's tables, beside its published figures",
    "sample": "generate, inpaint or make illusions with a prior",
    "train-prior": "train a small diffusion model from scratch",
    "probe-bias": "measure the shares of attributes among a prior's images",
}
# torch reads this as it loads. On Linux, large activations then take far fewer page faults.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if sys.platform == "linux" else {}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_KEPT = "saved work is kept"


def _explain(error: Exception) -> str | None:
    """A line for the user, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
    ):
        return (
            f"out of memory; {_KEPT}. Lower --micro-batch, and add --resume if training; "
            "if it is already 1, lower --size"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full; {_KEPT}. Free space, or move the folder and change --out"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check the path and its permissions"
    return None


def _stop(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: ggl COMMAND [--help]\n")
        print("\n".join(f"  {name:12} {purpose}" for name, purpose in COMMANDS.items()))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash a narrow terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name, value in HUGE_PAGES.items():
        os.environ.setdefault(name, value)
    previous = signal.signal(signal.SIGTERM, _stop)
    try:
        if command not in COMMANDS:
            raise UserError(f"no command {command}; choose from {', '.join(COMMANDS)}")
        if distributed.world_size() > 1 and not command.startswith(("train", "evaluate")):
            raise UserError(f"{command} runs as one process; start it without torchrun")
        with distributed.joined():
            importlib.import_module(f"ggl.cli.{command.replace('-', '_')}").main(rest)
    except KeyboardInterrupt as interrupt:
        again = "add --resume" if command.startswith("train") else "run the same command"
        print(f"ggl: stopped; {_KEPT}. To continue, {again}", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except Exception as error:
        if (line := _explain(error)) is None:
            raise
        print("ggl:", *line.split(), file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
