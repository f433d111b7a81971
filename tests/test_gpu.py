"""What only a GPU can show. Everything here uses random weights, and needs no network."""

import pytest
import torch
from conftest import first_gradient
from tiny import assert_close

import ggl as library
from ggl.ops import group_norm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("trainer", ["sft", "rl"])
@pytest.mark.parametrize("models", ["small", "latent"])
def test_the_gradient_is_the_cpus(trainer, models, fused, request, monkeypatch):
    monkeypatch.setattr(group_norm, "FUSE_ON_CUDA", fused)
    flags = request.getfixturevalue(models), "--steps 5"
    on_gpu, _ = first_gradient(trainer, *flags, "--device cuda")
    assert_close(on_gpu.cpu(), first_gradient(trainer, *flags)[0], 1e-2)


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_a_compiled_half_precision_run_edits_alike_on_the_cpu(ggl, small, trainer):
    flags = "--device cuda --precision bf16 --compile on --degrade all --updates 3"
    ggl(f"train-{trainer}", small, flags, "--out run")
    ggl("evaluate run --device cuda")
    images = torch.rand(2, 3, 16, 16)
    assert_close(*(library.load("run", d, torch.float32)(images) for d in ("cuda", "cpu")), 1e-3)


def test_sampling_is_the_cpus():
    priors = (library.load_prior("mnist", device, torch.float32) for device in ("cuda", "cpu"))
    assert_close(*(library.Lab(prior, steps=5).anagram("2", "7") for prior in priors), 1e-2)
