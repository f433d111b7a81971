"""Gaussian Glasses: a diffusion model that edits images for a frozen classifier."""

import importlib
from typing import TYPE_CHECKING, Any

from ggl.errors import UserError

if TYPE_CHECKING:
    from ggl.glasses import load
    from ggl.prior import load_prior

__all__ = ["UserError", "load", "load_prior"]
_HOMES = {"load": "ggl.glasses", "load_prior": "ggl.prior"}


def __getattr__(name: str) -> Any:
    """Import torch on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ggl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
