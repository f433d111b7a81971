"""Classifier-free guidance, as a wrapper around the noise predictor."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggl.diffusion.sampler import EpsFn
from ggl.diffusion.schedule import noise_and_variance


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
        eps = without + scale * (with_prompt - without)
        if eps.shape == x.shape:
            return eps
        # A learned variance is the prompt's own: only the noise is exaggerated.
        return torch.cat([noise_and_variance(eps, x)[0], noise_and_variance(with_prompt, x)[1]], 1)

    return eps_fn
