"""Image in, edited image out. The editor never sees a label."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggl.data.filters import THUMBNAIL, resized
from ggl.diffusion.guidance import guided
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import EpsFn, Step, sample
from ggl.editors.gains import Tone
from ggl.editors.tiled import by_tiles
from ggl.priors.codec import Draw
from ggl.priors.loading import Prior
from ggl.recipes import Edit
from ggl.runtime import devices


class Start(NamedTuple):
    originals: Tensor  # for the tone to look at; always whole, even if the rest is a tile
    images: Tensor  # after the tone, at the input's size
    x0: Tensor  # the same, in the prior's space
    x: Tensor  # the sampler's first state


class Oracle(NamedTuple):
    """A prompt for each image, with a guidance scale in place of the edit's own."""

    prompts: list[str]
    guidance: float


Prompts = Oracle | list[str] | None


def _repeated(prompts: Prompts, times: int) -> Prompts:
    if isinstance(prompts, Oracle):
        return Oracle(prompts.prompts * times, prompts.guidance)
    return prompts and prompts * times


class Editor:
    """`paper` adds noise and samples it away. `restore` takes the corruption to be the noise."""

    def __init__(self, prior: Prior, edit: Edit, tone: Tone | None = None) -> None:
        self.prior, self.edit, self.tone = prior, edit, tone
        self.restores = edit.recipe == "restore"
        self.times = prior.schedule.times(edit.steps, edit.strength, direct=self.restores)
        self.recomputes = False
        self.unet: Callable[..., Tensor] = prior.unet
        self.encode: Callable[..., Tensor] = prior.codec.encode
        self.decode: Callable[[Tensor], Tensor] = prior.codec.decode

    def compile(self) -> None:
        self.unet = devices.compiled(self.prior.unet)
        if not self.prior.codec.lossless:
            self.decode = devices.compiled(self.prior.codec.decode)

    def _network(self, x: Tensor, t: Tensor, context: Tensor | None) -> Tensor:
        # The same layout and gradient flag at every step, so that one compiled graph serves all.
        x, t = x.contiguous(memory_format=torch.channels_last), t.clone()
        if not torch.is_grad_enabled():
            return self.unet(x, t, context)
        if not x.requires_grad:
            x = x.detach().requires_grad_()
        if self.recomputes:
            return checkpoint(self.unet, x, t, context, use_reentrant=False)
        return self.unet(x, t, context)

    def eps_fn(self, count: int, prompts: Prompts = None) -> EpsFn:
        text, device, guidance = self.prior.text, self.prior.device, self.edit.guidance
        if isinstance(prompts, Oracle):
            prompts, guidance = prompts
        prompts = prompts or [self.edit.prompt] * count
        empty = text([""] * count, device) if text else None
        given = text(prompts, device) if text and any(prompts) else None
        return guided(self._network, given, empty, guidance)

    def toned(self, originals: Tensor) -> Tensor:
        return self.tone(originals) if self.tone else originals

    def start(self, originals: Tensor, noise: Draw, images: Tensor | None = None) -> Start:
        images = self.toned(originals) if images is None else images
        working = resized(images, (self.edit.size, self.edit.size))
        # The tone learns through `finish`; a gradient through the VAE's encoder isn't worth it.
        working = working if self.prior.codec.lossless else working.detach()
        x0 = self.encode(working, None if self.restores else noise)
        noised = self.prior.schedule.noised(x0, self.times[0])
        x = noised.mean if self.restores else noised.sample(noise(x0))
        return Start(originals, images, x0, x)

    def steps(
        self, x: Tensor, noise: Draw, prompts: Prompts = None, min_std: float = 0.0, first: int = 0
    ) -> Iterator[Step]:
        eps_fn, times = self.eps_fn(len(x), prompts), self.times[first:]
        return sample(eps_fn, self.prior.schedule, x, times, self.edit.eta, noise, min_std)

    def finish(self, start: Start, x: Tensor) -> Tensor:
        """The edit, which may stray outside [0, 1]."""
        size = start.images.shape[2:]
        if not self.restores:
            return resized(self.decode(x), size)
        # Only the difference is applied, so neither the VAE nor the working size costs detail.
        change = self.decode(x) - self.decode(start.x0)
        if self.tone:
            before = resized(start.images, change.shape[2:])
            change = self.tone.refocused(start.originals, before, change)
            if self.tone.lens:
                return self.tone.lens(start.originals, start.images, change, self.prior.dtype)
            if self.tone.fine and self.edit.tile:
                coarse, after = resized(before, size), resized(before + change, size)
                return self.tone.fine(coarse, after, start.images - coarse)
        return start.images + resized(change, size)

    def walk(
        self, start: Start, noise: Draw, prompts: Prompts = None, last_steps: int | None = None
    ) -> Tensor:
        """The sampler's last state. Gradients, if they are on, pass through the `last_steps`."""
        count = len(self.times) - 1
        steps, tracking = self.steps(start.x, noise, prompts), torch.is_grad_enabled()
        for remaining in range(count, 0, -1):
            with torch.set_grad_enabled(tracking and remaining <= (last_steps or count)):
                x = next(steps).x_next
        return x

    def patch(
        self,
        originals: Tensor,
        images: Tensor,
        noise: Draw,
        prompts: Prompts,
        last_steps: int | None,
    ) -> Tensor:
        """From toned `images` that the prior takes in one piece, to their edit."""
        start = self.start(originals, noise, images)
        return self.finish(start, self.walk(start, noise, prompts, last_steps))

    def unclamped(
        self,
        originals: Tensor,
        noise: Noise,
        prompts: Prompts = None,
        last_steps: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The images after the tone, which sees each one whole, and after the edit."""
        images, count = self.toned(originals), len(originals)
        if not self.edit.tile:
            return images, self.patch(originals, images, noise, prompts, last_steps)

        def edit_tiles(tiles: Tensor) -> Tensor:
            times = len(tiles) // count

            def draw(like: Tensor) -> Tensor:
                return torch.cat([noise(part) for part in like.split(count)])

            whole = thumbnails.repeat(times, 1, 1, 1)
            return self.patch(whole, tiles, draw, _repeated(prompts, times), last_steps)

        thumbnails = resized(originals, THUMBNAIL)
        batch = devices.micro_batch_for(images.device, self.edit.size, training=True)
        tile = self.edit.tile
        if self.tone and self.tone.lens:  # it would take a wide, flat margin for blur
            tile = min(tile, max(self.edit.size, min(images.shape[2:])))
        return images, by_tiles(edit_tiles, images, tile, batch)

    def __call__(
        self,
        images: Tensor,
        noise: Noise,
        prompts: Prompts = None,
        last_steps: int | None = None,
    ) -> Tensor:
        """Edit images in [0, 1]."""
        if len(self.times) == 1:
            return images
        return self.unclamped(images, noise, prompts, last_steps)[1].clamp(0, 1)
