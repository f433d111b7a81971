"""The commands' options, in groups. Imports no torch, so --help is quick."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tyro.conf import arg

from ggl.runtime.errors import UserError
from ggl.runtime.hub import ASSETS, CLASSIFIER_NAME, check_model_name
from ggl.runtime.records import Count, Natural, Positive, Range, Share, Weight

STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
CIFAR_PRIOR = "google/ddpm-cifar10-32"
SMALL_IMAGE = 64  # up to this many pixels a side, the CIFAR prior is the default
LARGEST_FOR_OWN_CODE = 512  # pixels a side; a user's classifier doesn't say what it wants
CLIP = "clip:openai/clip-vit-base-patch16"
SAMPLE_CLASSIFIER = "probe:facebook/dinov2-small@112"
SAMPLE = ASSETS / "sample.npz"
DIFFICULTY = 0.5
PIXEL_WEIGHT = 5.0
TEMPLATE = "An image of {name}"
REWARDS = ("log-prob", "logit", "margin", "probability")
FUNCTION_NAME = re.compile(r"([\w.]+|.+\.py):\w+")

Recipe = Literal["restore", "paper"]
GateKind = Literal["never", "always", "fuse", "gate"]
BitDepth = Annotated[int, Range(8, 16)]
Side = Annotated[int, Range(0, 8192)]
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

# Option groups. The string under a field is its flag's help.


@dataclass(frozen=True)
class DeviceOptions:
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: Count | None = None
    """Images a pass. Lower it to save memory; it doesn't change the result."""


@dataclass(frozen=True)
class HardwareOptions(DeviceOptions):
    compile: Literal["auto", "on", "off"] = "auto"
    """auto compiles only long jobs, and goes on uncompiled if that fails."""


@dataclass(frozen=True)
class DataOptions:
    data: Path | None = None
    """A folder, .csv or .npz file of labelled images."""
    class_names: Path | None = None
    """A file of id,name lines, or of one name a line."""
    download: bool = False
    """Fetch CIFAR-10 or MNIST into --data, a folder named cifar10 or mnist."""
    skip_unreadable: bool = False
    """Leave out broken images, and count them."""
    bit_depth: BitDepth | None = None
    """How many bits of 16-bit files the camera uses, such as 12."""
    group_copies: bool = True
    """Split and resample near copies, or a folder inside a class, as one image."""

    def check(self) -> None:
        if self.data and not self.download and not self.data.exists():
            raise UserError(f"--data {self.data} does not exist; check the path")


@dataclass(frozen=True)
class DamageOptions:
    degrade: Annotated[tuple[Kind, ...], arg(metavar="KIND ...")] = ()
    """all, one family such as noise, blur or haze, or a task: camouflage or partial."""
    difficulty: Share | None = None
    """Of those two tasks, from 0 to 1; by default the run's, or 0.5."""
    clean: Path | None = None
    """A folder with the good picture of each image in --data, under the same relative name."""

    def check(self) -> None:
        if self.clean and not self.clean.is_dir():
            raise UserError(f"--clean {self.clean} is not a folder; check the path")

    @property
    def task_difficulty(self) -> float:
        return DIFFICULTY if self.difficulty is None else self.difficulty

    @property
    def has_good(self) -> bool:
        """Whether the data holds undamaged pictures."""
        return bool(self.degrade or self.clean)

    @property
    def leaves_clean_targets(self) -> bool:
        """As in nature, a camouflaged object has no clean picture."""
        return self.has_good and "camouflage" not in self.degrade

    def unused_flags(self) -> dict[str, str]:
        has_task = {"camouflage", "partial"} & set(self.degrade)
        reasons = {} if has_task else {"difficulty": "it is for --degrade camouflage or partial"}
        return reasons | (
            {} if self.leaves_clean_targets else {"clean": "camouflage has no target"}
        )


@dataclass(frozen=True)
class ClassifierOptions:
    classifier: str | None = None
    """clip:ID, open_clip:ID, timm:ID, hf:ID, probe:ID[@PIXELS], module:function, or a run's."""
    template: str | None = None
    """A zero-shot classifier's prompt; by default 'An image of {name}'."""

    class_outputs: Path | None = None
    """A file of lines such as 'dog: 151-268', which say what outputs of a head a class has."""
    score_among: Literal["all", "data"] | None = None
    """All the classifier's answers, or only the data's classes; by default the run's, or all."""

    def check(self) -> None:
        if self.class_outputs and not self.class_outputs.is_file():
            raise UserError(f"--class-outputs {self.class_outputs} does not exist; check the path")
        if named := CLASSIFIER_NAME.fullmatch(self.classifier or ""):
            check_model_name(named[2])
        if self.template is not None and "{name}" not in self.template.replace("{}", "{name}"):
            raise UserError("--template has no place for the class; put {name} in it")


@dataclass(frozen=True)
class EditorOptions:
    # One that is None comes from the glasses at hand, or else from the recipe and the images' size.
    editor: Literal["diffusion", "restorer"] | None = None
    """restorer is a small network that needs no prior, and starts from the photos glasses."""
    method: Literal["denoise", "sdedit"] | None = None
    """How a prior edits: denoise takes the damage for noise; sdedit adds noise, as in the paper."""
    prior: str | None = None
    """A hub name, a diffusers folder or an SD 1.x .safetensors file."""
    size: Annotated[int, Range(1, 8192)] | None = None
    """Pixels a side at which the prior works."""
    tile: Side | None = None
    """Edit in squares this wide, which a prior resizes to --size; 0 for none."""
    steps: Count | None = None
    """denoise: network passes. sdedit: sampler steps over the whole schedule."""
    strength: Share | None = None
    """How far up the noise schedule the edit starts, from 0 to 1."""
    eta: Share | None = None
    """The sampler's randomness, from 0 to 1."""
    prompt: str | None = None
    """Text for the prior. 'oracle' names the true class: a leak."""
    guidance: Weight | None = None
    """0 ignores the prompt, 1 follows it, and more exaggerates it."""

    def check(self) -> None:
        check_model_name(self.prior or "")
        if self.tile and (self.tile < 16 or self.tile % 2):
            raise UserError(f"--tile {self.tile} won't fit; give an even number from 16 up, or 0")


@dataclass(frozen=True)
class WeightOptions:
    init: str | None = None
    """Start from these glasses, with their editor and classifier; none starts from nothing."""
    rank: Count = 16
    targets: Literal["attention", "wide"] = "wide"
    """Where the LoRA goes; wide adds convolutions."""
    tone: bool = True
    """Learn gains for each image's exposure and, from rewards, for its colour and detail."""


@dataclass(frozen=True)
class RunOptions:
    out: Path | None = None
    """The run folder; by default a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, with its own settings."""
    dry_run: bool = False
    """Check the data, time a few updates, and save nothing."""
    minutes: Positive | None = None
    """Train for this long, not counting compilation."""
    epochs: Positive | None = None
    """Or for this many passes over the data."""
    updates: Count | None = None
    """Or for this many batches."""
    seed: int = 0
    validation_size: Count = 512
    """The most images to validate on."""
    validations: Count = 4
    """How many times to validate, evenly over the run."""
    checkpoint_minutes: Weight = 2.0
    """The time between checkpoints."""
    tensorboard: bool = False
    """Log to TensorBoard too."""

    def check(self) -> None:
        if sum(length is not None for length in (self.minutes, self.epochs, self.updates)) > 1:
            raise UserError("--minutes, --epochs and --updates each set the length; give one")
        if self.tensorboard and not find_spec("tensorboard"):
            raise UserError("--tensorboard needs its package; run pip install tensorboard")


@dataclass(frozen=True)
class OptimiserOptions:
    batch: Count = 16
    """Images an update."""
    lr: Positive = 2e-3
    warmup: Natural = 20
    """Updates over which the rate rises."""
    lr_decay: bool = True
    """Let the rate fall linearly to zero."""
    weight_decay: Weight = 0.0
    max_grad_norm: Weight = 1.0
    """0 turns clipping off."""


@dataclass(frozen=True)
class LossOptions:
    label_weight: Weight = 0.1
    """The weight of the classifier's cross-entropy."""
    pixel_weight: Weight = PIXEL_WEIGHT
    """Weighs the distance to the target of --degrade, --clean or --masks."""
    feature_weight: Weight = 4.0
    """Weighs the distance to that target's features."""
    lens: bool = True
    """On tiles with clean targets, train a restorer behind the prior."""
    last_steps: Count | None = None
    """Backpropagate through only this many of the last steps."""
    recompute: Literal["auto", "on", "off"] = "auto"
    """Activation checkpointing: keep one step's activations at a time."""


@dataclass(frozen=True)
class RlOptions:
    reward: str = "log-prob"
    """What should rise: log-prob, logit, margin, probability, or your module:function."""
    queries: Count | None = None
    """The most images to show to the classifier and the reward."""
    group: Count = 4
    """Rollouts an image for REINFORCE, in opposite pairs. 1 is the paper's per-step PPO."""
    rollouts: Count = 1
    """Under --group 1: compare this many rollouts of each image, in opposite pairs."""
    min_std: Weight = 0.0
    """Under --group 1: leave steps with less noise than this out of the loss."""
    exploration: Weight = 0.6
    """How far a rollout strays along each direction, as a share; under --group 1, in pixels."""
    tone_rate: Weight = 3.0
    """The gains' learning rate, as a multiple of --lr."""
    pixel_weight: Weight = PIXEL_WEIGHT
    """Weighs the distance to the target of --degrade, --clean or --masks. Needs a group."""
    lpips_weight: Weight = 0.0
    """The penalty on perceptual drift."""
    kl_weight: Weight = 0.0
    """The pull towards the untuned edit. Needs a group."""
    ppo_epochs: Count = 1
    """Updates a round."""
    clip: Positive = 1e-4
    """PPO's clip range, which binds from the second epoch."""

    def check(self) -> None:
        if self.reward not in REWARDS and not FUNCTION_NAME.fullmatch(self.reward):
            known = ", ".join(REWARDS)
            raise UserError(f"no --reward {self.reward}; use {known} or module:function")
        for name, count in {"--group": self.group, "--rollouts": self.rollouts}.items():
            if count > 1 and count % 2:
                raise UserError(f"{name} {count} can't be split into pairs; use an even number")
        if self.group > 1 and not self.exploration:
            raise UserError("a group's rollouts would all be the same; raise --exploration")


# The commands' configs. Only the code that wires a command takes a whole one.

# Headings that several groups share.
_DATA, _MODEL, _RUN = arg(name="data"), arg(name="model"), arg(name="run")


@dataclass(frozen=True)
class Config:
    def check(self) -> None:
        """Find the mistakes that need no model and no data."""
        for group in vars(self).values():
            if hasattr(group, "check"):
                group.check()


@dataclass(frozen=True)
class FitConfig(Config):
    trainer: ClassVar[str]

    dataset: Annotated[DataOptions, _DATA] = DataOptions()
    run: Annotated[RunOptions, _RUN] = RunOptions()
    optimiser: Annotated[OptimiserOptions, _RUN] = OptimiserOptions()
    hardware: Annotated[HardwareOptions, _RUN] = HardwareOptions()


@dataclass(frozen=True)
class TrainConfig(FitConfig):
    recipe: Recipe = "restore"
    """Sets the other defaults; see them with --recipe NAME --help."""
    augment: bool = False
    """Flip and jitter training images; for a restorer under --degrade, zoom too."""
    masks: bool = False
    """Use the data's masks, and learn to suppress the background."""
    anneal: bool = False
    """With --prompt oracle, fade its guidance to zero during training."""
    anchor_weight: Weight = 20.0
    """Holds a restorer still on a few bundled good photos, where the data has none."""
    policy: Literal["auto", GateKind] = "auto"
    """When to trust the edit. auto chooses on validation data."""
    damage: Annotated[DamageOptions, _DATA] = DamageOptions()
    model: Annotated[ClassifierOptions, _MODEL] = ClassifierOptions()
    edit: Annotated[EditorOptions, _MODEL] = EditorOptions()
    weights: Annotated[WeightOptions, _MODEL] = WeightOptions()

    def check(self) -> None:
        super().check()
        if self.edit.strength == 0:
            raise UserError("--strength 0 edits nothing, so nothing can be trained; raise it")
        if self.anneal and self.edit.prompt != "oracle":
            raise UserError("--anneal fades the oracle prompt; add --prompt oracle")


@dataclass(frozen=True)
class SftConfig(TrainConfig):
    """Train glasses by backpropagating through the editor and the classifier."""

    trainer: ClassVar[str] = "sft"

    loss: LossOptions = LossOptions()

    @property
    def has_clean_loss(self) -> bool:
        is_weighed = self.loss.pixel_weight + self.loss.feature_weight > 0
        return is_weighed and self.damage.leaves_clean_targets


@dataclass(frozen=True)
class RlConfig(TrainConfig):
    """Train glasses from rewards, with no gradient from the classifier."""

    trainer: ClassVar[str] = "rl"

    rl: RlOptions = RlOptions()

    def check(self) -> None:
        super().check()
        if self.rl.group == 1 and self.optimiser.batch * self.rl.rollouts < 2:
            raise UserError("PPO compares rollouts with each other; use --batch 2 or more")


@dataclass(frozen=True)
class SubsetOptions:
    limit: Count | None = None
    """Score a seeded, stratified subset of this many images."""
    corruptions: tuple[str, ...] = ()
    """Score only these of a benchmark's corruptions."""
    severities: tuple[int, ...] = ()
    """And only these severities."""


@dataclass(frozen=True)
class EvaluateConfig(Config):
    out: Path | None = None
    """The folder for results; by default one under results/."""
    recipe: Recipe | None = None
    """The edit to use when no run is given."""
    base: bool = True
    """Score the untuned prior too."""
    baselines: bool = False
    """Score simpler remedies too, such as a filter and fine-tuning the classifier."""
    train_data: Path | None = None
    """The data on which to fit a new probe or the baselines; by default the run's."""
    seed: int = 0
    dataset: Annotated[DataOptions, _DATA] = DataOptions()
    subset: Annotated[SubsetOptions, _DATA] = SubsetOptions()
    damage: Annotated[DamageOptions, _DATA] = DamageOptions()
    model: Annotated[ClassifierOptions, _MODEL] = ClassifierOptions()
    edit: Annotated[EditorOptions, _MODEL] = EditorOptions()
    hardware: HardwareOptions = HardwareOptions()
