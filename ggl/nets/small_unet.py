"""The diffusion lab's UNet, small enough to train from scratch on a CPU."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.diffusion.schedule import Schedule

SIZE_MULTIPLE = 4
_TIME_WAVES = 8


@dataclass(frozen=True)
class SmallConfig:
    channels: int
    sample_size: int
    width: int
    classes: int = 0  # none: it takes no prompt


def _activated(layer: nn.Conv2d | nn.ConvTranspose2d, name: str = "conv") -> nn.Sequential:
    norm = nn.BatchNorm2d(layer.out_channels)
    return nn.Sequential(OrderedDict({name: layer, "norm": norm, "act": nn.GELU()}))


def _conv_block(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        _activated(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), "conv1"),  # a LoRA target
        _activated(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)),
    ]


def _down_block(inputs: int, outputs: int) -> nn.Sequential:
    halve = _activated(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False))
    return nn.Sequential(halve, *_conv_block(outputs, outputs))


def _up_block(inputs: int, outputs: int) -> nn.Sequential:
    double = _activated(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False))
    return nn.Sequential(double, *_conv_block(outputs, outputs))


def _embedding(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.Linear(outputs, outputs))


class SmallUNet(nn.Module):
    """Image to image. By itself, it is the single-step denoiser."""

    def __init__(self, config: SmallConfig) -> None:
        super().__init__()
        self.config = config
        width, side = config.width, config.sample_size // SIZE_MULTIPLE
        self.first = nn.Sequential(*_conv_block(config.channels, width))
        self.down1, self.down2 = _down_block(width, width), _down_block(width, 2 * width)
        self.unflatten = nn.Sequential(
            nn.Linear(2 * width, 2 * width * side**2, bias=False),
            nn.Unflatten(1, (2 * width, side, side)),
            nn.BatchNorm2d(2 * width),
            nn.GELU(),
        )
        self.up1, self.up2 = _up_block(4 * width, width), _up_block(2 * width, width)
        self.last = nn.Sequential(*_conv_block(2 * width, width))
        self.conv_out = nn.Conv2d(width, config.channels, 3, padding=1)

    @property
    def dtype(self) -> torch.dtype:
        return self.unflatten.get_parameter("0.weight").dtype

    def forward(self, x: Tensor, gain: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        """`gain` and `shift` [B, 3 x width] act after the unflattening and the first upsampling."""
        width = self.config.width

        def conditioned(h: Tensor, channels: slice) -> Tensor:
            h = h if gain is None else h * gain[:, channels, None, None]
            return h if shift is None else h + shift[:, channels, None, None]

        full = self.first(x.to(self.dtype).contiguous(memory_format=torch.channels_last))
        half = self.down1(full)
        quarter = self.down2(half)
        h = self.unflatten(F.gelu(quarter.mean((2, 3))))
        if h.shape != quarter.shape:  # glasses may work at another size than the prior's own
            h = F.interpolate(h, quarter.shape[2:])
        h = conditioned(h, slice(2 * width)).contiguous(memory_format=torch.channels_last)
        h = conditioned(self.up1(torch.cat([h, quarter], 1)), slice(2 * width, None))
        h = self.up2(torch.cat([h, half], 1))
        return self.conv_out(self.last(torch.cat([h, full], 1))).to(x.dtype)


class SmallDDPM(nn.Module):
    """The same UNet as a noise predictor, told the timestep and perhaps a one-hot class."""

    def __init__(self, config: SmallConfig, schedule: Schedule) -> None:
        super().__init__()
        self.config = config
        self.unet = SmallUNet(config)
        self.time_embedding = _embedding(2 * _TIME_WAVES, 3 * config.width)
        self.class_embedding = None
        if config.classes:
            self.class_embedding = _embedding(config.classes, 3 * config.width)
        # Not a submodule: casting the network to half precision must leave the schedule alone.
        self.alpha_bar, self.length = schedule.alpha_bar, schedule.length

    def velocity(self, x: Tensor, t: Tensor, context: Tensor | None) -> Tensor:
        dtype = self.unet.dtype
        angles = t.reshape(-1, 1) / self.length * 2 ** torch.arange(_TIME_WAVES, device=x.device)
        shift = self.time_embedding(torch.cat([angles.sin(), angles.cos()], 1).to(dtype))
        gain = None
        if self.class_embedding is not None:
            context = x.new_zeros(1, self.config.classes) if context is None else context
            gain = 1 + self.class_embedding(context.to(dtype))
        return self.unet(x, gain, shift)

    def forward(self, x: Tensor, t: Tensor | int, context: Tensor | None = None) -> Tensor:
        """The noise in x. A `context` [B, classes] of zeros, or none, asks for no class."""
        t = torch.as_tensor(t, device=x.device)
        alpha_bar = self.alpha_bar(t).to(x.dtype)
        return (1 - alpha_bar).sqrt() * x + alpha_bar.sqrt() * self.velocity(x, t, context)
