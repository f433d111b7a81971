"""Diffusion-driven adaptation (Gao et al., 2023), on our sampler and prior."""

import torch
import torch.nn.functional as F

from ggl.diffusion.noise import Noise


def low_pass(x, factor):
    small = F.interpolate(x, scale_factor=1 / factor, mode="bicubic", antialias=True)
    return F.interpolate(small, x.shape[2:], mode="bicubic")


@torch.enable_grad()
def dda(prior, batch, strength, factor, weight, steps=50):
    """Noise the image, then sample back while pulling each estimate's coarse shape towards it."""
    schedule, noise = prior.schedule, Noise(0, batch.ids)
    times = schedule.times(steps, strength, direct=True)
    reference = prior.codec.encode(batch.images)
    x = schedule.noised(reference, times[0]).sample(noise(reference))
    for index, t in enumerate(times[:-1]):
        x = x.detach().requires_grad_()
        eps = prior.unet(x, t)
        estimate = schedule.transition(x, eps, t, times[-1], 0.0).mean
        distances = low_pass(estimate - reference, factor).flatten(1).norm(dim=1)
        (pull,) = torch.autograd.grad(distances.sum(), x)
        x = schedule.transition(x, eps, t, times[index + 1], 1.0).sample(noise(x)) - weight * pull
    return prior.codec.decode(x.detach()).clamp(0, 1)
