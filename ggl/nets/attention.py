"""Self-attention over pixels, and Stable Diffusion's transformer with cross-attention."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ggl.ops.cpu_forms import attend, group_norm


def attend_in_heads(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    split = [rearrange(x, "b n (heads d) -> b heads n d", heads=heads) for x in (q, k, v)]
    return rearrange(attend(*split), "b heads n d -> b n (heads d)")


def to_tokens(x: Tensor) -> Tensor:
    return rearrange(x, "b c h w -> b (h w) c")


def to_image(tokens: Tensor, height: int) -> Tensor:
    return rearrange(tokens, "b (h w) c -> b c h w", h=height)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context_width: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias)
        self.to_k = nn.Linear(context_width, width, bias)
        self.to_v = nn.Linear(context_width, width, bias)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        q, k, v = self.to_q(tokens), self.to_k(context), self.to_v(context)
        return self.to_out(attend_in_heads(q, k, v, self.heads))


class PixelAttention(Attention):
    """Residual self-attention, as in DDPM and the VAE. It takes no notice of `context`."""

    def __init__(self, width: int, heads: int, groups: int, eps: float) -> None:
        super().__init__(width, heads, width, bias=True)
        self.group_norm = nn.GroupNorm(groups, width, eps)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        tokens = to_tokens(group_norm(x, self.group_norm))
        return x + to_image(super().forward(tokens, tokens), x.shape[2])


class GEGLU(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 2 * outputs)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, context_width: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, heads, width, bias=False)
        self.attn2 = Attention(width, heads, context_width, bias=False)
        # Checkpoints number the last layer 2, after a dropout that is always off.
        net = nn.Sequential(GEGLU(width, 4 * width), nn.Identity(), nn.Linear(4 * width, width))
        self.ff = nn.ModuleDict({"net": net})

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        tokens = tokens + self.attn1(normed, normed)
        tokens = tokens + self.attn2(self.norm2(tokens), context)
        return tokens + self.ff["net"](self.norm3(tokens))


class SpatialTransformer(nn.Module):
    def __init__(self, width: int, heads: int, groups: int, context_width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, 1e-6)
        self.proj_in = nn.Conv2d(width, width, 1)
        self.transformer_blocks = nn.ModuleList([TransformerBlock(width, heads, context_width)])
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        tokens = self.transformer_blocks[0](
            to_tokens(self.proj_in(group_norm(x, self.norm))), context
        )
        return x + self.proj_out(to_image(tokens, x.shape[2]))
