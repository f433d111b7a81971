"""Random numbers and patterns for a batch of images, the same on every device."""

import math

import torch
from torch import Tensor


class Draws:
    """Random draws shaped to broadcast over a batch."""

    def __init__(self, images: Tensor, source: torch.Generator) -> None:
        self.count, _, self.height, self.width = images.shape
        self.unit = min(self.height, self.width) / 32
        # A photo can lose more than a thumbnail and still be recognised. 0 at 32 px, 1 from 224.
        self.photo_scale = min(1, max(0, math.log(self.unit, 7)))
        self.shrink = 0.6**self.photo_scale  # blur and warps span less of a larger image
        self.device, self.source = images.device, source

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        draws = torch.rand(self.count, channels, 1, 1, generator=self.source)
        return (low + (high - low) * draws).to(self.device)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def chance(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def normal(self, channels: int) -> Tensor:
        shape = (self.count, channels, self.height, self.width)
        return torch.randn(shape, generator=self.source).to(self.device)

    def field(self, channels: int, grain: Tensor, stretch: Tensor | float = 1.0) -> Tensor:
        """Smooth noise of unit variance, with features `grain` wide and `stretch` times as long."""
        along, across = self.rotated(*self._frequencies())
        squared = (2 * math.pi * grain * self.unit) ** 2 * ((along * stretch) ** 2 + across**2)
        return self._filtered_noise(channels, 1 + squared)

    def fractal(self, slope: Tensor) -> Tensor:
        """Noise of unit variance whose amplitude falls as frequency to this power, like clouds."""
        frequency = torch.hypot(*self._frequencies()).clamp(min=1 / max(self.height, self.width))
        return self._filtered_noise(1, frequency**slope)

    def _frequencies(self) -> tuple[Tensor, Tensor]:
        fx, fy = torch.fft.rfftfreq(self.width), torch.fft.fftfreq(self.height)[:, None]
        return fx.to(self.device), fy.to(self.device)

    def _filtered_noise(self, channels: int, damping: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(self.normal(channels)) / damping
        field = torch.fft.irfft2(spectrum, s=(self.height, self.width))
        field = field - field.mean((2, 3), keepdim=True)
        return field / field.std((2, 3), keepdim=True)

    def rotated(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        angle = self.uniform(0, math.pi)
        return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
