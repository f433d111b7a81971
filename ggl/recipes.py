"""A recipe is a set of defaults. Nothing reads its name once a command's config is resolved."""

from typing import Any

Settings = dict[str, Any]

METHODS = {"restore": "denoise", "paper": "sdedit"}
DENOISE_SAMPLER: Settings = {"steps": 1, "strength": 0.06, "eta": 0.0, "guidance": 1.0}
PAPER_SFT_SAMPLER: Settings = {"steps": 10, "strength": 0.4, "eta": 0.0, "guidance": 1.0}
PAPER_RL_SAMPLER: Settings = {"steps": 50, "strength": 0.4, "eta": 1.0, "guidance": 7.0}

_PAPER: Settings = {
    "method": METHODS["paper"],
    "lr": 1e-4,
    "warmup": 0,
    "lr_decay": False,
    "rank": 4,
    "targets": "attention",
    "tone": False,
    "pixel_weight": 0.0,
    "augment": True,
    "policy": "always",
    "validation_size": 128,
}

# By trainer and recipe: what differs from the option groups' own defaults.
RECIPES: dict[tuple[str, str | None], Settings] = {
    ("sft", "restore"): {"epochs": 5},
    ("rl", "restore"): {"epochs": 5, "batch": 8, "warmup": 5},
    ("sft", "paper"): {
        **_PAPER,
        **PAPER_SFT_SAMPLER,
        "epochs": 30,
        "weight_decay": 0.01,
        "max_grad_norm": 0.0,
        "label_weight": 1.0,
        "feature_weight": 0.0,
    },
    ("rl", "paper"): {
        **_PAPER,
        **PAPER_RL_SAMPLER,
        "updates": 500,
        "batch": 256,
        "weight_decay": 1e-4,
        "reward": "logit",
        "exploration": 0.0,
        "group": 1,
    },
    ("prior", None): {"epochs": 5, "batch": 64, "lr": 4e-3, "validations": 5},
}

SAMPLE_RUN: Settings = {"minutes": 3, "degrade": ("all",)}  # for a run with no --data
