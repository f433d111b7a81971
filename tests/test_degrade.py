from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from ggl.config import Kind
from ggl.data import degrade as module
from ggl.data.degrade import FAMILIES, Draws, degrade, degrade_each
from ggl.data.photo_damage import PHOTO_FAMILIES, motion_streak, zoom
from ggl.data.plain_scenes import plain_scene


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


@pytest.mark.parametrize("member", [x for family in PHOTO_FAMILIES.values() for x in family])
def test_each_damage_of_photos_is_seeded_varied_and_keeps_the_scene(member):
    clean = scenes(12, (72, 96))
    degraded, again = (member(clean, Draws(clean, seeded())).clamp(0, 1) for _ in range(2))
    assert torch.equal(degraded, again)
    errors = (degraded - clean).abs().mean((1, 2, 3))
    assert errors.median() > 0.01 and errors.max() > 1.2 * errors.min()
    assert torch.corrcoef(torch.stack([degraded.mean(0).flatten(), clean[0].flatten()]))[0, 1] > 0.9


def test_photos_get_their_own_damage_and_thumbnails_do_not(monkeypatch):
    monkeypatch.setitem(PHOTO_FAMILIES, "contrast", (lambda x, draws: 0 * x,))
    small, large = (degrade(scenes(12, side), ["contrast"], seeded()) for side in (64, 65))
    assert small.flatten(1).any(1).all() and not large.flatten(1).any(1).all()


def test_a_streak_is_thin_and_keeps_the_light():
    dot = torch.zeros(16, 3, 224, 224)
    dot[..., 112, 112] = 1
    lit = (streaks := motion_streak(dot, Draws(dot, seeded())))[:, 0] > 1e-4
    assert torch.allclose(streaks.sum((2, 3)), torch.ones(16, 3), atol=1e-3)
    length = torch.maximum(lit.any(1).sum(1), lit.any(2).sum(1))
    assert length.max() > 15 and (lit.sum((1, 2)) <= 4 * length).all()


def test_zoom_smears_the_edge_more_than_the_middle():
    clean = scenes(8, 96)
    errors = (zoom(clean, Draws(clean, seeded())) - clean).abs()
    assert errors[..., 40:56, 40:56].mean() < errors[..., :16, :].mean() / 2


@pytest.mark.parametrize("shape", [(1, 1), (40, 70)])
def test_plain_scenes_are_seeded_images(shape):
    drawn = [plain_scene(torch.zeros(1, 3, *shape), seeded(seed % 30)) for seed in range(31)]
    assert torch.equal(drawn[0], drawn[30]) and torch.cat(drawn).shape == (31, 3, *shape)
    assert torch.cat(drawn).min() == 0 and torch.cat(drawn).max() == 1
