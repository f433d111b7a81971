"""Degradations that only a photo can show, since they are finer than a thumbnail's pixels.

Lengths are in units of a 32nd of the image's side, which is 7 px at 224.
"""

import io
import math
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.draws import Draws
from ggl.data.filters import blurred, convolved, coordinates, displaced, resized

_GAMMA = 2.2
_PATH_POINTS, _ZOOM_STEPS = 96, 16


def _trail(draws: Draws, length: Tensor, bend: Tensor | float = 0.0) -> Tensor:
    """The kernel [B, 1, K, K] that a point of light leaves as it moves, at an uneven speed."""
    radius = min(math.ceil(4 * draws.unit), min(draws.height, draws.width) - 1)
    time = torch.linspace(0, 1, _PATH_POINTS, device=draws.device)[:, None]
    since = time - draws.chance(0.5) * draws.uniform(0, 0.5)  # when the image is where it belongs
    length = torch.where(draws.chance(0.5), length, -length)
    path = draws.rotated(length * draws.unit * since, length * draws.unit * bend * since**2)
    dwell = torch.exp(-draws.uniform(0, 4) * since.abs() ** draws.uniform(1, 2))
    taps = torch.arange(-radius, radius + 1, device=draws.device)
    across, down = ((1 - (taps - place).abs()).clamp(min=0) for place in path)
    return (dwell * down).mT @ across


def motion_streak(x: Tensor, draws: Draws) -> Tensor:
    """One pixel wide, straight or curved."""
    bend = draws.chance(0.4) * draws.uniform(-1, 1)
    return convolved(x, _trail(draws, draws.uniform(0.8, 4.5), bend))


def zoom(x: Tensor, draws: Draws) -> Tensor:
    """An exposure during which the camera moves towards a point near the centre."""
    outwards = coordinates(x) - draws.chance(0.5) * draws.uniform(-0.4, 0.4, 2)
    growth, start = draws.uniform(0.06, 0.36), draws.chance(0.3) * draws.uniform(-0.5, 0)
    scales = (1 + growth * (start + step / _ZOOM_STEPS) for step in range(_ZOOM_STEPS))
    return torch.stack([displaced(x, outwards * (1 / scale - 1)) for scale in scales]).mean(0)


def rough_glass(x: Tensor, draws: Draws) -> Tensor:
    """Each ray is bent on its own, and spreads before and after."""
    before, after = draws.uniform(0.03, 0.25, 2)[0].flatten().tolist()
    scatter = draws.field(2, draws.log_uniform(0.02, 0.15)) * draws.uniform(0.1, 0.4) / 16
    return blurred(displaced(blurred(x, before * draws.unit), scatter), after * draws.unit)


def ripples(x: Tensor, draws: Draws) -> Tensor:
    """As through water or hot air."""
    field = blurred(draws.normal(2), float(draws.log_uniform(0.2, 0.9)[0]) * draws.unit)
    return displaced(x, draws.uniform(0.12, 0.45) / 16 * field / field.std((2, 3), keepdim=True))


def rain_or_snow(x: Tensor, draws: Draws) -> Tensor:
    """Drops or flakes that fall during the exposure, under a sky that washes the scene out."""
    drops = draws.field(1, draws.log_uniform(0.05, 0.35)) - draws.uniform(0.9, 2.4)
    drops = (drops * draws.uniform(2, 8)).clamp(0, 1)
    length = draws.log_uniform(0.4, 4.5)
    streaks = convolved(drops, _trail(draws, length)) * draws.uniform(0.7, 1.6) * (1 + 0.3 * length)
    overcast = torch.lerp(x, x.mean(1, keepdim=True), draws.uniform(0, 0.5))
    scene = torch.lerp(
        overcast * draws.uniform(0.8, 1.3), torch.ones_like(x), draws.uniform(0, 0.4)
    )
    return torch.where(draws.chance(0.5), scene + streaks, scene + streaks * (1 - scene))


def frost(x: Tensor, draws: Draws) -> Tensor:
    """Ice on a window: veins and needles of scattered light, thicker in patches."""
    veins = (-draws.uniform(1, 5) * draws.fractal(draws.uniform(0.8, 1.6)).abs()).exp()
    needles = torch.maximum(
        *(draws.field(1, draws.log_uniform(0.05, 0.2), draws.log_uniform(1, 12)) for _ in range(2))
    )
    crystals = draws.uniform(0, 0.35) * veins + draws.uniform(0.02, 0.12) * needles
    thickness = (1 + draws.uniform(0, 0.4) * draws.fractal(draws.uniform(1.2, 2.2))).clamp(min=0)
    light = 1 - draws.uniform(0, 0.3) * x.new_tensor([1, 0.4, 0]).view(3, 1, 1)
    scattered = thickness * (draws.uniform(0.1, 0.45) + crystals).clamp(min=0)
    return draws.uniform(0.45, 0.85) * x + light * scattered


def dirt(x: Tensor, draws: Draws) -> Tensor:
    """Mud or dust on the lens, more or less in focus."""
    field = blurred(draws.field(1, draws.log_uniform(0.2, 1.5)), 0.2 * draws.unit)
    cover = ((field - draws.uniform(0.6, 1.6)) * draws.log_uniform(0.7, 8)).clamp(0, 1)
    colour = draws.uniform(0.05, 0.5) * x.new_tensor([1, 0.8, 0.6]).view(3, 1, 1)
    return torch.lerp(x, colour, cover * draws.uniform(0.6, 1))


def fog(x: Tensor, draws: Draws) -> Tensor:
    """Drifting banks add their own light, and the camera lowers its exposure to match."""
    banks = 0.5 + draws.uniform(0.08, 0.25) * draws.fractal(draws.uniform(1.4, 2.4))
    density = draws.uniform(0.7, 4)
    return (x + density * banks.clamp(0, 1)) / (1 + density) * draws.uniform(0.8, 1.15)


def dim_light(x: Tensor, draws: Draws) -> Tensor:
    """Few photons, counted by a noisy sensor under a coloured lamp, and only partly made up for."""
    exposure = draws.log_uniform(0.01, 0.25)
    light = x**_GAMMA * exposure * draws.uniform(-0.3, 0.3, 3).exp()
    full_well, read_noise = draws.log_uniform(300, 6000), draws.uniform(1, 4)  # in electrons
    noise = torch.where(
        draws.chance(0.4), draws.field(3, draws.uniform(0.03, 0.12)), draws.normal(3)
    )
    light = light + (light * full_well + read_noise**2).sqrt() / full_well * noise
    return (light / exposure ** draws.uniform(0, 0.8)).clamp(min=0) ** (1 / _GAMMA)


def banding(x: Tensor, draws: Draws) -> Tensor:
    steps = draws.log_uniform(3, 16).round()
    dither = draws.chance(0.3) * 0.3 * draws.normal(3)
    return (x * steps + dither).round() / steps


def recoded(x: Tensor, codec: str, qualities: Tensor) -> Tensor:
    coded = []
    for pixels, quality in zip(as_pixels(x), qualities.flatten(), strict=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), codec, quality=int(quality))
        coded.append(image_tensor(Image.open(file)))
    return torch.stack(coded).to(x.device)


def webp(x: Tensor, draws: Draws) -> Tensor:
    """Smears where JPEG leaves blocks, as video codecs do, and at a lower resolution."""
    scale = float(draws.uniform(0.4, 1)[0])
    small = resized(x, [round(side * scale) for side in x.shape[2:]])
    return resized(recoded(small, "WEBP", draws.log_uniform(1, 30)), x.shape[2:])


Degradation = Callable[[Tensor, Draws], Tensor]
PHOTO_FAMILIES: dict[str, tuple[Degradation, ...]] = {
    "noise": (dim_light,),
    "blur": (motion_streak, zoom),
    "compression": (banding, webp),
    "warping": (rough_glass, ripples),
    "haze": (fog,),
    "overlay": (rain_or_snow, frost, dirt),
}
