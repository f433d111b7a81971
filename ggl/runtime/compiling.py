"""torch.compile: when it pays, what it cost, and a way back to eager if it fails."""

import os
import shutil
import time
from collections.abc import Callable
from typing import Any

import torch

from ggl.runtime.console import say
from ggl.runtime.errors import UserError

# Compiling takes minutes and saves a fraction of each step, so short jobs never get it back.
PAYS_AFTER_SECONDS = {"cpu": 3600.0, "cuda": 600.0}
_MOST_SHAPES = 6  # photos at their own sizes would otherwise compile for hours
_MOST_GRAPHS = 256  # of one function; a study compiles it again for each of its runs


def _has_toolchain(device: torch.device) -> bool:
    from torch.utils._triton import has_triton

    has_compiler = shutil.which(os.environ.get("CXX", "c++")) is not None
    return has_compiler and (device.type != "cuda" or has_triton())


def _as_cuda_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A replay overwrites the one before, so results are copied, and no gradient may need them."""
    graphed = torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def call(*arguments: Any) -> Any:
        result = graphed(*arguments)
        return [x.clone() for x in result] if isinstance(result, list) else result.clone()

    return call


class Compiler:
    def __init__(self, choice: str, device: torch.device, training: bool = False) -> None:
        if choice == "on" and not _has_toolchain(device):
            raise UserError("--compile on needs a C++ compiler, and Triton on CUDA; drop the flag")
        self.choice, self.device = choice, device
        # CUDA graphs keep their memory to themselves, and training needs it for gradients.
        self.replays = device.type == "cuda" and not training
        self.seconds = 0.0  # spent compiling so far, which timings leave out
        self.has_compiled = self.failed = False

    def pays(self, job_seconds: float) -> bool:
        if self.choice != "auto":
            return self.choice == "on"
        is_long = job_seconds > PAYS_AFTER_SECONDS.get(self.device.type, float("inf"))
        return is_long and not self.failed and _has_toolchain(self.device)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as one graph for each of its first shapes. A graph break is a failure."""
        from torch._dynamo import config, exc, utils
        from torch._functorch import config as autograd_config

        compiled = torch.compile(function, fullgraph=True, dynamic=False)
        replayed = _as_cuda_graphs(function) if self.replays else compiled
        counters, self.has_compiled = utils.counters, True
        shapes = set[tuple[torch.Size, ...]]()

        def call(*arguments: Any) -> Any:
            shape = tuple(x.shape for x in arguments if isinstance(x, torch.Tensor))
            if self.failed or len(shapes | {shape}) > _MOST_SHAPES:
                return function(*arguments)
            graphs, started = counters["stats"]["unique_graphs"], time.perf_counter()
            try:
                # The backward graph is built now, so that its time and its failures show up here.
                with (
                    autograd_config.patch(force_non_lazy_backward_lowering=True),
                    config.patch(recompile_limit=_MOST_GRAPHS),
                ):
                    return (compiled if torch.is_grad_enabled() else replayed)(*arguments)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                self._give_up(error)
            finally:
                if self.failed or counters["stats"]["unique_graphs"] > graphs:
                    shapes.add(shape)
                    self.seconds += time.perf_counter() - started
            return function(*arguments)

        return call

    def _give_up(self, error: Exception) -> None:
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0][:200]
        if self.choice == "on":
            raise UserError(f"compiling failed ({reason}); pass --compile off") from error
        say(f"compiling failed ({reason}), so the job goes on uncompiled")
        self.failed = True
