"""What the commands can be told. Imports nothing heavy, so --help is quick."""

import math
import re
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from ggl.recipes import Recipe
from ggl.runtime.errors import UserError
from ggl.runtime.hub import (
    ASSETS,
    CLASSIFIER_NAME,
    absolute_classifier,
    absolute_name,
    check_model_name,
)

STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
CIFAR_PRIOR = "google/ddpm-cifar10-32"
SMALL_IMAGE = 64  # up to this many pixels a side, the CIFAR prior is the default
CLIP = "clip:openai/clip-vit-base-patch16"
SAMPLE_CLASSIFIER = "probe:facebook/dinov2-small@112"
SAMPLE = ASSETS / "sample.npz"
DIFFICULTY = 0.5
LENS_PREFIX = "tone.lens."  # of its parameters' names
TEMPLATE = "An image of {name}"
ORACLE_TEMPLATE = "A clear photo of {name}"

Kind = Literal[
    "all",
    "noise",
    "gaussian_noise",
    "blur",
    "compression",
    "resampling",
    "warping",
    "contrast",
    "colour",
    "haze",
    "overlay",
    "camouflage",
    "partial",
]
REWARDS = ("log-prob", "logit", "margin", "probability")
FUNCTION_NAME = re.compile(r"([\w.]+|.+\.py):\w+")

_ABOVE_ZERO = {"minutes", "epochs", "updates", "size", "steps", "rank", "lr", "batch", "limit"}
_ABOVE_ZERO |= {"micro_batch", "validation_size", "validations", "last_steps", "ppo_epochs", "clip"}
_ABOVE_ZERO |= {"group", "queries", "count", "width", "sigma"}
_SHARES = {"strength", "eta", "label_dropout", "difficulty"}


@dataclass(frozen=True)
class DeviceOptions:
    seed: int = 0
    micro_batch: int | None = None
    """Images a pass. Lower it to save memory; it doesn't change the result."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def check(self) -> None:
        for field in fields(self):
            value, flag = getattr(self, field.name), "--" + field.name.replace("_", "-")
            if isinstance(value, int | float) and field.name != "seed":
                if not math.isfinite(value) or value < 0:
                    raise UserError(f"{flag} {value} is impossible; give a number from 0 up")
                if value == 0 and field.name in _ABOVE_ZERO:
                    raise UserError(f"{flag} 0 is impossible; give a number above 0")
                if value > 1 and field.name in _SHARES:
                    raise UserError(f"{flag} {value} is impossible; give a number from 0 to 1")


@dataclass(frozen=True)
class CommonOptions(DeviceOptions):
    data: Path | None = None
    """A folder, .csv or .npz file of labelled images."""
    class_names: Path | None = None
    """A file of id,name lines, or of one name a line."""
    download: bool = False
    """Fetch CIFAR-10 or MNIST into --data, a folder named cifar10 or mnist."""
    skip_unreadable: bool = False
    """Leave out broken images, and count them."""
    compile: Literal["auto", "on", "off"] = "auto"
    """auto compiles only long jobs."""

    def check(self) -> None:
        super().check()
        if self.data and not self.download and not self.data.exists():
            raise UserError(f"--data {self.data} does not exist; check the path")


@dataclass(frozen=True)
class Options(CommonOptions):
    """For the commands that put glasses before a classifier."""

    degrade: tuple[Kind, ...] = ()
    """Degrade the images on the fly. all leaves out the tasks, camouflage and partial."""
    difficulty: float | None = None
    """Of those two tasks, from 0 to 1; by default the run's, or 0.5."""
    classifier: str | None = None
    """clip:ID, open_clip:ID, timm:ID, hf:ID, probe:ID[@PIXELS], module:function, or a run's."""
    template: str | None = None
    """CLIP's class prompt; by default 'An image of {name}'."""
    prior: str | None = None
    """A hub name, a diffusers folder or an SD 1.x .safetensors file."""
    size: int | None = None
    """Pixels a side at which the prior works."""
    tile: int | None = None
    """Edit in squares this wide, each resized to --size; 0 for none."""
    steps: int | None = None
    """restore: network passes. paper: sampler steps over the whole schedule."""
    strength: float | None = None
    """How far up the noise schedule the edit starts, from 0 to 1."""
    eta: float | None = None
    """The sampler's randomness, from 0 to 1."""
    prompt: str | None = None
    """Text for the prior. 'oracle' names the true class: a leak."""
    guidance: float | None = None
    """0 ignores the prompt, 1 follows it, and more exaggerates it."""

    @property
    def task_difficulty(self) -> float:
        return DIFFICULTY if self.difficulty is None else self.difficulty

    def check(self) -> None:
        super().check()
        check_model_name(self.prior or "")
        if named := CLASSIFIER_NAME.fullmatch(self.classifier or ""):
            check_model_name(named[2])
        if self.tile and (self.tile < 16 or self.tile % 2):
            raise UserError(f"--tile {self.tile} won't fit; give an even number from 16 up, or 0")
        if self.template is not None and "{name}" not in self.template.replace("{}", "{name}"):
            raise UserError("--template has no place for the class; put {name} in it")


@dataclass(frozen=True)
class LoopOptions(CommonOptions):
    """For every trainer."""

    trainer: ClassVar[str]

    out: Path | None = None
    """The run folder; by default a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, with its own settings."""
    dry_run: bool = False
    """Check the data, time a few updates, and save nothing."""
    tensorboard: bool = False
    """Log to TensorBoard too."""
    minutes: float | None = None
    """Train for this long."""
    epochs: float | None = None
    """Or for this many passes over the data."""
    updates: int | None = None
    """Or for this many batches."""
    batch: int = 16
    """Images an update."""
    lr: float = 2e-3
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    validation_size: int = 512
    """The most images to validate on."""
    validations: int = 4
    """How many times to validate, evenly over the run."""
    checkpoint_minutes: float = 2.0
    """The time between checkpoints."""

    @property
    def lr_decays(self) -> bool:
        """Whether the rate warms up and then falls to zero, or stays level."""
        return True

    @property
    def warmup_updates(self) -> int:
        return 20

    def rate_for(self, parameter: str) -> float:
        """The learning rate at its height."""
        return self.lr

    def usual_length(self, on_sample: bool) -> dict[str, Any]:
        return {"epochs": 5.0}

    def absolute_paths(self) -> dict[str, Any]:
        paths = {"data": self.data, "class_names": self.class_names}
        return {name: path.resolve() for name, path in paths.items() if path}

    def check(self) -> None:
        super().check()
        if sum(length is not None for length in (self.minutes, self.epochs, self.updates)) > 1:
            raise UserError("--minutes, --epochs and --updates each set the length; give one")
        if self.tensorboard and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs its package; run pip install tensorboard")


@dataclass(frozen=True)
class TrainOptions(LoopOptions, Options):
    recipe: Recipe = "restore"
    """Sets the other defaults; see them with --recipe NAME --help."""
    init: str | None = None
    """Start from these glasses, with their prior and classifier."""
    rank: int = 16
    targets: Literal["attention", "wide"] = "wide"
    """Where the LoRA goes; wide adds convolutions."""
    tone: bool = True
    """Learn a gain and an offset for each image and, by PPO, a focus."""
    pixel_weight: float = 5.0
    """Weighs the distance to the target of --degrade or --masks."""
    augment: bool = False
    """Flip and jitter training images."""
    masks: bool = False
    """Use the data's masks, and learn to suppress the background."""
    anneal: bool = False
    """With --prompt oracle, fade its guidance to zero during training."""
    policy: Literal["auto", "never", "always", "fuse", "gate"] = "auto"
    """When to trust the edit. auto chooses on validation data."""

    @property
    def lr_decays(self) -> bool:
        return self.recipe == "restore"

    def absolute_paths(self) -> dict[str, Any]:
        return super().absolute_paths() | {
            "prior": self.prior and absolute_name(self.prior),
            "init": self.init and absolute_name(self.init),
            "classifier": self.classifier and absolute_classifier(self.classifier),
        }

    def check(self) -> None:
        super().check()
        if self.strength == 0:
            raise UserError("--strength 0 edits nothing, so nothing can be trained; raise it")
        if self.anneal and self.prompt != "oracle":
            raise UserError("--anneal fades the oracle prompt; add --prompt oracle")


@dataclass(frozen=True)
class SftOptions(TrainOptions):
    """Train glasses by backpropagating through the sampler and the classifier."""

    trainer: ClassVar[str] = "sft"

    label_weight: float = 0.1
    """The weight of the classifier's cross-entropy."""
    feature_weight: float = 4.0
    """Weighs the distance to that target's features."""
    lens: bool = True
    """On tiles with clean targets, train a small full-size network too."""
    last_steps: int | None = None
    """Backpropagate through only this many of the last steps."""
    recompute: Literal["auto", "on", "off"] = "auto"
    """Activation checkpointing: keep one step's activations at a time."""

    @property
    def has_clean_targets(self) -> bool:
        weighed = self.pixel_weight + self.feature_weight > 0
        return weighed and bool(self.degrade) and "camouflage" not in self.degrade

    def rate_for(self, parameter: str) -> float:
        return self.lr * (0.5 if parameter.startswith(LENS_PREFIX) else 1)

    def usual_length(self, on_sample: bool) -> dict[str, Any]:
        return (
            {"minutes": 3.0} if on_sample else {"epochs": 30.0 if self.recipe == "paper" else 5.0}
        )

    def check(self) -> None:
        super().check()
        if not (self.label_weight or (self.degrade and self.pixel_weight + self.feature_weight)):
            raise UserError("every loss is off; raise --label-weight, or add --degrade")


@dataclass(frozen=True)
class RlOptions(TrainOptions):
    """Train glasses by PPO, with no gradient from the classifier."""

    trainer: ClassVar[str] = "rl"

    batch: int = 8
    """Images a round."""
    reward: str = "log-prob"
    """What should rise: log-prob, logit, margin, probability, or your module:function."""
    queries: int | None = None
    """The most images to show to the classifier and the reward."""
    group: int = 4
    """Rollouts an image, in opposite pairs. 1 is the paper's way, with no tone or pixel loss."""
    exploration: float = 0.6
    """How far a rollout strays along each direction, as a share; under --group 1, in pixels."""
    tone_rate: float = 3.0
    """The tone's learning rate, as a multiple of --lr."""
    lpips_weight: float = 0.0
    """The penalty on perceptual drift."""
    kl_weight: float = 0.0
    """The pull towards the untuned prior's edit. Needs a group."""
    clip: float = 1e-4
    """PPO's clip range."""
    ppo_epochs: int = 1
    """Updates a round."""

    @property
    def warmup_updates(self) -> int:
        return 5 if self.group > 1 else super().warmup_updates

    def rate_for(self, parameter: str) -> float:
        return self.lr * (self.tone_rate if parameter.startswith("tone.") else 1)

    def usual_length(self, on_sample: bool) -> dict[str, Any]:
        if self.queries:
            return {}
        if on_sample:
            return {"minutes": 3.0}
        return {"updates": 500} if self.recipe == "paper" else {"epochs": 5.0}

    def check(self) -> None:
        super().check()
        if self.reward not in REWARDS and not FUNCTION_NAME.fullmatch(self.reward):
            raise UserError(
                f"no --reward {self.reward}; use {', '.join(REWARDS)} or module:function"
            )
        if self.group == 1 and self.batch < 2:
            raise UserError("PPO compares rollouts with each other; use --batch 2 or more")
        if self.group == 1 and self.kl_weight:
            raise UserError("--kl-weight needs a group of rollouts; use --group 2 or more")
        if self.group > 1 and self.group % 2:
            raise UserError(f"--group {self.group} can't be split into pairs; use an even number")
        if self.group > 1 and not self.exploration:
            raise UserError("a group's rollouts would all be the same; raise --exploration")


@dataclass(frozen=True)
class EvaluateOptions(Options):
    out: Path | None = None
    """The folder for results; by default one under results/."""
    limit: int | None = None
    """Score a seeded, stratified subset of this many images."""
    corruptions: tuple[str, ...] = ()
    """Score only these of a benchmark's corruptions."""
    severities: tuple[int, ...] = ()
    """And only these severities."""
    train_data: Path | None = None
    """The data on which to fit a new probe; by default the run's."""
    recipe: Recipe | None = None
    """The edit to use when no run is given."""
    base: bool = True
    """Score the untuned prior too."""
