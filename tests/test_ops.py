"""The faster forms of our layers, against their plain definitions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny import assert_close

from ggl.nets.blocks import Conv3x3, Upsample
from ggl.ops import cpu_forms, winograd

KERNELS = Path(__file__).parents[1] / "kernels"


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (5, 7, 9, 6), (2, 40, 37, 18), (3, 8, 4, 4)])
@pytest.mark.parametrize("crowded", [False, True])
def test_winograd_is_a_convolution(shape, crowded, monkeypatch):
    if crowded:  # small inputs then take the paths of large ones
        monkeypatch.setattr(winograd, "_STRIP_TILES", 4)
        monkeypatch.setattr(winograd, "_BLOCK_WEIGHTS", 1)
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(70, shape[1], 3, 3)
    bias = torch.randn(70) if crowded else None
    ours, plain = winograd.convolve(x, weight, bias), F.conv2d(x, weight, bias, padding=1)
    assert_close(ours, plain, 2e-5)
    outer = torch.randn_like(plain)
    assert_close(*(torch.autograd.grad(y, x, outer)[0] for y in (ours, plain)), 2e-5)


def test_winograd_compiles_as_one_graph_and_leaves_trainable_weights_alone():
    layer, x = Conv3x3(96, 96), torch.randn(1, 96, 16, 16, requires_grad=True)
    assert not winograd.pays(x, layer.weight)
    plain = layer(x)
    assert winograd.pays(x, layer.requires_grad_(False).weight)
    ours = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_close(ours, plain)
    assert_close(torch.autograd.grad(ours.sum(), x)[0], torch.autograd.grad(plain.sum(), x)[0])


@pytest.mark.parametrize("width", [5, 96])
def test_upsampling_equals_nearest_then_convolution(width):
    layer, x = Upsample(width).requires_grad_(False), torch.randn(2, width, 13, 12)
    layer.fold()
    doubled = F.interpolate(x, scale_factor=2)
    assert_close(layer(x), F.conv2d(doubled, layer.conv.weight, layer.conv.bias, padding=1))
    layer.conv.weight = torch.nn.Parameter(-layer.conv.weight, False)  # as merging a LoRA does
    assert_close(layer(x), F.conv2d(doubled, layer.conv.weight, layer.conv.bias, padding=1))


@pytest.mark.parametrize("shape", [(3, 12, 5, 7), (1, 4, 1, 9), (2, 8, 1, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_group_norm_has_the_gradient_of_torchs(shape, dtype, tolerance):
    norm = torch.nn.GroupNorm(2, shape[1]).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    x, outer = (1 + torch.randn(shape)).to(dtype).requires_grad_(), torch.randn(shape)
    plain = norm(x.float())
    wanted = torch.autograd.grad(plain, x, outer)[0].float()
    ours = cpu_forms.group_norm(x, norm.to(dtype))
    assert_close(ours.float(), plain, tolerance)
    assert_close(torch.autograd.grad(ours, x, outer.to(dtype))[0].float(), wanted, tolerance)


def test_attention_in_blocks_equals_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(cpu_forms, "_MOST_SCORES", 50)
    inputs = [torch.randn(2, 3, tokens, 6, requires_grad=True) for tokens in (17, 11, 11)]
    ours, plain = cpu_forms.attend(*inputs), F.scaled_dot_product_attention(*inputs)
    assert_close(ours, plain)
    outer = torch.randn_like(plain)
    for pair in zip(*(torch.autograd.grad(y, inputs, outer) for y in (ours, plain)), strict=True):
        assert_close(*pair)


def workbench(script, *flags):
    """In a process of its own: Triton chooses its interpreter as it is imported."""
    pytest.importorskip("triton")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, KERNELS / script, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_triton_kernels_agree_under_the_interpreter():
    assert workbench("parity.py", "--device", "cpu").count("ok ") >= 10


def test_the_triton_kernels_compile_for_sm_90():
    assert len({line.split()[0] for line in workbench("build.py").splitlines()}) == 6
