"""Randomness that depends on a key alone, never on the batch, the order or the device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ggl.data.dataset import as_pixels, content_id
from ggl.runtime.devices import upload
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import generator
from ggl.runtime.tracing import is_being_traced


class Noise:
    """One stream of Gaussian noise an image."""

    def __init__(self, seed: int, image_ids: Iterable[int]) -> None:
        self.streams = [generator("noise", seed, image_id) for image_id in image_ids]

    def __call__(self, like: Tensor) -> Tensor:
        draws = [torch.randn(like.shape[1:], generator=stream) for stream in self.streams]
        return upload(torch.stack(draws), like.device)


class ContentNoise:
    """Keyed by each image's pixels. Most editors draw none, so they are hashed only on demand."""

    def __init__(self, images: Tensor) -> None:
        self.images = images
        self.noise: Noise | None = None

    def __call__(self, like: Tensor) -> Tensor:
        if is_being_traced():
            raise UserError(
                "these glasses seed their noise from the pixels, so they can't be a graph"
            )
        self.noise = self.noise or Noise(0, map(content_id, as_pixels(self.images)))
        return self.noise(like)


def in_advance(
    noise: Callable[[Tensor], Tensor], like: Tensor, count: int
) -> Callable[[Tensor], Tensor]:
    """The next `count` draws, made now so that a sampling loop has nothing to upload."""
    draws = iter([noise(like) for _ in range(count)])
    return lambda _: next(draws)
