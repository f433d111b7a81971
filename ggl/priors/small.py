"""The file that train-prior writes: a small network's weights, and how to build it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ggl.diffusion.schedule import Schedule
from ggl.nets.small_unet import SmallConfig, SmallDDPM, SmallUNet
from ggl.nets.weights import fill, place
from ggl.runtime import devices
from ggl.runtime.archive import read_archive, write_archive
from ggl.runtime.errors import UserError
from ggl.runtime.hub import own_prior_file
from ggl.runtime.records import record


@dataclass(frozen=True)
class SmallPrior:
    config: SmallConfig
    scheduler: dict[str, Any] | None  # a single-step denoiser has none
    classes: list[str]  # its prompts
    weights: dict[str, Tensor] = field(default_factory=dict)

    def network(self, schedule: Schedule | None = None) -> SmallUNet | SmallDDPM:
        """Not yet filled with the weights."""
        if self.scheduler is None:
            return SmallUNet(self.config)
        return SmallDDPM(self.config, schedule or Schedule(self.scheduler))

    def save(self, path: Path) -> None:
        header = {"unet": asdict(self.config), "scheduler": self.scheduler, "classes": self.classes}
        write_archive(path, {"weights": self.weights}, header)


@dataclass(frozen=True)
class _Header:
    format: int
    unet: SmallConfig
    scheduler: dict[str, Any] | None
    classes: tuple[str, ...]


def read_small_prior(name: str) -> SmallPrior | None:
    """None if the name is of another tool's model."""
    path = own_prior_file(name)
    groups, header = read_archive(path) if path else ({}, None)
    if header is None:
        return None
    if "unet" not in header:
        raise UserError(f"{name} is not a prior; give a model, or a run of ggl train-prior")
    found = record(_Header, header, path)
    return SmallPrior(found.unet, found.scheduler, list(found.classes), groups.get("weights", {}))


def load_denoiser(run: str | Path, device: str | torch.device = "auto") -> nn.Module:
    """A single-step denoiser, from noisy images [B, C, H, W] of the range [0, 1] to clean ones."""
    small = read_small_prior(str(run))
    if small is None or small.scheduler is not None:
        raise UserError(f"{run} is no denoiser; train one with ggl train-prior --kind denoiser")
    network = small.network()
    fill(network, small.weights, run)
    place(network, devices.pick_device(device), torch.float32)
    return network
