"""Random degradations of a batch, each image at its own strength.

Lengths are in units of a 32nd of the image's side. Ranges shift between 32 and 224 px; see Dice.
"""

import io
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.dice import Dice, coordinates
from ggl.data.tasks import posed
from ggl.diffusion.illusions import blurred
from ggl.diffusion.noise import generator
from ggl.settings import DIFFICULTY

CLEAN_SHARE = 0.08  # of training images are left alone, so that the glasses learn to do no harm
STACKED_SHARE = 0.25  # get a second degradation, where there is more than one to choose from


def _displace(x: Tensor, offsets: Tensor) -> Tensor:
    """Read each pixel from `offsets` [B, 2, H, W] away, where the image is 2 wide."""
    grid = (coordinates(x) + offsets).permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def gaussian_noise(x: Tensor, dice: Dice) -> Tensor:
    return x + dice.uniform(0.02, 0.16 + 0.3 * dice.harsh) * dice.normal(3)


def sensor_noise(x: Tensor, dice: Dice) -> Tensor:
    """Grows with brightness; sometimes grey, sometimes grainy."""
    grainy, grain = dice.chance(0.25), dice.uniform(0.1, 0.6) * dice.shrink**3
    noise = torch.where(grainy, dice.field(3, grain), dice.normal(3))
    noise = torch.where(dice.chance(0.2), noise[:, :1], noise)
    level = dice.uniform(0.04, 0.25 + 0.45 * dice.harsh)
    return x + level * x.clamp(min=1e-6) ** dice.uniform(0.2, 1) * noise


def stuck_pixels(x: Tensor, dice: Dice) -> Tensor:
    luck = dice.normal(3)
    luck = torch.where(dice.chance(0.3), luck[:, :1], luck)
    rarity = dice.uniform(1.5 - 0.6 * dice.harsh, 2.6 - 0.6 * dice.harsh)
    return torch.where(luck.abs() > rarity, (luck > 0).to(x.dtype), x)


def lens_blur(x: Tensor, dice: Dice) -> Tensor:
    """One kernel family: bell-shaped to flat-topped, round to a streak."""
    unit = dice.unit * dice.shrink
    radius = min(math.ceil(6 * unit), min(x.shape[2:]) - 1)
    taps = torch.arange(-radius, radius + 1, device=x.device) / unit
    along, across = dice.rotated(taps, taps[:, None])
    streak, width = dice.chance(0.4), dice.uniform(0.6, 2.4 + 0.5 * dice.harsh)
    length = torch.where(streak, dice.uniform(1.5, 6), width * dice.uniform(1, 1.3))
    width = torch.where(streak, dice.uniform(0.4, 0.8) * dice.shrink, width)
    distance = ((along / length) ** 2 + (across / width) ** 2).sqrt()
    kernel = torch.exp(-(distance ** dice.log_uniform(1.5, 6)))
    padded = F.pad(x, [radius] * 4, mode="reflect")
    size = padded.shape[2:]
    response = torch.fft.rfft2(kernel / kernel.sum((2, 3), keepdim=True), s=size)
    result = torch.fft.irfft2(torch.fft.rfft2(padded) * response, s=size)
    return result[:, :, 2 * radius :, 2 * radius :]


def camera_shake(x: Tensor, dice: Dice) -> Tensor:
    """An exposure during which the camera slides, turns and moves closer."""
    position = coordinates(x)
    turned = torch.stack([-position[:, 1], position[:, 0]], dim=1)
    motion = dice.chance(0.5) * dice.uniform(-0.3, 0.3, 2) * dice.shrink
    motion = motion + dice.chance(0.3) * dice.uniform(-0.25, 0.25) * turned
    motion = motion + dice.chance(0.6) * dice.uniform(-0.3, 0.1) * position
    start = dice.uniform(-0.5, 0)
    return torch.stack([_displace(x, (start + i / 11) * motion) for i in range(12)]).mean(0)


def _as_jpeg(x: Tensor, qualities: Tensor) -> Tensor:
    coded = []
    for pixels, quality in zip(as_pixels(x), qualities.flatten(), strict=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(quality))
        coded.append(image_tensor(Image.open(file)))
    return torch.stack(coded).to(x.device)


def compression(x: Tensor, dice: Dice) -> Tensor:
    return _as_jpeg(x, dice.log_uniform(8 - 4 * dice.harsh, 75 - 45 * dice.harsh))


def resampling(x: Tensor, dice: Dice) -> Tensor:
    results = []
    for image, (scale, down, up) in zip(x, dice.uniform(0, 1, 3).flatten(1).tolist(), strict=True):
        factor = (0.3 + 0.6 * scale) / max(1, dice.unit) ** 0.4
        size = [max(1, round(side * factor)) for side in x.shape[2:]]
        small = F.interpolate(image[None], size, mode="bilinear", antialias=down > 0.4)
        mode = "bilinear" if up > 0.7 else "nearest-exact"
        results.append(F.interpolate(small, x.shape[2:], mode=mode))
    return torch.cat(results)


def warping(x: Tensor, dice: Dice) -> Tensor:
    """From pixels that scatter, as through rough glass, to slow ripples."""
    grain = dice.log_uniform(0.03, 4) * dice.shrink**2
    reach = dice.uniform(0.3, 1.3) / 16 * dice.shrink
    field = dice.field(2, grain)
    if not dice.harsh:
        return _displace(x, reach * field)
    # At a photo's size, glass smooths both the ripples and what is seen through them.
    field = blurred(field, 0.25 * dice.unit)
    x = _displace(x, 0.8 * reach * field / field.std((2, 3), keepdim=True))
    return torch.where(dice.chance(0.4), blurred(x, 0.3 * dice.unit), x)


def contrast(x: Tensor, dice: Dice) -> Tensor:
    gain = dice.log_uniform(0.08 - 0.045 * dice.harsh, 0.8 - 0.3 * dice.harsh)
    means = x.mean((2, 3), keepdim=True)
    pivot = torch.where(dice.chance(0.6), means, dice.uniform(0.1, 0.9))
    return pivot + gain * (x - pivot)


def colour(x: Tensor, dice: Dice) -> Tensor:
    """Saturation, gamma, exposure and a colour cast."""
    grey = x.mean(1, keepdim=True)
    x = torch.where(dice.chance(0.4), grey + dice.log_uniform(0.2, 4) * (x - grey), x)
    x = x.clamp(1e-6, 1) ** dice.log_uniform(0.6, 1.5)
    x = x * dice.log_uniform(0.7, 1.4) + dice.uniform(-0.1, 0.3 + 0.2 * dice.harsh)
    return x + dice.uniform(-0.03, 0.03, 3)


def haze(x: Tensor, dice: Dice) -> Tensor:
    """Patchy mist: the scene gives way to scattered light."""
    density = dice.uniform(0.2, 0.75) + 0.12 * dice.harsh
    density = density + dice.uniform(0, 0.08) * dice.field(1, dice.uniform(2, 8))
    light = dice.uniform(0.3, 0.9) + dice.uniform(-0.03, 0.03, 3)
    light = light + dice.uniform(0, 0.25) * dice.field(1, dice.log_uniform(1.5, 10))
    return torch.lerp(x, light.clamp(0, 1), density.clamp(0, 0.9))


def particles(x: Tensor, dice: Dice) -> Tensor:
    """Specks, streaks and splashes in front of the scene; mostly pale, and some veil it."""
    field = dice.field(1, dice.log_uniform(0.15, 1.5) * dice.shrink**2, dice.log_uniform(1, 10))
    veil = 0.35 + 0.2 * dice.harsh
    cover = ((field - dice.uniform(0.6, 1.8)) * dice.log_uniform(0.7, 4)).clamp(0, 1)
    cover = cover * dice.uniform(0.5, 1) + dice.chance(0.5) * dice.uniform(0, veil)
    tint = torch.where(dice.chance(0.75), dice.uniform(0.85, 1.2), dice.uniform(0, 0.6, 3))
    return torch.lerp(x, tint, cover.clamp(max=1))


def film(x: Tensor, dice: Dice) -> Tensor:
    """A textured, translucent layer, like a dirty window."""
    texture = dice.field(1, dice.log_uniform(0.3, 3) * dice.shrink, dice.log_uniform(1, 3))
    texture = texture + dice.uniform(0, 0.6) * dice.field(
        1, dice.uniform(0.1, 0.5) * dice.shrink**2
    )
    layer = dice.uniform(0.15, 0.45 + 0.15 * dice.harsh) + dice.uniform(0.02, 0.11) * texture
    return dice.uniform(0.55, 0.95) * x + layer.clamp(min=0) * dice.uniform(0.85, 1.1, 3)


Degradation = Callable[[Tensor, Dice], Tensor]
FAMILIES: dict[str, tuple[Degradation, ...]] = {
    "noise": (gaussian_noise, sensor_noise, stuck_pixels),
    "blur": (lens_blur, camera_shake),
    "compression": (compression,),
    "resampling": (resampling,),
    "warping": (warping,),
    "contrast": (contrast,),
    "colour": (colour,),
    "haze": (haze,),
    "overlay": (particles, film),
    "gaussian_noise": (gaussian_noise,),
}


def degrade(
    images: Tensor, kinds: Sequence[str], source: torch.Generator, clean_share: float = 0.0
) -> Tensor:
    """Degrade each image by one or two of `kinds`, and round to 8 bits as a file would."""
    families = FAMILIES if "all" in kinds else [kind for kind in kinds if kind in FAMILIES]
    choices = list(dict.fromkeys(choice for family in families for choice in FAMILIES[family]))
    images = images.clone()
    luck = torch.rand(len(images), generator=source)
    for share in (1 - clean_share, STACKED_SHARE)[: len(choices)]:
        picks = torch.randint(len(choices), (len(images),), generator=source)
        for index, degradation in enumerate(choices):
            chosen = ((picks == index) & (luck < share)).nonzero()[:, 0]
            if len(chosen):
                part = images[chosen]
                images[chosen] = degradation(part, Dice(part, source)).clamp(0, 1)
    dice = Dice(images, source)
    if dice.harsh and choices:  # most photos are then saved as JPEG, which reshapes their noise
        saved = dice.chance(0.7 * dice.harsh) & (luck < 1 - clean_share).to(images.device).view(
            -1, 1, 1, 1
        )
        images = torch.where(saved, _as_jpeg(images, dice.uniform(70, 96)), images)
    return (images * 255).round() / 255


def degrade_each(
    images: Tensor,
    kinds: Sequence[str],
    seed: int,
    ids: Sequence[int],
    difficulty: float = DIFFICULTY,
) -> Tensor:
    """For validation and testing: each result depends on the seed and the image's id alone."""
    results = []
    for image, image_id in zip(images, ids, strict=True):
        source = generator("degrade", seed, image_id)
        results.append(degrade(posed(image[None], kinds, difficulty, source)[0], kinds, source))
    return torch.cat(results)
