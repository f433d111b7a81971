"""Which editor photos get when no flag chooses one."""

from typing import TypeVar

import torch

from ggl.config import SMALL_IMAGE, RlConfig, SftConfig
from ggl.runtime.console import say
from ggl.runtime.records import flattened, updated
from ggl.training.settings import recipe_defaults

T = TypeVar("T", bound=SftConfig | RlConfig)

# Each of these chooses an editor, or means something only to a prior.
_CHOOSING = """editor method prior size steps strength eta prompt guidance init
rank targets tone lens last_steps recompute tone_rate""".split()  # noqa: SIM905


def with_default_editor(config: T, side: int, device: torch.device) -> T:
    """Stable Diffusion makes a handful of updates in minutes without CUDA, so a restorer does."""
    given, usual = flattened(config), flattened(recipe_defaults(type(config)))
    is_chosen = any(given.get(name) != usual.get(name) for name in _CHOOSING)
    if is_chosen or given.get("group") == 1 or side <= SMALL_IMAGE or device.type == "cuda":
        return config
    say(
        "Without CUDA, Stable Diffusion is too slow to train, so photos get the restorer; "
        "--editor diffusion chooses its LoRA."
    )
    return updated(config, {"editor": "restorer"})
