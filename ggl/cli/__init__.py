"""Dispatch to a command, and turn a user's mistake into one line.

Each command has a file with `main(arguments)`, which imports torch only after checking its flags.
"""

import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from signal import SIG_IGN

from ggl.cli.messages import explained, stopped
from ggl.runtime import distributed
from ggl.runtime.errors import UserError

COMMANDS = {
    "train-sft": "train glasses by backpropagation through the classifier",
    "train-rl": "train glasses from rewards, without the classifier's gradients",
    "evaluate": "measure what glasses do to the classifier's accuracy",
    "edit": "write images as glasses edit them",
    "predict": "classify images, with and without glasses",
    "export": "write glasses as an ONNX file, or their LoRA for diffusers",
    "sweep": "compare noise strengths, learning rates and guidance on validation data",
    "reproduce": "measure one of the paper's tables, beside its published figures",
    "sample": "generate, inpaint or make illusions with a prior",
    "train-prior": "train a small diffusion model from scratch",
    "probe-bias": "measure the shares of attributes among a prior's images",
}
# torch reads this as it loads. On Linux, large activations then take far fewer page faults.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"} if sys.platform == "linux" else {}
# A closed terminal, and the warnings that Slurm, LSF and Grid Engine send before a kill.
_STOPS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Each stops a command as Ctrl-C does, unless it is being ignored, as under nohup."""
    numbers = [getattr(signal, name) for name in _STOPS if hasattr(signal, name)]
    previous = {n: old for n in numbers if (old := signal.getsignal(n)) not in (None, SIG_IGN)}

    def stop(number: int, frame: object) -> None:
        for each in previous:  # a second signal must not cut the last checkpoint short
            signal.signal(each, SIG_IGN)
        raise KeyboardInterrupt(number)

    try:
        for number in previous:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
    try:
        if command not in COMMANDS:
            raise UserError(f"no command {command}; choose from {', '.join(COMMANDS)}")
        if distributed.world_size() > 1 and not command.startswith(("train", "evaluate")):
            raise UserError(f"{command} runs as one process; start it without torchrun")
        with _signals_as_interrupts(), distributed.joined():
            importlib.import_module(f"ggl.cli.{command.replace('-', '_')}").main(rest)
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # the terminal may be gone
            print("ggl:", stopped(command), file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except Exception as error:
        if (line := explained(error, command)) is None:
            raise
        print("ggl:", *line.split(), file=sys.stderr)
        return 2
    return 0
