"""What the lab's commands can be told. Imports no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import tyro

from ggl.config import Config, DeviceOptions, FitConfig
from ggl.runtime.errors import UserError
from ggl.runtime.hub import check_model_name
from ggl.runtime.records import Count, Positive, Range, Share, Weight

ImageCount = Annotated[int, Range(1, 100_000)]


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Config):
    prior: tyro.conf.Positional[str]
    """mnist, a run of train-prior, a hub name, a diffusers folder or an SD 1.x file."""
    out: Path
    """The folder for the pictures."""
    overwrite: bool = False
    """Replace files that --out already holds."""
    prompt: str = ""
    """Text, or a class for a class-conditioned prior."""
    guidance: Weight = 5.0
    """0 ignores the prompt, 1 follows it, and more exaggerates it."""
    steps: Count = 25
    eta: Share = 1.0
    """The sampler's randomness: 0 is DDIM and 1 is DDPM."""
    embeddings: Path | None = None
    """A .safetensors file of embeddings, keyed by prompt, in place of the text encoder."""
    count: ImageCount = 4
    """Images to draw."""
    seed: int = 0
    hardware: DeviceOptions = DeviceOptions()

    def check(self) -> None:
        check_model_name(self.prior)


@dataclass(frozen=True)
class NetworkOptions:
    kind: Literal["class", "time", "denoiser"] = "class"
    """A DDPM that takes a class, one that doesn't, or a single-step denoiser."""
    width: Count = 32
    """The UNet's channels at full resolution."""
    size: Annotated[int, Range(8, 128)] | None = None
    """Pixels a side; by default the images' own, up to 32."""
    sigma: Positive = 0.5
    """The noise on which a denoiser trains."""
    label_dropout: Share = 0.1
    """The share of images shown without their class, so that guidance works."""

    def unused_flags(self) -> dict[str, str]:
        reasons = {} if self.kind == "denoiser" else {"sigma": "it is for --kind denoiser"}
        return reasons | (
            {} if self.kind == "class" else {"label_dropout": "it is for --kind class"}
        )


@dataclass(frozen=True)
class PriorConfig(FitConfig):
    """Train a small denoiser or diffusion model from scratch, on a labelled data set."""

    trainer: ClassVar[str] = "prior"

    network: NetworkOptions = NetworkOptions()

    def check(self) -> None:
        super().check()
        if self.dataset.data is None:
            raise UserError("train-prior needs images; try --data mnist --download")
        if self.hardware.micro_batch:
            raise UserError("BatchNorm takes the whole batch at once; lower --batch instead")
        if self.optimiser.batch < 2:
            raise UserError("BatchNorm compares images with each other; use --batch 2 or more")
        if (size := self.network.size) and size % 4:
            raise UserError(f"--size {size} won't fit; use a multiple of 4")
