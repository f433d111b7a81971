"""Read diffusers' network configs, and refuse by name whatever our networks don't implement."""

from dataclasses import dataclass
from typing import Any

from ggl.runtime.errors import UserError

# Options that change the maths, each with the values that we implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "act_fn": ("silu", "swish"),
    "addition_embed_type": (),
    "add_attention": (True,),
    "attention_type": ("default",),
    "attn_norm_num_groups": (),
    "center_input_sample": (False,),
    "class_embed_type": (),
    "conv_in_kernel": (3,),
    "conv_out_kernel": (3,),
    "downsample_type": ("conv",),
    "dual_cross_attention": (False,),
    "encoder_hid_dim": (),
    "latents_mean": (),
    "mid_block_add_attention": (True,),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D"),
    "num_class_embeds": (),
    "only_cross_attention": (False,),
    "prediction_type": ("epsilon",),
    "rescale_betas_zero_snr": (False,),
    "resnet_out_scale_factor": (1,),
    "resnet_skip_time_act": (False,),
    "resnet_time_scale_shift": ("default",),
    "shift_factor": (),
    "time_cond_proj_dim": (),
    "time_embedding_act_fn": (),
    "time_embedding_dim": (),
    "time_embedding_type": ("positional",),
    "timestep_post_act": (),
    "trained_betas": (),
    "transformer_layers_per_block": (1,),
    "upsample_type": ("conv",),
    "use_linear_projection": (False,),
    "beta_schedule": ("linear", "scaled_linear", "squaredcos_cap_v2"),
}
_BLOCKS = {
    f"{kind}{side}Block2D" for kind in ("", "Attn", "CrossAttn") for side in ("Down", "Up")
} | {"DownEncoderBlock2D", "UpDecoderBlock2D"}
# DeepFloyd IF's stage I must have these, in place of the values above.
_FLOYD = {
    "act_fn": "gelu",
    "addition_embed_type": "text",
    "cross_attention_norm": "group_norm",
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "resnet_time_scale_shift": "scale_shift",
}
_FLOYD_BLOCKS = {
    name
    for s in ("Down", "Up")
    for name in (f"Resnet{s}sampleBlock2D", f"SimpleCrossAttn{s}Block2D")
}
SUPPORTED_PRIORS = (
    "use Stable Diffusion 1.x, DeepFloyd IF's stage I, or a DDPM like google/ddpm-cifar10-32"
)


def _is_floyd(config: dict[str, Any]) -> bool:
    matches = all(config.get(key) == value for key, value in _FLOYD.items())
    return matches and bool(config.get("encoder_hid_dim"))


def refuse_unsupported(config: dict[str, Any]) -> None:
    if config.get("addition_embed_type") == "text_time":
        raise UserError(f"SDXL models are not supported; {SUPPORTED_PRIORS}")
    settled = {*_FLOYD, "encoder_hid_dim"} if _is_floyd(config) else ()
    for key, values in _IMPLEMENTED.items():
        if key not in settled and config.get(key) is not None and config[key] not in values:
            raise UserError(f"a prior with {key}={config[key]} isn't supported; {SUPPORTED_PRIORS}")
    for block in (*config.get("down_block_types", ()), *config.get("up_block_types", ())):
        if block not in (_FLOYD_BLOCKS if settled else _BLOCKS):
            raise UserError(f"a prior with {block} isn't supported; {SUPPORTED_PRIORS}")


@dataclass(frozen=True)
class UNetConfig:
    channels: int
    sample_size: int
    widths: tuple[int, ...]
    heads: tuple[int, ...]
    down_attention: tuple[bool, ...]
    up_attention: tuple[bool, ...]
    layers: int
    groups: int
    eps: float
    context_width: int | None
    downsample_padding: int
    cosine_first: bool
    frequency_shift: float
    text_width: int | None  # T5's, for DeepFloyd IF alone
    pooling_heads: int

    @property
    def time_width(self) -> int:
        return 4 * self.widths[0]

    @staticmethod
    def from_diffusers(config: dict[str, Any]) -> UNetConfig:
        refuse_unsupported(config)
        is_floyd = _is_floyd(config)
        if config["in_channels"] * (1 + is_floyd) != config["out_channels"]:
            raise UserError(f"inpainting and upscaling UNets won't load; {SUPPORTED_PRIORS}")
        widths = tuple(config["block_out_channels"])
        context_width = config.get("cross_attention_dim")
        head_dim = config.get("attention_head_dim", 8)
        if context_width and not is_floyd:  # Stable Diffusion's "head dim" counts the heads
            heads = tuple(head_dim) if isinstance(head_dim, list) else (head_dim,) * len(widths)
        else:
            heads = tuple(width // (head_dim or width) for width in widths)
        return UNetConfig(
            channels=config["in_channels"],
            sample_size=config["sample_size"],
            widths=widths,
            heads=heads,
            down_attention=tuple("Attn" in name for name in config["down_block_types"]),
            up_attention=tuple("Attn" in name for name in config["up_block_types"]),
            layers=config.get("layers_per_block", 2),
            groups=config.get("norm_num_groups", 32),
            eps=config.get("norm_eps", 1e-5),
            context_width=context_width,
            downsample_padding=config.get("downsample_padding", 1),
            cosine_first=config.get("flip_sin_to_cos", True),
            frequency_shift=config.get("freq_shift", 0),
            text_width=config.get("encoder_hid_dim"),
            pooling_heads=config.get("addition_embed_type_num_heads", 64),
        )


@dataclass(frozen=True)
class VAEConfig:
    latent_channels: int
    widths: tuple[int, ...]
    layers: int
    groups: int
    scaling_factor: float

    @staticmethod
    def from_diffusers(config: dict[str, Any]) -> VAEConfig:
        refuse_unsupported(config)
        return VAEConfig(
            latent_channels=config.get("latent_channels", 4),
            widths=tuple(config["block_out_channels"]),
            layers=config.get("layers_per_block", 1),
            groups=config.get("norm_num_groups", 32),
            scaling_factor=config.get("scaling_factor", 0.18215),
        )
