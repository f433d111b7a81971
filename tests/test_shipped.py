"""The glasses in the package, with real weights. They also stand for adapter format 1."""

from ggl.adapter import read_adapter
from ggl.settings import ASSETS, SAMPLE


def test_they_are_small_and_hold_no_local_path():
    assert (ASSETS / "cifar10-c.safetensors").stat().st_size < 5e6
    assert SAMPLE.stat().st_size < 6e6
    adapter = read_adapter("cifar10-c")
    assert (adapter.training["data"], adapter.edit.prior) == (None, "google/ddpm-cifar10-32")


def test_they_help_on_degraded_images(ggl, rows):
    ggl("evaluate cifar10-c --limit 60 --no-base --out table")
    assert rows("table")["cifar10-c"]["gain"] > 10
