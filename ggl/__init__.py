"""Gaussian Glasses: a diffusion model that edits images for a frozen classifier."""

import importlib
from typing import TYPE_CHECKING, Any

from ggl.runtime.errors import UserError

if TYPE_CHECKING:
    from ggl.api import evaluate, train_rl, train_sft
    from ggl.glasses.module import Glasses, load
    from ggl.lab.denoising import compare_denoising
    from ggl.lab.sampling import Lab
    from ggl.priors.loading import load_prior
    from ggl.priors.small import load_denoiser

__all__ = [
    "Glasses",
    "Lab",
    "UserError",
    "compare_denoising",
    "evaluate",
    "load",
    "load_denoiser",
    "load_prior",
    "train_rl",
    "train_sft",
]
_HOMES = {
    "Glasses": "glasses.module",
    "Lab": "lab.sampling",
    "compare_denoising": "lab.denoising",
    "evaluate": "api",
    "load": "glasses.module",
    "load_denoiser": "priors.small",
    "load_prior": "priors.loading",
    "train_rl": "api",
    "train_sft": "api",
}


def __getattr__(name: str) -> Any:
    """Import torch on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ggl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ggl.{_HOMES[name]}"), name)
