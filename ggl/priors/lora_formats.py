"""Other tools' LoRA files: peft's, diffusers', kohya's, and the two of the paper's authors."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ggl.runtime.archive import read_tensors
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import read_json

_DIFFUSERS_CONFIG = "lora_adapter_metadata"
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?:unet\.|(?P<kohya>lora_unet_))?(?P<layer>.+?)"
    r"(?:[._]lora[._](?P<factor>A|B|down|up)(?:\.default)?\.weight|\.alpha)"
)
_PARTS = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
_TEXT_ENCODER = ("lora_te", "text_encoder")
# kohya writes underscores for dots. These names have underscores of their own.
_WHOLE_NAMES = re.compile(
    r"(?:down|up|transformer)_blocks|mid_block|to_(?:q|k|v|out)|proj_(?:in|out)|time_emb_proj"
    r"|time_embedding|linear_\d|conv_(?:in|out|shortcut)|[^_]+"
)


def _settings(path: Path) -> dict[str, Any]:
    """peft's config, from beside the file or from diffusers' metadata."""
    if (beside := path.with_name("adapter_config.json")).is_file():
        return read_json(beside)
    stored = json.loads(read_tensors(path)[1].get(_DIFFUSERS_CONFIG, "{}"))
    return {key.removeprefix("unet."): value for key, value in stored.items()}


def _alpha(layer: str, rank: int, settings: dict[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    special = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha = next(special, settings.get("lora_alpha", rank))
    return float(alpha * rank**0.5 if settings.get("use_rslora") else alpha)


def imported(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under our names. What we can't apply is refused, never dropped."""
    ours = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if key.startswith(_TEXT_ENCODER):
            raise UserError(f"{path} adapts the text encoder ({key}); use a UNet-only LoRA")
        if not match:
            raise UserError(
                f"{path} holds {key}, which is no part of a plain LoRA; "
                "DoRA, LoHa, LoKr and whole models can't be applied"
            )
        layer = match["layer"]
        layer = ".".join(_WHOLE_NAMES.findall(layer)) if match["kohya"] else layer
        layer = re.sub(r"to_out$", "to_out.0", layer.replace(".processor", ""))
        ours[f"{layer}.{_PARTS[match['factor']]}"] = tensor.float()
    if not ours:
        raise UserError(f"{path} holds no tensors; give another file")
    settings = _settings(path)
    downs = {key.removesuffix(".down"): t for key, t in ours.items() if key.endswith(".down")}
    lacking = [layer for layer in downs if f"{layer}.alpha" not in ours]
    if lacking and "lora_alpha" not in settings:
        say(f"{path} stores no alpha; using alpha = rank")
    for layer in lacking:
        ours[f"{layer}.alpha"] = torch.tensor(_alpha(layer, len(downs[layer]), settings))
    return ours


def exported(tensors: dict[str, Tensor]) -> bytes:
    """A file for diffusers. Alpha is folded in, so that no reader can lose it."""
    theirs = {}
    for layer in (key.removesuffix(".down") for key in tensors if key.endswith(".down")):
        down, up, alpha = (tensors[f"{layer}.{part}"].float() for part in ("down", "up", "alpha"))
        theirs[f"unet.{layer}.lora_A.weight"] = down.contiguous()
        theirs[f"unet.{layer}.lora_B.weight"] = (up * alpha / len(down)).contiguous()
    return save(theirs, {"format": "pt"})
