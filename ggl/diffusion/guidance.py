"""Classifier-free guidance, as a wrapper around the noise predictor."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggl.diffusion.sampler import EpsFn


def guided(
    network: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    conditional: Tensor | None,
    unconditional: Tensor | None,
    scale: float,
) -> EpsFn:
    """Scale 0 is unconditional and 1 conditional; both run one branch, as does having no prompt."""
    if conditional is None or unconditional is None or scale in (0, 1):
        context = unconditional if conditional is None or scale == 0 else conditional
        return lambda x, t: network(x, t, context)
    both = torch.cat([unconditional, conditional])

    def eps_fn(x: Tensor, t: Tensor) -> Tensor:
        without, with_prompt = network(torch.cat([x, x]), t, both).chunk(2)
        return without + scale * (with_prompt - without)

    return eps_fn
