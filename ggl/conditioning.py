"""Prompts to the embeddings that the UNet attends to."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

# Start and end tokens close CLIP's vocabulary, and Stable Diffusion pads with the end token.
_START, _END = -2, -1


class TextConditioning:
    """Runs on the CPU, once a prompt, so the text encoder takes no device memory."""

    def __init__(self, encoder: Callable[[], nn.Module], tokenizer: Callable[[], Any]) -> None:
        self._encoder = cache(encoder)
        self._tokenizer = tokenizer
        self._embed = lru_cache(maxsize=1024)(self._encode)

    @torch.no_grad()
    def _encode(self, prompt: str, device: torch.device) -> Tensor:
        encoder: Any = self._encoder()
        length = encoder.config.max_position_embeddings
        if prompt:
            options = {"padding": "max_length", "max_length": length, "truncation": True}
            ids = self._tokenizer()(prompt, **options).input_ids
        else:  # a single-file checkpoint brings no tokenizer, and the empty prompt needs none
            ids = [encoder.config.vocab_size + i for i in [_START] + [_END] * (length - 1)]
        return encoder(torch.tensor([ids])).last_hidden_state[0].to(device)

    def __call__(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        return torch.stack([self._embed(prompt, device) for prompt in prompts])
