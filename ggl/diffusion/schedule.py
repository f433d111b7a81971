"""The noise schedule, and DDIM's step as a Gaussian."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Timesteps that follow the last trained one. They index the end of Schedule.alpha_bars.
FINAL = -1  # where the prior's own sampler stops: Stable Diffusion keeps a trace of noise
CLEAN = -2  # no noise at all


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.std * noise

    def log_prob(self, x: Tensor) -> Tensor:
        """One log-density an image, averaged over dimensions as in DDPO. Needs std > 0."""
        z = (x - self.mean) / self.std
        return (-0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi)).flatten(1).mean(1)


def noise_and_variance(prediction: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A network that learned its variance gives it after the noise. For others, it is empty."""
    return prediction[:, : x.shape[1]], prediction[:, x.shape[1] :]


def _betas(config: dict[str, Any], length: int) -> Tensor:
    if config.get("beta_schedule") == "squaredcos_cap_v2":  # Nichol and Dhariwal, 2021
        ramp = torch.linspace(0, 1, length + 1, dtype=torch.float64)
        alpha_bars = ((ramp + 0.008) / 1.008 * math.pi / 2).cos() ** 2
        return (1 - alpha_bars[1:] / alpha_bars[:-1]).clamp(max=0.999).float()
    power = 2 if config.get("beta_schedule") == "scaled_linear" else 1
    start, end = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    return torch.linspace(start ** (1 / power), end ** (1 / power), length) ** power


class Schedule(nn.Module):
    alpha_bars: Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        """From a diffusers scheduler config, whichever sampler that names."""
        super().__init__()
        self.length: int = config.get("num_train_timesteps", 1000)
        self.offset: int = config.get("steps_offset", 0)
        # Only DDPM and DDIM clip; a PNDM config that omits the key must not turn clipping on.
        clips = config.get("_class_name", "DDIMScheduler").startswith(("DDPM", "DDIM"))
        self.clip: float | None = None
        if config.get("clip_sample", clips):
            self.clip = config.get("clip_sample_range", 1.0)
        self.quantile: float | None = None  # Imagen's dynamic thresholding, in place of clipping
        if config.get("thresholding"):
            self.quantile = config.get("dynamic_thresholding_ratio", 0.995)
            self.clip = config.get("sample_max_value", 1.0)
        alpha_bars, one = torch.cumprod(1 - _betas(config, self.length), 0), torch.ones(1)
        final = one if config.get("set_alpha_to_one", True) else alpha_bars[:1]
        self.register_buffer("alpha_bars", torch.cat([alpha_bars, one, final]), persistent=False)

    def times(self, steps: int, strength: float = 1.0, *, direct: bool = False) -> Tensor:
        """The timesteps to visit, end point included. Strength 0 takes no step.

        By default, the last `strength` of a `steps`-step grid over the whole schedule.
        With `direct`, `steps` even strides from `strength` of the schedule to the clean image.
        """
        units = self.length if direct else steps
        kept = max(1, math.floor(units * strength + 0.5)) if strength > 0 else 0
        if direct:
            visited = [kept * i // steps for i in range(steps, 0, -1)] if kept else []
        else:
            visited = [i * (self.length // steps) + self.offset for i in reversed(range(kept))]
        times = [*(min(t, self.length - 1) for t in visited), CLEAN if direct else FINAL]
        return torch.tensor(times, device=self.alpha_bars.device)

    def alpha_bar(self, t: Tensor) -> Tensor:
        return self.alpha_bars[t.reshape(-1, 1, 1, 1)]

    def noised(self, x0: Tensor, t: Tensor) -> Gaussian:
        """The forward process, q(x_t | x_0)."""
        alpha_bar = self.alpha_bar(t)
        return Gaussian(alpha_bar.sqrt() * x0, (1 - alpha_bar).sqrt())

    def std(self, t: Tensor, t_next: Tensor, eta: float) -> Tensor:
        now, after = self.alpha_bar(t), self.alpha_bar(t_next)
        return eta * ((1 - after) / (1 - now) * (1 - now / after)).sqrt()

    def _bounded(self, x0: Tensor, clip: float) -> Tensor:
        if self.quantile is None:
            return x0.clamp(-clip, clip)
        bound = x0.abs().flatten(1).quantile(self.quantile, 1).clamp(1, clip).view(-1, 1, 1, 1)
        return x0.clamp(-bound, bound) / bound

    def transition(self, x: Tensor, eps: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """DDIM's p(x_next | x), given the predicted noise (Song et al., 2021, equation 12)."""
        now, after = self.alpha_bar(t), self.alpha_bar(t_next)
        eps, variance = noise_and_variance(eps, x)
        x0 = (x - (1 - now).sqrt() * eps) / now.sqrt()
        if self.clip is not None:
            x0 = self._bounded(x0, self.clip)
            eps = (x - now.sqrt() * x0) / (1 - now).sqrt()  # the noise that the clipped x0 implies
        std = self.std(t, t_next, eta)
        mean = after.sqrt() * x0 + (1 - after - std**2).clamp(min=0).sqrt() * eps
        if variance.numel():  # from -1, the posterior's variance, to 1, beta; linear in the log
            beta_over_posterior = torch.where(after < 1, (1 - now) / (1 - after), 1)
            std = std * beta_over_posterior ** ((variance + 1) / 4)
        return Gaussian(mean, std)
