"""Anagrams and hybrids (Geng, Park and Owens, 2024), as wrappers around noise predictors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ggl.data.filters import blurred
from ggl.diffusion.sampler import EpsFn
from ggl.diffusion.schedule import noise_and_variance


class View(NamedTuple):
    """A way of looking at an image that only moves its pixels, so that noise stays noise."""

    show: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]


def _turned(quarters: int) -> View:
    return View(lambda x: x.rot90(quarters, (2, 3)), lambda x: x.rot90(-quarters, (2, 3)))


def _flipped(axis: int) -> View:
    return View(lambda x: x.flip(axis), lambda x: x.flip(axis))


UPRIGHT = _turned(0)
VIEWS = {
    "flip": _flipped(2),
    "mirror": _flipped(3),
    "rotate90": _turned(1),  # anticlockwise
    "rotate180": _turned(2),
    "rotate270": _turned(3),
}


def anagram_of(eps_fns: Sequence[EpsFn], views: Sequence[View]) -> EpsFn:
    """The mean of the predictions, each made in its own view."""

    def eps_fn(x: Tensor, t: Tensor) -> Tensor:
        pairs = zip(eps_fns, views, strict=True)
        return torch.stack([view.undo(fn(view.show(x), t)) for fn, view in pairs]).mean(0)

    return eps_fn


def hybrid_of(far: EpsFn, near: EpsFn, sigma: float) -> EpsFn:
    """The low frequencies of one prediction and the high frequencies of the other."""

    def eps_fn(x: Tensor, t: Tensor) -> Tensor:
        low, low_variance = noise_and_variance(far(x, t), x)
        high, high_variance = noise_and_variance(near(x, t), x)
        eps = high + blurred(low - high, sigma)
        return torch.cat([eps, (low_variance + high_variance) / 2], 1)

    return eps_fn
