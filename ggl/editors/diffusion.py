"""Editing with a prior: turn the image into a noisy state, sample, and turn the state back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggl.data.filters import resized
from ggl.diffusion.guidance import guided
from ggl.diffusion.noise import in_advance
from ggl.diffusion.sampler import EpsFn, sample
from ggl.diffusion.schedule import Schedule
from ggl.editors.configs import DenoiseConfig, DiffusionConfig
from ggl.editors.editor import Context, Editor, Whole
from ggl.editors.gains import Gains
from ggl.priors.loading import Prior
from ggl.runtime.compiling import Compiler


class Start(NamedTuple):
    x: Tensor  # the sampler's first state
    x0: Tensor  # the input in the prior's space, with no noise
    images: Tensor  # the input at its own size, after the exposure gains
    whole: Whole


def sampler_times(config: DiffusionConfig, schedule: Schedule) -> Tensor:
    return schedule.times(config.steps, config.strength, direct=isinstance(config, DenoiseConfig))


class DiffusionEditor(Editor):
    """A subclass supplies `encode` and `decode`, the two ends of the sampler."""

    config: DiffusionConfig

    def __init__(self, config: DiffusionConfig, prior: Prior, gains: Gains | None = None) -> None:
        super().__init__()
        self.config, self.prior, self.unet, self.gains = config, prior, prior.unet, gains
        self.times = sampler_times(config, prior.schedule)
        self.last_steps: int | None = None  # gradients pass through this many; None is all
        self.recomputes = False  # keep one step's activations at a time
        self.run_unet: Callable[..., Tensor] = prior.unet.__call__
        self.run_decoder: Callable[[Tensor], Tensor] = prior.codec.decode

    def encode(self, images: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """From images at the prior's size to `Start.x` and `Start.x0`."""
        raise NotImplementedError

    def decode(self, x: Tensor, start: Start) -> Tensor:
        """From the sampler's last state to images of the input's size."""
        raise NotImplementedError

    def forward(self, images: Tensor, context: Context) -> Tensor:
        count = len(self.times) - 1
        if count == 0:  # strength 0
            return images
        start, eps_fn = self.start(images, context), self.eps_fn(images.shape[0], context)
        schedule, tracking = self.prior.schedule, torch.is_grad_enabled()
        noise = in_advance(context.noise, start.x, count if self.config.eta else 0)
        steps = sample(eps_fn, schedule, start.x, self.times, self.config.eta, noise)
        for remaining in range(count, 0, -1):
            with torch.set_grad_enabled(tracking and remaining <= (self.last_steps or count)):
                x = next(steps).x_next
        return self.decode(x, start)

    def expose(self, images: Tensor, context: Context) -> Tensor:
        return self.gains.expose(images, context.whole_of(images)) if self.gains else images

    def start(self, images: Tensor, context: Context) -> Start:
        whole = context.whole_of(images)
        images = self.expose(images, context._replace(whole=whole))
        working = resized(images, (self.config.size, self.config.size))
        if not self.prior.codec.lossless:  # a gradient through the VAE's encoder isn't worth it
            working = working.detach()
        return Start(*self.encode(working, context), images, whole)

    def eps_fn(self, count: int, context: Context) -> EpsFn:
        """The noise predictor for `count` images, guided by their prompts."""
        text, device = self.prior.text, self.prior.device
        prompts = context.prompts or [self.config.prompt]
        guidance = self.config.guidance if context.guidance is None else context.guidance

        def embedded(texts: list[str]) -> Tensor | None:
            found = text(texts, device) if text else None
            return None if found is None else found.expand(count, *found.shape[1:])

        empty, given = embedded([""]), embedded(prompts) if any(prompts) else None
        return guided(self._predict_noise, given, empty, guidance)

    def _predict_noise(self, x: Tensor, t: Tensor, text: Tensor | None) -> Tensor:
        # The same layout and gradient flag at every step, so that one compiled graph serves all.
        x, t = x.contiguous(memory_format=torch.channels_last), t.clone()
        if not torch.is_grad_enabled():
            return self.run_unet(x, t, text)
        if not x.requires_grad:
            x = x.detach().requires_grad_()
        if self.recomputes:
            return checkpoint(
                self.run_unet, x, t, text, use_reentrant=False, preserve_rng_state=False
            )
        return self.run_unet(x, t, text)

    def compile_networks(self, compiler: Compiler) -> None:
        self.run_unet = compiler(self.unet.forward)
        if not self.prior.codec.lossless:
            self.run_decoder = compiler(self.prior.codec.decode)
