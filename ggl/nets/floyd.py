"""DeepFloyd IF, stage I: the same UNet, built of other blocks."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.nets.attention import PixelAttention, attend_in_heads, to_image, to_tokens
from ggl.nets.blocks import Conv3x3
from ggl.nets.config import UNetConfig
from ggl.nets.unet import UNet

_TEXT_GROUPS = 32


class ModulatedBlock(nn.Module):
    """A residual block that time scales and shifts, and that may change the resolution."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        config: UNetConfig,
        resample: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        super().__init__()
        self.resample = resample
        self.norm1 = nn.GroupNorm(config.groups, inputs, config.eps)
        self.conv1 = Conv3x3(inputs, outputs)
        self.time_emb_proj = nn.Linear(config.time_width, 2 * outputs)
        self.norm2 = nn.GroupNorm(config.groups, outputs, config.eps)
        self.conv2 = Conv3x3(outputs, outputs)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.time_emb_proj(time)[:, :, None, None].chunk(2, 1)
        h = self.conv1(self.resample(F.gelu(self.norm1(x))))
        h = self.conv2(F.gelu(self.norm2(h) * (1 + scale) + shift))
        return self.conv_shortcut(self.resample(x)) + h


class JointAttention(PixelAttention):
    """Each pixel attends to the text and to the other pixels at once."""

    def __init__(self, width: int, heads: int, groups: int, text_width: int) -> None:
        super().__init__(width, heads, groups, 1e-5)
        self.norm_cross = nn.GroupNorm(_TEXT_GROUPS, text_width)
        self.add_k_proj = nn.Linear(text_width, width)
        self.add_v_proj = nn.Linear(text_width, width)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        assert context is not None
        pixels, text = to_tokens(self.group_norm(x)), self.norm_cross(context.mT).mT
        k = torch.cat([self.add_k_proj(text), self.to_k(pixels)], 1)
        v = torch.cat([self.add_v_proj(text), self.to_v(pixels)], 1)
        mixed = attend_in_heads(self.to_q(pixels), k, v, self.heads)
        return x + to_image(self.to_out(mixed), x.shape[2])


class Pooling(nn.Module):
    """One vector for a prompt: its mean token attends to all of them."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.positional_embedding = nn.Parameter(torch.zeros(1, width))
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, width) for _ in range(3))

    def forward(self, text: Tensor) -> Tensor:
        summary = text.mean(1, keepdim=True) + self.positional_embedding
        text = torch.cat([summary, text], 1)
        q, k, v = self.q_proj(summary), self.k_proj(text), self.v_proj(text)
        return attend_in_heads(q, k, v, self.heads)[:, 0]


class FloydUNet(UNet):
    """Gives the noise, and then as many channels again for its variance."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__(config)
        assert config.text_width and config.context_width
        self.time_embedding.act = nn.GELU()
        self.encoder_hid_proj = nn.Linear(config.text_width, config.context_width)
        self.add_embedding = nn.Sequential()
        self.add_embedding.norm1 = nn.LayerNorm(config.text_width)
        self.add_embedding.pool = Pooling(config.text_width, config.pooling_heads)
        self.add_embedding.proj = nn.Linear(config.text_width, config.time_width)
        self.add_embedding.norm2 = nn.LayerNorm(config.time_width)
        self.conv_out = Conv3x3(config.widths[0], 2 * config.channels)

    def resnet(self, inputs: int, outputs: int) -> nn.Module:
        return ModulatedBlock(inputs, outputs, self.config)

    def attention(self, width: int, heads: int) -> nn.Module:
        assert self.config.context_width
        return JointAttention(width, heads, self.config.groups, self.config.context_width)

    def resampler(self, width: int, up: bool) -> nn.Module:
        double, halve = (
            partial(F.interpolate, scale_factor=2.0),
            partial(F.avg_pool2d, kernel_size=2),
        )
        return ModulatedBlock(width, width, self.config, double if up else halve)

    def conditions(self, time: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return F.gelu(time + self.add_embedding(context)), self.encoder_hid_proj(context)

    def last_activation(self, h: Tensor) -> Tensor:
        return F.gelu(self.conv_norm_out(h))
