from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from ggl.config import Kind
from ggl.data import degrade as module
from ggl.data.degrade import FAMILIES, Draws, degrade, degrade_each


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def scenes(count, size):
    return (
        F.interpolate(torch.rand(1, 3, 8, 8), size, mode="bicubic")
        .clamp(0, 1)
        .repeat(count, 1, 1, 1)
    )


def test_the_flag_offers_every_family():
    assert set(get_args(Kind)) == {"all", "camouflage", "partial", *FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(32, 32), (48, 80)])
def test_each_family_is_seeded_varied_and_keeps_the_scene(family, size):
    clean = scenes(24, size)
    degraded = degrade(clean, [family], seeded())
    assert torch.equal(degraded, degrade(clean, [family], seeded()))
    assert 0 <= degraded.min() <= degraded.max() <= 1
    errors = (degraded - clean).abs().mean((1, 2, 3))
    assert errors.median() > 0.01 and errors.max() > 1.3 * errors.min()
    assert torch.corrcoef(torch.stack([degraded.mean(0).flatten(), clean[0].flatten()]))[0, 1] > 0.9


@pytest.mark.parametrize("degradation", [module.lens_blur, module.camera_shake, module.warping])
def test_strength_scales_with_the_image(degradation):
    large = scenes(8, 448)  # below 224 px, the ranges change too
    errors = [
        (degradation(x, Draws(x, seeded())) - x).abs().mean()
        for x in (large, F.avg_pool2d(large, 2))
    ]
    assert float(errors[0] / errors[1]) == pytest.approx(1, rel=0.2)


def test_blur_keeps_brightness_and_position():
    dot = torch.zeros(8, 3, 33, 33)
    dot[..., 16, 16] = 1
    blurred = module.lens_blur(dot, Draws(dot, seeded()))
    assert torch.allclose(blurred.sum((2, 3)), torch.ones(8, 3), atol=1e-4)
    assert torch.allclose(blurred, blurred.flip(2, 3), atol=1e-5)


def test_some_images_are_left_clean():
    clean = (scenes(400, 16) * 255).round() / 255
    untouched = (degrade(clean, ["noise"], seeded(), 0.25) == clean).flatten(1).all(1)
    assert untouched.float().mean().item() == pytest.approx(0.25, abs=0.06)


def test_test_images_are_degraded_by_their_id_alone():
    clean = scenes(3, 32)
    together = degrade_each(clean, ["all"], 0, [4, 5, 6])
    assert torch.equal(together[2:], degrade_each(clean[:1], ["all"], 0, [6]))
    assert not torch.equal(together[0], together[1])
