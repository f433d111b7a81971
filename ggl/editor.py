"""Image in, edited image out. The editor never sees a label."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggl import hardware
from ggl.diffusion.guidance import guided
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import EpsFn, Step, sample
from ggl.errors import UserError
from ggl.hub import absolute_name
from ggl.prior import Prior, PriorFiles
from ggl.settings import CIFAR_PRIOR, SMALL_IMAGE, STABLE_DIFFUSION, Edit, Options
from ggl.tone import Tone

_LARGEST_PIXEL_SIZE = 128  # attention over more pixels than this is too slow for a default
_LARGEST_FOR_A_BLACK_BOX = 512


class Start(NamedTuple):
    originals: Tensor
    images: Tensor  # after the tone, at the input's size
    x0: Tensor  # the same, in the prior's space
    x: Tensor  # the sampler's first state


class Oracle(NamedTuple):
    """A prompt for each image, with a guidance scale in place of the edit's own."""

    prompts: list[str]
    guidance: float


Prompts = Oracle | list[str] | None


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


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
        self.unet = hardware.compiled(self.prior.unet)
        if not self.prior.codec.lossless:
            self.decode = hardware.compiled(self.prior.codec.decode)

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

    def start(self, originals: Tensor, noise: Noise) -> Start:
        images = self.tone(originals) if self.tone else originals
        working = resized(images, (self.edit.size, self.edit.size))
        # The tone learns through `finish`; a gradient through the VAE's encoder isn't worth it.
        working = working if self.prior.codec.lossless else working.detach()
        x0 = self.encode(working, None if self.restores else noise)
        noised = self.prior.schedule.noised(x0, self.times[0])
        x = noised.mean if self.restores else noised.sample(noise(x0))
        return Start(originals, images, x0, x)

    def steps(
        self, x: Tensor, noise: Noise, prompts: Prompts = None, min_std: float = 0.0, first: int = 0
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
        return start.images + resized(change, size)

    def walk(
        self, start: Start, noise: Noise, prompts: Prompts = None, last_steps: int | None = None
    ) -> Tensor:
        """The sampler's last state. Gradients, if they are on, pass through the `last_steps`."""
        count = len(self.times) - 1
        steps, tracking = self.steps(start.x, noise, prompts), torch.is_grad_enabled()
        for remaining in range(count, 0, -1):
            with torch.set_grad_enabled(tracking and remaining <= (last_steps or count)):
                x = next(steps).x_next
        return x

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
        start = self.start(images, noise)
        return self.finish(start, self.walk(start, noise, prompts, last_steps)).clamp(0, 1)


def default_prior(options: Options, side: int) -> tuple[PriorFiles, int]:
    """The prior for images of this side, and the size at which it should work."""
    files = PriorFiles(options.prior or (CIFAR_PRIOR if side <= SMALL_IMAGE else STABLE_DIFFUSION))
    fitted = min(side, _LARGEST_PIXEL_SIZE) // files.size_multiple * files.size_multiple
    return files, files.native_size if files.vae else max(files.native_size, fitted)


def load_size(edit: Edit | None, image_side: int, classifier_size: int | None) -> int:
    """The side at which images are loaded: enough for the prior and for the classifier."""
    working = edit.size if edit else 0
    if classifier_size is None:  # a user's own may take nothing but its data's size
        return min(image_side, max(working, _LARGEST_FOR_A_BLACK_BOX))
    return max(working, min(image_side, classifier_size))


def with_flags(edit: Edit, options: Options) -> Edit:
    """`edit`, changed by the flags that were given. An oracle prompt is never stored in it."""
    names = ("prior", "size", "steps", "strength", "eta", "guidance", "prompt")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    edit = replace(edit, **given)
    prompt = "" if edit.prompt == "oracle" else edit.prompt
    return replace(edit, prior=absolute_name(edit.prior), prompt=prompt)


def check_edit(edit: Edit, files: PriorFiles, oracle: bool = False) -> None:
    files.check_prompt("oracle" if oracle else edit.prompt)
    if edit.size % files.size_multiple:
        raise UserError(f"--size {edit.size} won't fit; use a multiple of {files.size_multiple}")
    times = files.schedule.times(edit.steps, edit.strength, direct=edit.recipe == "restore")
    if edit.steps > files.schedule.length or len(times.unique()) < len(times):
        raise UserError(f"--steps {edit.steps} is more than the schedule has room for; lower it")
