"""A frozen diffusion model: UNet, schedule, codec and, if it takes prompts, text conditioning."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ggl.config import STABLE_DIFFUSION
from ggl.data.listing import Class
from ggl.data.names import prompts_for
from ggl.diffusion.schedule import Schedule
from ggl.nets import single_file
from ggl.nets.config import UNetConfig, VAEConfig, refuse_unsupported
from ggl.nets.floyd import FloydUNet
from ggl.nets.small_unet import SIZE_MULTIPLE, SmallDDPM
from ggl.nets.unet import UNet
from ggl.nets.vae import VAE
from ggl.nets.weights import fill, place
from ggl.priors import lora
from ggl.priors.codec import LatentCodec, PixelCodec
from ggl.priors.conditioning import Embed, TextConditioning, clip_text, one_hot, saved_text, t5_text
from ggl.priors.small import read_small_prior
from ggl.runtime import devices
from ggl.runtime.archive import read_tensors
from ggl.runtime.errors import UserError
from ggl.runtime.hub import PICKLE_SUFFIXES, check_model_name, model_folder, read_json, weights_file

_CONFIGS = ["config.json", "scheduler_config.json", "*/config.json", "scheduler/*", "tokenizer/*"]
_T5_FILES = ["tokenizer/*", "text_encoder/*.json", "text_encoder/model-*.safetensors"]
_STEMS = {
    "unet": "diffusion_pytorch_model",
    "vae": "diffusion_pytorch_model",
    "text_encoder": "model",
}


@dataclass
class Prior:
    unet: UNet | SmallDDPM
    schedule: Schedule
    codec: PixelCodec | LatentCodec
    text: TextConditioning | None

    @property
    def device(self) -> torch.device:
        return self.schedule.alpha_bars.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the frozen weights, which come before any LoRA's."""
        return next(self.unet.parameters()).dtype

    @property
    def size(self) -> int:
        """The side of the images that it was trained on."""
        return self.unet.config.sample_size * self.codec.scale


def vae_dtype(dtype: torch.dtype) -> torch.dtype:
    """Stable Diffusion's VAE can overflow fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


class PriorFiles:
    """A prior's configs, checked without loading its weights."""

    def __init__(self, name: str) -> None:
        check_model_name(name)
        self.name = name
        self._single: dict[str, single_file.Part] = {}
        self._small = small = read_small_prior(name)
        self.vae: VAEConfig | None = None
        if small is None:
            self._read_configs(name)
            return
        if small.scheduler is None:
            raise UserError(f"{name} only denoises; use ggl train-prior --kind class or time")
        self.schedule, self.takes_prompts = Schedule(small.scheduler), bool(small.classes)
        self.native_size, self.size_multiple = small.config.sample_size, SIZE_MULTIPLE

    def _read_configs(self, name: str) -> None:
        if Path(name).is_file():
            self._single = single_file.read_single_file(Path(name))  # mapped, not yet read
            self.configs = {part: config for part, (config, _) in self._single.items()}
            scheduler = single_file.SCHEDULER
        else:
            folder = model_folder(name, _CONFIGS)
            self._parts = {part: part for part in _STEMS if (folder / part).is_dir()}
            if "unet" not in self._parts:  # early DDPM repositories keep everything at the top
                self._parts = {"unet": ""}
            self.configs = {
                part: read_json(folder / sub / "config.json") for part, sub in self._parts.items()
            }
            nested = "scheduler" if self._parts["unet"] else ""
            scheduler = read_json(folder / nested / "scheduler_config.json")
        refuse_unsupported(scheduler)
        self.schedule = Schedule(scheduler)
        self.unet = UNetConfig.from_diffusers(self.configs["unet"])
        self.vae = VAEConfig.from_diffusers(self.configs["vae"]) if "vae" in self.configs else None
        self.takes_prompts = self.unet.context_width is not None
        if Path(name).is_dir():
            for part, sub in self._parts.items():
                is_t5 = part == "text_encoder" and self.unet.text_width  # which may never load
                if not is_t5 and any(
                    p.suffix in PICKLE_SUFFIXES for p in Path(name, sub).iterdir()
                ):
                    weights_file(Path(name, sub), _STEMS[part])  # refuse pickles now, not later
        is_latent = self.takes_prompts and not self.unet.text_width
        if is_latent and not (self.vae and "text_encoder" in self.configs):
            raise UserError(f"{name} lacks its vae or text_encoder folder; give a complete model")
        scale = 2 ** (len(self.vae.widths) - 1) if self.vae else 1
        self.native_size = self.unet.sample_size * scale
        self.size_multiple = 2 ** (len(self.unet.widths) - 1) * scale

    def tensors(self, part: str) -> dict[str, Tensor]:
        if self._small:
            return self._small.weights
        if self._single:
            return self._single[part][1]
        sub, stem = self._parts[part], _STEMS[part]
        folder = model_folder(self.name, [Path(sub, f"{stem}.safetensors").as_posix()])
        if not (folder / sub / f"{stem}.safetensors").exists():
            folder = model_folder(self.name, [Path(sub, f"{stem}.fp16.safetensors").as_posix()])
        return read_tensors(weights_file(folder / sub, stem))[0]

    def text_encoder(self) -> nn.Module:
        from transformers import CLIPTextConfig, CLIPTextModel

        config = CLIPTextConfig(**self.configs["text_encoder"])
        with torch.device("meta"):
            encoder: Any = CLIPTextModel(config)
        # Files and transformers releases differ on whether names start with "text_model."
        model = getattr(encoder, "text_model", encoder)
        tensors = {
            name.removeprefix("text_model."): tensor.float()
            for name, tensor in self.tensors("text_encoder").items()
            if not name.endswith("position_ids")
        }
        fill(model, tensors, f"the text encoder of {self.name}")
        model.embeddings.position_ids = torch.arange(config.max_position_embeddings)[None]
        return encoder.eval()

    def tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        name = self.name
        if self._single:
            beside = Path(name).parent
            name = str(beside) if (beside / "tokenizer").is_dir() else STABLE_DIFFUSION
        try:
            return CLIPTokenizer.from_pretrained(model_folder(name, ["tokenizer/*"]) / "tokenizer")
        except (UserError, OSError, ValueError) as error:
            raise UserError(
                f"prompts need a tokenizer; put SD 1.5's tokenizer folder in or beside {self.name}"
            ) from error

    def _network(self) -> UNet | SmallDDPM:
        with torch.device("meta"):
            if self._small:
                return SmallDDPM(self._small.config, self.schedule)
            return FloydUNet(self.unet) if self.unet.text_width else UNet(self.unet)

    def _embed(self, embeddings: Path | None) -> Embed | None:
        if embeddings:
            if self._small or not self.unet.context_width:
                raise UserError(f"{self.name} takes no text; drop --embeddings")
            return saved_text(embeddings, self.unet.text_width or self.unet.context_width)
        if not self.takes_prompts:
            return None
        if self._small:
            return one_hot(self._small.classes)
        if self.unet.text_width:
            return t5_text(partial(model_folder, self.name, _T5_FILES))
        return clip_text(self.text_encoder, self.tokenizer)

    def check_prompt(self, prompt: str) -> None:
        if prompt and not self.takes_prompts:
            raise UserError(f"{self.name} takes no prompt; drop --prompt or use Stable Diffusion")

    def oracle_prompts(self, classes: Sequence[Class]) -> list[str]:
        """A small prior's only prompts are its classes."""
        if self._small:
            return [str(label) for label in classes]
        return prompts_for(classes, "A clear photo of {name}")

    def check_targets(self, targets: str) -> None:
        if not lora.targeted(self._network(), targets):
            raise UserError(f"{self.name} has no {targets} layer to adapt; add --targets wide")

    def check_lora(self, tensors: dict[str, Tensor]) -> None:
        """Find a LoRA that doesn't fit, without loading weights."""
        if tensors:
            lora.load(self._network(), tensors)

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        merged: dict[str, Tensor] | None = None,
        embeddings: Path | None = None,
    ) -> Prior:
        """The prior, with the LoRA tensors `merged` folded into its weights."""
        unet, embed = self._network(), self._embed(embeddings)
        fill(unet, self.tensors("unet"), f"the UNet of {self.name}")
        lora.load(unet, merged or {})
        lora.merge(unet)
        place(unet, device, dtype)
        codec: PixelCodec | LatentCodec = PixelCodec(unet.config.channels)
        if self.vae:
            with torch.device("meta"):
                vae = VAE(self.vae)
            fill(vae, self.tensors("vae"), f"the VAE of {self.name}")
            place(vae, device, vae_dtype(dtype))
            codec = LatentCodec(vae)
        text = TextConditioning(embed) if embed else None
        return Prior(unet, self.schedule.to(device), codec, text)


def load_prior(
    name: str | Path,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    embeddings: str | Path | None = None,
) -> Prior:
    """Load a prior from a hub name, a diffusers folder, an SD 1.x file, a run, or mnist."""
    chosen = devices.pick_device(device)
    saved = Path(embeddings) if embeddings else None
    return PriorFiles(str(name)).load(chosen, dtype or devices.pick_dtype(chosen), None, saved)
