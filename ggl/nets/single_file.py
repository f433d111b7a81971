"""Stable Diffusion 1.x in one file: the original names and no configs, turned into diffusers'."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from ggl.nets.config import SUPPORTED_PRIORS
from ggl.runtime.archive import read_tensors
from ggl.runtime.errors import UserError

Part = tuple[dict[str, Any], dict[str, Tensor]]  # a config and its weights

SCHEDULER = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    "set_alpha_to_one": False,
    "clip_sample": False,
}
_LAYERS = 2
_LEAVES = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
    "nin_shortcut": "conv_shortcut",
}
_UNET_ENDS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "middle_block.0": "mid_block.resnets.0",
    "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_VAE_PARTS = {
    "mid.block_1": "mid_block.resnets.0",
    "mid.block_2": "mid_block.resnets.1",
    "mid.attn_1.norm": "mid_block.attentions.0.group_norm",
    "mid.attn_1.proj_out": "mid_block.attentions.0.to_out.0",
    **{f"mid.attn_1.{x}": f"mid_block.attentions.0.to_{x}" for x in "qkv"},
    "norm_out": "conv_norm_out",
    "downsample": "downsamplers.0",
    "upsample": "upsamplers.0",
    "block": "resnets",
    "down": "down_blocks",
}


def _swap(name: str, table: dict[str, str]) -> str:
    """Replace whole dotted parts of a name."""
    dotted = f".{name}"
    for old, new in table.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:]


def _unet_name(name: str) -> str:
    name = _swap(name, _LEAVES | _UNET_ENDS)
    match = re.fullmatch(r"(input|output)_blocks\.(\d+)\.(\d)\.(.+)", name)
    if not match:
        return name
    side, rest = "down" if match[1] == "input" else "up", match[4]
    level, layer = divmod(int(match[2]) - (side == "down"), _LAYERS + 1)
    if rest.startswith(("op.", "conv.")):
        return f"{side}_blocks.{level}.{side}samplers.0.conv.{rest.partition('.')[2]}"
    return f"{side}_blocks.{level}.{'resnets' if match[3] == '0' else 'attentions'}.{layer}.{rest}"


def _widths(tensors: dict[str, Tensor], prefix: str) -> list[int]:
    pattern = re.compile(rf"{prefix}down_blocks\.\d\.resnets\.0\.conv1\.bias")
    return [len(tensors[name]) for name in sorted(tensors) if pattern.fullmatch(name)]


def _unet(original: dict[str, Tensor]) -> Part:
    tensors = {_unet_name(name): tensor for name, tensor in original.items()}
    widths = _widths(tensors, "")
    keys = tensors["mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"]
    kinds = ["CrossAttn"] * (len(widths) - 1) + [""]
    return {
        "in_channels": tensors["conv_in.weight"].shape[1],
        "out_channels": len(tensors["conv_out.bias"]),
        "sample_size": 64,
        "block_out_channels": widths,
        "cross_attention_dim": keys.shape[1],
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
    }, tensors


def _vae(original: dict[str, Tensor]) -> Part:
    tensors = {
        _swap(name, _LEAVES | _VAE_PARTS): tensor.squeeze() if ".attn_1." in name else tensor
        for name, tensor in original.items()
    }
    widths = _widths(tensors, r"encoder\.")
    last = len(widths) - 1  # the original numbers the decoder's levels from the output
    flipped = {f"up.{level}": f"up_blocks.{last - level}" for level in range(last + 1)}
    config = {"block_out_channels": widths, "layers_per_block": _LAYERS}
    return config, {_swap(name, flipped): tensor for name, tensor in tensors.items()}


def _text_encoder(tensors: dict[str, Tensor]) -> Part:
    tensors = {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
    vocabulary, width = tensors["embeddings.token_embedding.weight"].shape
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.bias"]),
        "num_hidden_layers": sum(name.endswith("fc1.bias") for name in tensors),
        "num_attention_heads": max(1, width // 64),
        "hidden_act": "quick_gelu",
    }, tensors


def read_single_file(path: Path) -> dict[str, Part]:
    tensors, _ = read_tensors(path)
    for prefix, kind in (
        ("conditioner.", "an SDXL"),
        ("cond_stage_model.model.", "a Stable Diffusion 2"),
        ("v_pred", "a v-prediction"),
    ):
        if any(name.startswith(prefix) for name in tensors):
            raise UserError(f"{path} is {kind} model, which isn't supported; {SUPPORTED_PRIORS}")

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    try:
        return {
            "unet": _unet(under("model.diffusion_model.")),
            "vae": _vae(under("first_stage_model.")),
            "text_encoder": _text_encoder(under("cond_stage_model.transformer.")),
        }
    except KeyError as error:
        raise UserError(
            f"{path} is not a whole Stable Diffusion 1.x checkpoint (no {error}); "
            "give one with a UNet, a VAE and a text encoder"
        ) from error
