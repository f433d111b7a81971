"""Random degradations of a batch, each image at its own strength.

Lengths are in units of a 32nd of the image's side. Ranges shift between 32 and 224 px; see Draws.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import DIFFICULTY, SMALL_IMAGE, DamageOptions
from ggl.data.dataset import Batch
from ggl.data.draws import Draws
from ggl.data.filters import blurred, convolved, coordinates, displaced
from ggl.data.photo_damage import PHOTO_FAMILIES, Degradation, recoded
from ggl.data.tasks import apply_tasks
from ggl.runtime.seeds import generator

CLEAN_SHARE = 0.08  # of training images are left alone, so that the glasses learn to do no harm
STACKED_SHARE = 0.25  # get a second degradation, where there is more than one to choose from


def gaussian_noise(x: Tensor, draws: Draws) -> Tensor:
    return x + draws.uniform(0.02, 0.16 + 0.3 * draws.photo_scale) * draws.normal(3)


def sensor_noise(x: Tensor, draws: Draws) -> Tensor:
    """Grows with brightness; sometimes grey, sometimes grainy."""
    grainy, grain = draws.chance(0.25), draws.uniform(0.1, 0.6) * draws.shrink**3
    noise = torch.where(grainy, draws.field(3, grain), draws.normal(3))
    noise = torch.where(draws.chance(0.2), noise[:, :1], noise)
    level = draws.uniform(0.04, 0.25 + 0.45 * draws.photo_scale)
    return x + level * x.clamp(min=1e-6) ** draws.uniform(0.2, 1) * noise


def stuck_pixels(x: Tensor, draws: Draws) -> Tensor:
    luck = draws.normal(3)
    luck = torch.where(draws.chance(0.3), luck[:, :1], luck)
    rarity = draws.uniform(1.5 - 0.6 * draws.photo_scale, 2.6 - 0.6 * draws.photo_scale)
    return torch.where(luck.abs() > rarity, (luck > 0).to(x.dtype), x)


def lens_blur(x: Tensor, draws: Draws) -> Tensor:
    """One kernel family: bell-shaped to flat-topped, round to a streak."""
    unit = draws.unit * draws.shrink
    radius = min(math.ceil(6 * unit), min(x.shape[2:]) - 1)
    taps = torch.arange(-radius, radius + 1, device=x.device) / unit
    along, across = draws.rotated(taps, taps[:, None])
    streak, width = draws.chance(0.4), draws.uniform(0.6, 2.4 + 0.5 * draws.photo_scale)
    length = torch.where(streak, draws.uniform(1.5, 6), width * draws.uniform(1, 1.3))
    width = torch.where(streak, draws.uniform(0.4, 0.8) * draws.shrink, width)
    distance = ((along / length) ** 2 + (across / width) ** 2).sqrt()
    return convolved(x, torch.exp(-(distance ** draws.log_uniform(1.5, 6))))


def camera_shake(x: Tensor, draws: Draws) -> Tensor:
    """An exposure during which the camera slides, turns and moves closer."""
    position = coordinates(x)
    turned = torch.stack([-position[:, 1], position[:, 0]], dim=1)
    motion = draws.chance(0.5) * draws.uniform(-0.3, 0.3, 2) * draws.shrink
    motion = motion + draws.chance(0.3) * draws.uniform(-0.25, 0.25) * turned
    motion = motion + draws.chance(0.6) * draws.uniform(-0.3, 0.1) * position
    start = draws.uniform(-0.5, 0)
    return torch.stack([displaced(x, (start + i / 11) * motion) for i in range(12)]).mean(0)


def compression(x: Tensor, draws: Draws) -> Tensor:
    quality = draws.log_uniform(8 - 4 * draws.photo_scale, 75 - 45 * draws.photo_scale)
    return recoded(x, "JPEG", quality)


def resampling(x: Tensor, draws: Draws) -> Tensor:
    results = []
    for image, (scale, down, up) in zip(x, draws.uniform(0, 1, 3).flatten(1).tolist(), strict=True):
        factor = (0.3 + 0.6 * scale) / max(1, draws.unit) ** 0.4
        size = [max(1, round(side * factor)) for side in x.shape[2:]]
        small = F.interpolate(image[None], size, mode="bilinear", antialias=down > 0.4)
        mode = "bilinear" if up > 0.7 else "nearest-exact"
        results.append(F.interpolate(small, x.shape[2:], mode=mode))
    return torch.cat(results)


def warping(x: Tensor, draws: Draws) -> Tensor:
    """From pixels that scatter, as through rough glass, to slow ripples."""
    grain = draws.log_uniform(0.03, 4) * draws.shrink**2
    reach = draws.uniform(0.3, 1.3) / 16 * draws.shrink
    field = draws.field(2, grain)
    if not draws.photo_scale:
        return displaced(x, reach * field)
    # At a photo's size, glass smooths both the ripples and what is seen through them.
    field = blurred(field, 0.25 * draws.unit)
    x = displaced(x, 0.8 * reach * field / field.std((2, 3), keepdim=True))
    return torch.where(draws.chance(0.4), blurred(x, 0.3 * draws.unit), x)


def contrast(x: Tensor, draws: Draws) -> Tensor:
    gain = draws.log_uniform(0.08 - 0.045 * draws.photo_scale, 0.8 - 0.3 * draws.photo_scale)
    means = x.mean((2, 3), keepdim=True)
    pivot = torch.where(draws.chance(0.6), means, draws.uniform(0.1, 0.9))
    return pivot + gain * (x - pivot)


def colour(x: Tensor, draws: Draws) -> Tensor:
    """Saturation, gamma, exposure and a colour cast."""
    grey = x.mean(1, keepdim=True)
    x = torch.where(draws.chance(0.4), grey + draws.log_uniform(0.2, 4) * (x - grey), x)
    x = x.clamp(1e-6, 1) ** draws.log_uniform(0.6, 1.5)
    x = x * draws.log_uniform(0.7, 1.4) + draws.uniform(-0.1, 0.3 + 0.2 * draws.photo_scale)
    return x + draws.uniform(-0.03, 0.03, 3)


def haze(x: Tensor, draws: Draws) -> Tensor:
    """Patchy mist: the scene gives way to scattered light."""
    density = draws.uniform(0.2, 0.75) + 0.12 * draws.photo_scale
    density = density + draws.uniform(0, 0.08) * draws.field(1, draws.uniform(2, 8))
    light = draws.uniform(0.3, 0.9) + draws.uniform(-0.03, 0.03, 3)
    light = light + draws.uniform(0, 0.25) * draws.field(1, draws.log_uniform(1.5, 10))
    return torch.lerp(x, light.clamp(0, 1), density.clamp(0, 0.9))


def particles(x: Tensor, draws: Draws) -> Tensor:
    """Specks, streaks and splashes in front of the scene; mostly pale, and some veil it."""
    field = draws.field(1, draws.log_uniform(0.15, 1.5) * draws.shrink**2, draws.log_uniform(1, 10))
    veil = 0.35 + 0.2 * draws.photo_scale
    cover = ((field - draws.uniform(0.6, 1.8)) * draws.log_uniform(0.7, 4)).clamp(0, 1)
    cover = cover * draws.uniform(0.5, 1) + draws.chance(0.5) * draws.uniform(0, veil)
    tint = torch.where(draws.chance(0.75), draws.uniform(0.85, 1.2), draws.uniform(0, 0.6, 3))
    return torch.lerp(x, tint, cover.clamp(max=1))


def film(x: Tensor, draws: Draws) -> Tensor:
    """A textured, translucent layer, like a dirty window."""
    texture = draws.field(1, draws.log_uniform(0.3, 3) * draws.shrink, draws.log_uniform(1, 3))
    texture = texture + draws.uniform(0, 0.6) * draws.field(
        1, draws.uniform(0.1, 0.5) * draws.shrink**2
    )
    layer = (
        draws.uniform(0.15, 0.45 + 0.15 * draws.photo_scale) + draws.uniform(0.02, 0.11) * texture
    )
    return draws.uniform(0.55, 0.95) * x + layer.clamp(min=0) * draws.uniform(0.85, 1.1, 3)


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
    tables = [FAMILIES, PHOTO_FAMILIES] if min(images.shape[2:]) > SMALL_IMAGE else [FAMILIES]
    members = (member for table in tables for name in families for member in table.get(name, ()))
    choices = list(dict.fromkeys(members))
    images = images.clone()
    luck = torch.rand(len(images), generator=source)
    for share in (1 - clean_share, STACKED_SHARE)[: len(choices)]:
        picks = torch.randint(len(choices), (len(images),), generator=source)
        for index, degradation in enumerate(choices):
            chosen = ((picks == index) & (luck < share)).nonzero()[:, 0]
            if len(chosen):
                part = images[chosen]
                images[chosen] = degradation(part, Draws(part, source)).clamp(0, 1)
    draws = Draws(images, source)
    if draws.photo_scale and choices:  # most photos are saved as JPEG, which reshapes their noise
        is_degraded = (luck < 1 - clean_share).to(images.device).view(-1, 1, 1, 1)
        saved = draws.chance(0.7 * draws.photo_scale) & is_degraded
        images = torch.where(saved, recoded(images, "JPEG", draws.uniform(70, 96)), images)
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
        results.append(
            degrade(apply_tasks(image[None], kinds, difficulty, source)[0], kinds, source)
        )
    return torch.cat(results)


def undamaged(batch: Batch) -> Batch:
    """With the good pictures in place of the images, where there are pairs."""
    return batch if batch.targets is None else batch._replace(images=batch.targets)


def damaged(batch: Batch, damage: DamageOptions, seed: int) -> Batch:
    """The batch as it is scored: under --degrade, if that was given."""
    if not damage.degrade:
        return batch
    images = degrade_each(batch.images, damage.degrade, seed, batch.ids, damage.task_difficulty)
    return batch._replace(images=images)
