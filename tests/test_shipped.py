"""The glasses in the package, with real weights."""

import pytest
import torch
import torch.nn.functional as F

import ggl as library
from ggl.config import ASSETS, CIFAR_PRIOR, SAMPLE
from ggl.glasses.file import read_glasses


@pytest.mark.parametrize("name", ["cifar10-c", "photos"])
def test_they_are_small_and_hold_no_local_path(name):
    assert (ASSETS / f"{name}.safetensors").stat().st_size < 5e6
    assert SAMPLE.stat().st_size < 6e6
    glasses = read_glasses(name)
    assert glasses.training.data is None
    assert getattr(glasses.config, "prior", CIFAR_PRIOR) == CIFAR_PRIOR


def test_they_help_on_degraded_images(ggl, rows):
    ggl("evaluate cifar10-c --limit 60 --no-base --out table")
    assert rows("table")["cifar10-c"]["gain"] > 10


def test_the_photo_glasses_take_noise_away():
    clean = F.interpolate(torch.rand(1, 3, 6, 6), (128, 150), mode="bicubic").clamp(0.1, 0.9)
    noisy = (clean + 0.2 * torch.randn_like(clean)).clamp(0, 1)
    assert (library.load("photos")(noisy) - clean).abs().mean() < (noisy - clean).abs().mean() / 2
