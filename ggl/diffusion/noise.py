"""Randomness that depends on a key alone, never on the batch, the order or the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ggl.runtime.seeds import generator


class Noise:
    """One stream of Gaussian noise an image."""

    def __init__(self, seed: int, image_ids: Iterable[int]) -> None:
        self.streams = [generator("noise", seed, image_id) for image_id in image_ids]

    def __call__(self, like: Tensor) -> Tensor:
        draws = [torch.randn(like.shape[1:], generator=stream) for stream in self.streams]
        return torch.stack(draws).to(like.device)
