"""The two recipes: how each edits, and how each trains."""

from dataclasses import dataclass
from typing import Any, Literal

Recipe = Literal["restore", "paper"]


@dataclass(frozen=True)
class Edit:
    """All that the editor needs besides its weights."""

    prior: str
    recipe: Recipe
    size: int
    steps: int
    strength: float
    eta: float
    guidance: float
    prompt: str
    tile: int = 0  # input pixels a side; each tile is resized to `size`. 0 edits the image whole


_PAPER = {"lr": 1e-4, "rank": 4, "targets": "attention", "augment": True, "policy": "always"}
_PAPER |= {"recipe": "paper", "validation_size": 128, "tone": False, "pixel_weight": 0.0}
RECIPES: dict[tuple[str, str], dict[str, Any]] = {  # restore is the options' defaults
    ("sft", "paper"): _PAPER
    | {"weight_decay": 0.01, "max_grad_norm": 0.0}
    | {"label_weight": 1.0, "feature_weight": 0.0},
    ("rl", "paper"): _PAPER
    | {"weight_decay": 1e-4, "batch": 256, "reward": "logit", "exploration": 0.0, "group": 1},
}


def default_edit(prior: str, size: int, recipe: Recipe, rl: bool = False) -> Edit:
    if recipe == "restore":
        return Edit(prior, recipe, size, steps=1, strength=0.06, eta=0.0, guidance=1.0, prompt="")
    steps, eta, guidance = (50, 1.0, 7.0) if rl else (10, 0.0, 1.0)
    return Edit(prior, recipe, size, steps, 0.4, eta, guidance, prompt="")
