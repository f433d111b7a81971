"""One noise-predicting UNet for Stable Diffusion 1.5 and for pixel-space DDPMs."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.nets.attention import PixelAttention, SpatialTransformer
from ggl.nets.blocks import Conv3x3, Downsample, ResnetBlock, Stage, Upsample, stage_list
from ggl.nets.config import UNetConfig
from ggl.ops.group_norm import group_norm_silu


class NoAttention(nn.Module):
    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        return x


class UNet(nn.Module):
    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        widths, last = config.widths, len(config.widths) - 1

        def add_layer(stage: Stage, inputs: int, level: int, attends: bool) -> None:
            width, heads = widths[level], config.heads[level]
            stage.resnets.append(self.resnet(inputs, width))
            stage.attentions.append(self.attention(width, heads) if attends else NoAttention())

        self.time_embedding = nn.Sequential(
            OrderedDict(
                linear_1=nn.Linear(widths[0], config.time_width),
                act=nn.SiLU(),
                linear_2=nn.Linear(config.time_width, config.time_width),
            )
        )
        self.conv_in = Conv3x3(config.channels, widths[0])

        skips = [widths[0]]
        down = [Stage() for _ in widths]
        for level, stage in enumerate(down):
            for _ in range(config.layers):
                add_layer(stage, skips[-1], level, config.down_attention[level])
                skips.append(widths[level])
            if level < last:
                stage.downsamplers.append(self.resampler(widths[level], up=False))
                skips.append(widths[level])
        self.down_blocks = stage_list(down)

        self.mid_block = Stage()
        add_layer(self.mid_block, widths[last], last, attends=True)
        add_layer(self.mid_block, widths[last], last, attends=False)

        width = widths[last]
        up = [Stage() for _ in widths]
        for index, stage in enumerate(up):
            level = last - index
            for _ in range(config.layers + 1):
                add_layer(stage, width + skips.pop(), level, config.up_attention[index])
                width = widths[level]
            if level > 0:
                stage.upsamplers.append(self.resampler(width, up=True))
        self.up_blocks = stage_list(up)

        self.conv_norm_out = nn.GroupNorm(config.groups, width, config.eps)
        self.conv_out = Conv3x3(width, config.channels)

    def resnet(self, inputs: int, outputs: int) -> nn.Module:
        config = self.config
        return ResnetBlock(inputs, outputs, config.groups, config.eps, config.time_width)

    def attention(self, width: int, heads: int) -> nn.Module:
        config = self.config
        if config.context_width:
            return SpatialTransformer(width, heads, config.groups, config.context_width)
        return PixelAttention(width, heads, config.groups, config.eps)

    def resampler(self, width: int, up: bool) -> nn.Module:
        return Upsample(width) if up else Downsample(width, self.config.downsample_padding)

    def conditions(self, time: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return F.silu(time), context  # every block wants the activation, so it runs once here

    def last_activation(self, h: Tensor) -> Tensor:
        return group_norm_silu(h, self.conv_norm_out)

    def sinusoids(self, t: Tensor) -> Tensor:
        half = self.config.widths[0] // 2
        ramp = torch.arange(half, device=t.device) / (half - self.config.frequency_shift)
        angles = t.reshape(-1, 1).float() * torch.exp(-math.log(10_000) * ramp)
        waves = [angles.sin(), angles.cos()]
        return torch.cat(waves[::-1] if self.config.cosine_first else waves, dim=1)

    def forward(self, x: Tensor, t: Tensor | int, context: Tensor | None = None) -> Tensor:
        """The noise in x [B, C, H, W] at timestep t (one, or one an image), in x's dtype."""
        dtype = self.conv_norm_out.weight.dtype
        time = self.time_embedding(self.sinusoids(torch.as_tensor(t, device=x.device)).to(dtype))
        time, context = self.conditions(time, None if context is None else context.to(dtype))

        h = self.conv_in(x.to(dtype).contiguous(memory_format=torch.channels_last))
        skips = [h]
        for stage in self.down_blocks:
            for resnet, attention in zip(stage.resnets, stage.attentions, strict=True):
                h = attention(resnet(h, time), context)
                skips.append(h)
            for downsample in stage.downsamplers:
                h = downsample(h, time)
                skips.append(h)
        middle = self.mid_block
        for resnet, attention in zip(middle.resnets, middle.attentions, strict=True):
            h = attention(resnet(h, time), context)
        for stage in self.up_blocks:
            for resnet, attention in zip(stage.resnets, stage.attentions, strict=True):
                h = attention(resnet(torch.cat([h, skips.pop()], dim=1), time), context)
            for upsample in stage.upsamplers:
                h = upsample(h, time)
        return self.conv_out(self.last_activation(h)).to(x.dtype)
