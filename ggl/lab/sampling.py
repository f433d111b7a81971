"""Everything that a prior can draw. Each is a setting or a wrapper of the one sampler."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.data.filters import blurred, resized
from ggl.diffusion.guidance import guided
from ggl.diffusion.illusions import UPRIGHT, VIEWS, anagram_of, hybrid_of
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import EpsFn, Project, sample
from ggl.lab.options import SamplingConfig
from ggl.priors.loading import Prior, PriorFiles
from ggl.runtime import devices
from ggl.runtime.console import progress
from ggl.runtime.errors import UserError

Prompt = str | Sequence[str]  # one for all the images, or one each
HYBRID_BLUR = 1 / 18  # of the image's side


@dataclass(frozen=True)
class Lab:
    """Results are [count, 3, H, W] in [0, 1]. Image N depends on the seed and on N alone."""

    prior: Prior
    steps: int = SamplingConfig.steps
    guidance: float = SamplingConfig.guidance
    eta: float = SamplingConfig.eta
    seed: int = 0
    micro_batch: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.steps <= self.prior.schedule.length:
            most = self.prior.schedule.length
            raise UserError(f"--steps {self.steps} is impossible; give a number from 1 to {most}")

    def eps_fn(self, prompt: Prompt, rows: range) -> EpsFn:
        prior = self.prior
        prompts = [prompt if isinstance(prompt, str) else prompt[row] for row in rows]
        if prior.text is None:
            if any(prompts):
                raise UserError("this prior takes no prompt; drop it, or try the prior mnist")
            return guided(prior.unet, None, None, 0)
        given = prior.text(prompts, prior.device) if any(prompts) else None
        return guided(prior.unet, given, prior.text([""] * len(rows), prior.device), self.guidance)

    def encode(self, image: Tensor) -> Tensor:
        """One image [3, H, W], at the prior's size and in its space."""
        if image.ndim != 3 or len(image) != 3 or not image.is_floating_point():
            raise UserError(f"expected a float image [3, H, W], not {list(image.shape)}")
        working = resized(image[None].to(self.prior.device, torch.float32), [self.prior.size] * 2)
        return self.prior.codec.encode(working)

    def denoise(
        self, eps_fn: EpsFn, x: Tensor, times: Tensor, noise: Noise, project: Project | None = None
    ) -> Tensor:
        steps = sample(eps_fn, self.prior.schedule, x, times, self.eta, noise, project=project)
        return self.prior.codec.decode(deque(steps, maxlen=1)[0].x_next).clamp(0, 1)

    @torch.no_grad()
    def _draw(
        self,
        count: int,
        eps_for: Callable[[range], EpsFn],
        x0: Tensor | None = None,
        strength: float = 1.0,
        free: Tensor | None = None,
    ) -> Tensor:
        """From noise, or from `x0` noised. Where a `free` mask is given, all else stays `x0`."""
        prior, schedule = self.prior, self.prior.schedule
        times, side = schedule.times(self.steps, strength), prior.size // prior.codec.scale

        def draw(rows: range) -> Tensor:
            noise = Noise(self.seed, rows)
            shape = len(rows), prior.unet.config.channels, side, side
            x = noise(torch.empty(shape, device=prior.device))

            def project(x: Tensor, t: Tensor) -> Tensor:
                assert x0 is not None and free is not None
                return torch.where(free, x, schedule.noised(x0, t).sample(noise(x)))

            if free is not None:
                return self.denoise(eps_for(rows), project(x, times[0]), times, noise, project)
            x = x if x0 is None else schedule.noised(x0, times[0]).sample(x)
            return self.denoise(eps_for(rows), x, times, noise)

        size = self.micro_batch or devices.micro_batch_for(prior.device, prior.size, True)
        parts = []
        with progress("sampling", count) as bar:
            for start in range(0, count, size):
                parts.append(draw(range(count)[start : start + size]).cpu())
                bar.update(len(parts[-1]))
        return torch.cat(parts)

    def generate(self, prompt: Prompt = "", count: int = 1) -> Tensor:
        """With a list of prompts, an image for each."""
        count = count if isinstance(prompt, str) else len(prompt)
        return self._draw(count, lambda rows: self.eps_fn(prompt, rows))

    def sdedit(self, image: Tensor, strength: float, prompt: str = "", count: int = 1) -> Tensor:
        """Noise the image and denoise it. Strength 0 leaves it alone, and 1 forgets it."""
        if not 0 <= strength <= 1:
            raise UserError(f"strength {strength} is impossible; give a number from 0 to 1")
        x0 = self.encode(image)
        if strength == 0:
            return image.cpu().repeat(count, 1, 1, 1)
        drawn = self._draw(count, lambda rows: self.eps_fn(prompt, rows), x0, strength)
        return resized(drawn, image.shape[1:])

    def inpaint(self, image: Tensor, mask: Tensor, prompt: str = "", count: int = 1) -> Tensor:
        """Redraw where `mask` [H, W] is true. Every other pixel is the image's own."""
        if mask.shape != image.shape[1:]:
            sizes = [f"{shape[-1]} x {shape[-2]}" for shape in (mask.shape, image.shape)]
            raise UserError(f"the mask is {sizes[0]} and the image {sizes[1]}; make them match")
        mask, x0 = mask.cpu().bool(), self.encode(image)
        if not mask.any():
            raise UserError("the mask marks nothing; paint what should be redrawn in white")
        free = F.adaptive_max_pool2d(mask[None].float(), x0.shape[2:]).bool().to(x0.device)
        drawn = self._draw(count, lambda rows: self.eps_fn(prompt, rows), x0, free=free)
        return torch.where(mask, resized(drawn, mask.shape), image.cpu())

    def _check_illusion(self) -> None:
        if self.prior.text is None:
            raise UserError("an illusion needs two prompts, and this prior takes none; try mnist")
        if not self.prior.codec.lossless:
            raise UserError(
                "turning or blurring a latent doesn't turn or blur its image; for illusions, use "
                "a pixel prior, such as mnist or DeepFloyd IF"
            )

    def anagram(self, upright: str, turned: str, view: str = "flip", count: int = 1) -> Tensor:
        """Images that show `upright` as they are, and `turned` in the other view."""
        self._check_illusion()
        if view not in VIEWS:
            raise UserError(f"no view {view}; choose from {', '.join(VIEWS)}")
        views = [UPRIGHT, VIEWS[view]]
        return self._draw(
            count, lambda rows: anagram_of([self.eps_fn(p, rows) for p in (upright, turned)], views)
        )

    def hybrid(self, far: str, near: str, sigma: float | None = None, count: int = 1) -> Tensor:
        """Images that show `far` from afar and `near` when sharp. A blur of `sigma` parts them."""
        self._check_illusion()
        blur = self.hybrid_blur(sigma)
        return self._draw(
            count, lambda rows: hybrid_of(self.eps_fn(far, rows), self.eps_fn(near, rows), blur)
        )

    def hybrid_blur(self, sigma: float | None = None) -> float:
        return sigma or HYBRID_BLUR * self.prior.size

    def from_afar(self, images: Tensor, sigma: float | None = None) -> Tensor:
        """Blurred enough to hide all of a hybrid's near image."""
        return blurred(images, 2 * self.hybrid_blur(sigma))

    def guided_by(self, guidance: float) -> Lab:
        return replace(self, guidance=guidance)


def open_lab(config: SamplingConfig) -> Lab:
    device, dtype, _ = devices.set_up(config.hardware.device, config.hardware.precision)
    files = PriorFiles(config.prior)
    files.check_prompt(config.prompt)
    prior = files.load(device, dtype, embeddings=config.embeddings)
    sampler = config.steps, config.guidance, config.eta, config.seed
    return Lab(prior, *sampler, config.hardware.micro_batch)
