"""Prompts to what the UNet is conditioned on. The empty prompt asks for nothing."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ggl.runtime.archive import read_tensors
from ggl.runtime.errors import UserError

Embed = Callable[[str], Tensor]
# Start and end tokens close CLIP's vocabulary, and Stable Diffusion pads with the end token.
_START, _END = -2, -1
_T5_TOKENS = 77


class TextConditioning:
    """Runs on the CPU, once a prompt, so the text encoder takes no device memory."""

    def __init__(self, embed: Embed) -> None:
        self._embed = lru_cache(maxsize=1024)(lambda prompt, device: embed(prompt).to(device))

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        return torch.stack([self._embed(prompt, device) for prompt in prompts])


def clip_text(load_encoder: Callable[[], nn.Module], load_tokenizer: Callable[[], Any]) -> Embed:
    load_encoder, load_tokenizer = cache(load_encoder), cache(load_tokenizer)

    def embed(prompt: str) -> Tensor:
        encoder: Any = load_encoder()
        length = encoder.config.max_position_embeddings
        if prompt:
            options = {"padding": "max_length", "max_length": length, "truncation": True}
            ids = load_tokenizer()(prompt, **options).input_ids
        else:  # a single-file checkpoint brings no tokenizer, and the empty prompt needs none
            ids = [encoder.config.vocab_size + i for i in [_START] + [_END] * (length - 1)]
        return encoder(torch.tensor([ids])).last_hidden_state[0]

    return embed


def t5_text(folder: Callable[[], Path]) -> Embed:
    @cache
    def load() -> tuple[Any, Any]:
        from transformers import AutoTokenizer, T5EncoderModel

        root = folder()
        try:
            encoder = T5EncoderModel.from_pretrained(root / "text_encoder", use_safetensors=True)
            return encoder, AutoTokenizer.from_pretrained(root / "tokenizer")
        except Exception as error:  # transformers has no error type of its own
            raise UserError(
                f"can't load T5 from {root} ({type(error).__name__}); add its text_encoder and "
                "tokenizer folders, or give saved --embeddings"
            ) from error

    def embed(prompt: str) -> Tensor:
        encoder, tokenizer = load()
        options = {"padding": "max_length", "max_length": _T5_TOKENS, "truncation": True}
        tokens = tokenizer(prompt.lower().strip(), return_tensors="pt", **options)
        return encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state[0].float()

    return embed


def saved_text(path: Path, width: int) -> Embed:
    """From a safetensors file whose keys are the prompts."""
    tensors = read_tensors(path)[0]
    shapes = {tensor.squeeze(0).shape for tensor in tensors.values()}
    if len(shapes) != 1 or shapes.pop()[1:] != (width,):
        raise UserError(f"{path} doesn't fit this prior; save each prompt as [77, {width}]")

    def embed(prompt: str) -> Tensor:
        if prompt not in tensors:
            raise UserError(f"{path} has no embedding for {prompt!r}; add one under that key")
        return tensors[prompt].squeeze(0).float()

    return embed


def one_hot(classes: list[str]) -> Embed:
    def embed(prompt: str) -> Tensor:
        if prompt and prompt not in classes:
            known = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
            raise UserError(f"the prior knows no class {prompt!r}; prompt it with one of: {known}")
        return torch.tensor([float(prompt == name) for name in classes])

    return embed
