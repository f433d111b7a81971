"""Convolutional pieces that the UNet and the VAE share."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.ops import winograd
from ggl.ops.group_norm import group_norm_silu


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if winograd.pays(x, self.weight):
            return winograd.convolve(x, self.weight, self.bias)
        return super().forward(x)


class ResnetBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, groups: int, eps: float, time_width: int | None = None
    ) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, inputs, eps)
        self.conv1 = Conv3x3(inputs, outputs)
        self.time_emb_proj = nn.Linear(time_width, outputs) if time_width else None
        self.norm2 = nn.GroupNorm(groups, outputs, eps)
        self.conv2 = Conv3x3(outputs, outputs)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.conv1(group_norm_silu(x, self.norm1))
        if self.time_emb_proj is not None:
            h = h + self.time_emb_proj(time)[:, :, None, None]
        return self.conv_shortcut(x) + self.conv2(group_norm_silu(h, self.norm2))


class Downsample(nn.Module):
    def __init__(self, width: int, padding: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2, padding=padding)
        self.pads_one_side = padding == 0

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.pads_one_side else x)


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv3x3(width, width)
        self.folded: tuple[Tensor, Tensor] | None = None  # the weight, and its 4x4 form

    def fold(self) -> None:
        """Taps that read copies of one pixel can be added up first: 4 products an output, not 9."""
        if isinstance(self.conv, Conv3x3):  # and no LoRA has wrapped it
            weight = self.conv.weight
            taps = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]).float()
            kernel = weight.float().transpose(0, 1).flatten(2) @ torch.kron(taps, taps).T
            kernel = kernel.to(weight.dtype).unflatten(2, (4, 4))
            self.folded = weight, kernel.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        weight = getattr(self.conv, "weight", None)
        if self.folded and self.folded[0] is weight and not winograd.pays(x, weight):
            return F.conv_transpose2d(x, self.folded[1], self.conv.bias, stride=2, padding=1)
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


class Stage(nn.Module):
    """The layers at one resolution. Its owner decides the order in which they run."""

    def __init__(self) -> None:
        super().__init__()
        self.resnets = nn.ModuleList()
        self.attentions = nn.ModuleList()
        self.downsamplers = nn.ModuleList()
        self.upsamplers = nn.ModuleList()


def stage_list(stages: list[Stage]) -> list[Stage]:
    """A ModuleList whose element type the type checker still knows."""
    return cast(list[Stage], nn.ModuleList(stages))
