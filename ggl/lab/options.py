"""What the lab's commands can be told. Imports nothing heavy, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import tyro

from ggl.config import DeviceOptions, LoopOptions
from ggl.runtime.errors import UserError
from ggl.runtime.hub import check_model_name

MOST_IMAGES = 100_000


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(DeviceOptions):
    prior: tyro.conf.Positional[str]
    """mnist, a run of train-prior, a hub name, a diffusers folder or an SD 1.x file."""
    out: Path
    """The folder for the pictures."""
    overwrite: bool = False
    """Replace files that --out already holds."""
    prompt: str = ""
    """Text, or a class for a class-conditioned prior."""
    guidance: float = 5.0
    """0 ignores the prompt, 1 follows it, and more exaggerates it."""
    steps: int = 25
    eta: float = 1.0
    """The sampler's randomness: 0 is DDIM and 1 is DDPM."""
    embeddings: Path | None = None
    """A .safetensors file of embeddings, keyed by prompt, in place of the text encoder."""
    count: int = 4
    """Images to draw."""

    def check(self) -> None:
        super().check()
        check_model_name(self.prior)
        if self.count > MOST_IMAGES:
            raise UserError(f"--count {self.count} is over the limit of {MOST_IMAGES:,}; lower it")


@dataclass(frozen=True)
class PriorOptions(LoopOptions):
    """Train a small denoiser or diffusion model from scratch, on a labelled data set."""

    trainer: ClassVar[str] = "prior"

    kind: Literal["class", "time", "denoiser"] = "class"
    """A DDPM that takes a class, one that doesn't, or a single-step denoiser."""
    width: int = 32
    """The UNet's channels at full resolution."""
    size: int | None = None
    """Pixels a side; by default the images' own, up to 32."""
    sigma: float = 0.5
    """The noise on which a denoiser trains."""
    label_dropout: float = 0.1
    """The share of images shown without their class, so that guidance works."""
    batch: int = 64
    """Images an update."""
    lr: float = 4e-3
    validations: int = 5
    """How many times to validate and draw samples, evenly over the run."""

    def usual_length(self, on_sample: bool) -> dict[str, Any]:
        return {"epochs": 5.0}

    def check(self) -> None:
        super().check()
        if self.data is None:
            raise UserError("train-prior needs images; try --data mnist --download")
        if self.micro_batch:
            raise UserError("BatchNorm takes the whole batch at once; lower --batch instead")
        if self.batch < 2:
            raise UserError("BatchNorm compares images with each other; use --batch 2 or more")
        if self.size and (self.size % 4 or not 8 <= self.size <= 128):
            raise UserError(f"--size {self.size} won't fit; use a multiple of 4, from 8 to 128")
