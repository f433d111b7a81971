"""One noise-predicting UNet for Stable Diffusion 1.5 and for pixel-space DDPMs."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.nets.attention import PixelAttention, SpatialTransformer
from ggl.nets.blocks import Downsample, ResnetBlock, Stage, Upsample, conv3x3, stage_list
from ggl.nets.config import UNetConfig


class NoAttention(nn.Module):
    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        return x


class UNet(nn.Module):
    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        time_width = 4 * widths[0]

        def add_layer(stage: Stage, inputs: int, level: int, attends: bool) -> None:
            width, heads, groups = widths[level], config.heads[level], config.groups
            stage.resnets.append(ResnetBlock(inputs, width, groups, config.eps, time_width))
            if not attends:
                stage.attentions.append(NoAttention())
            elif config.context_width:
                stage.attentions.append(
                    SpatialTransformer(width, heads, groups, config.context_width)
                )
            else:
                stage.attentions.append(PixelAttention(width, heads, groups, config.eps))

        self.time_embedding = nn.Sequential(
            OrderedDict(
                linear_1=nn.Linear(widths[0], time_width),
                act_1=nn.SiLU(),
                linear_2=nn.Linear(time_width, time_width),
                act_2=nn.SiLU(),  # every block wants this, so it runs once here
            )
        )
        self.conv_in = conv3x3(config.channels, widths[0])

        skips = [widths[0]]
        down = [Stage() for _ in widths]
        for level, stage in enumerate(down):
            for _ in range(config.layers):
                add_layer(stage, skips[-1], level, config.down_attention[level])
                skips.append(widths[level])
            if level < last:
                stage.downsamplers.append(Downsample(widths[level], config.downsample_padding))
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
                stage.upsamplers.append(Upsample(width))
        self.up_blocks = stage_list(up)

        self.conv_norm_out = nn.GroupNorm(config.groups, width, config.eps)
        self.conv_out = conv3x3(width, config.channels)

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
        context = None if context is None else context.to(dtype)

        h = self.conv_in(x.to(dtype).contiguous(memory_format=torch.channels_last))
        skips = [h]
        for stage in self.down_blocks:
            for resnet, attention in zip(stage.resnets, stage.attentions, strict=True):
                h = attention(resnet(h, time), context)
                skips.append(h)
            for downsample in stage.downsamplers:
                h = downsample(h)
                skips.append(h)
        middle = self.mid_block
        for resnet, attention in zip(middle.resnets, middle.attentions, strict=True):
            h = attention(resnet(h, time), context)
        for stage in self.up_blocks:
            for resnet, attention in zip(stage.resnets, stage.attentions, strict=True):
                h = attention(resnet(torch.cat([h, skips.pop()], dim=1), time), context)
            for upsample in stage.upsamplers:
                h = upsample(h)
        return self.conv_out(F.silu(self.conv_norm_out(h))).to(x.dtype)
