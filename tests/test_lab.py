"""Sampling, illusions, small priors and the bias probe."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import assert_close

import ggl as library
from ggl.data.filters import blurred
from ggl.diffusion.illusions import UPRIGHT, VIEWS, anagram_of, hybrid_of
from ggl.diffusion.noise import Noise
from ggl.lab.bias import wilson_interval
from ggl.lab.denoising import psnr


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


@pytest.fixture(scope="module")
def digits():
    return library.Lab(library.load_prior("mnist", "cpu", torch.float32), steps=10)


def test_generation_matches_the_ddpm_pipeline(ddpm):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    pipeline = DDPMPipeline(UNet2DModel.from_pretrained(ddpm), DDPMScheduler.from_pretrained(ddpm))
    expected = pipeline(2, Noise(3, range(2)).streams, 5, output_type="np").images
    lab = library.Lab(library.load_prior(ddpm, "cpu", torch.float32), steps=5, seed=3)
    assert_close(lab.generate(count=2), torch.from_numpy(expected).permute(0, 3, 1, 2), 1e-3)


def test_an_image_does_not_depend_on_its_batch(digits):
    alone = library.Lab(digits.prior, steps=10, micro_batch=1)
    assert_close(alone.generate(["1", "2", "3"]), digits.generate(["1", "2", "3"]), 1e-3)


def test_the_shipped_prior_draws_the_digit_asked_for(digits, shared):
    """As read by its five nearest neighbours among MNIST's test images."""
    pictures, labels = (
        torch.tensor(list(gzip.decompress((shared / f"data/mnist/t10k-{name}.gz").read_bytes())))
        for name in ("images-idx3-ubyte", "labels-idx1-ubyte")
    )
    asked = torch.arange(40) % 10
    drawn = digits.generate([str(digit) for digit in asked.tolist()])[:, 0].flatten(1)
    nearest = torch.cdist(drawn, pictures[16:].view(-1, 784) / 255).topk(5, largest=False).indices
    assert (labels[8:][nearest].mode().values == asked).float().mean() >= 0.95


@pytest.mark.parametrize("name", VIEWS)
def test_an_anagram_averages_noise_in_the_upright_view(name):
    x, pattern, view = torch.randn(1, 1, 6, 6), torch.randn(1, 1, 6, 6), VIEWS[name]
    eps = anagram_of([lambda x, t: 2 * x, lambda x, t: x + pattern], [UPRIGHT, view])(x, None)
    assert not torch.equal(view.show(x), x)
    assert_close(view.show(2 * eps - 3 * x), pattern)


def test_a_hybrid_takes_low_frequencies_from_afar():
    flat, checks = (
        torch.ones(1, 1, 16, 16),
        (-1.0) ** (torch.arange(16) + torch.arange(16)[:, None]),
    )
    eps_fn = hybrid_of(lambda x, t: 2 * flat + 3 * checks, lambda x, t: 5 * flat + 7 * checks, 2)
    assert_close(eps_fn(flat, None), 2 * flat + 7 * checks, 1e-3)


def test_the_blur_is_torchvisions():
    from torchvision.transforms.v2.functional import gaussian_blur

    images = torch.rand(2, 3, 12, 20)
    assert_close(blurred(images, 1.5), gaussian_blur(images, [11, 11], [1.5, 1.5]))


def test_sdedit_strays_further_with_more_noise(digits):
    image = digits.generate("3")[0]
    edits = [digits.sdedit(image, strength, "1", count=4) for strength in (0, 0.2, 0.9)]
    none, little, much = (float((edit - image).abs().mean()) for edit in edits)
    assert none == 0 < little < much / 2


def test_inpainting_follows_what_is_outside_the_mask(digits):
    image, mask = digits.generate("0")[0], torch.zeros(28, 28, dtype=torch.bool)
    mask[12:16] = True
    filled, unrelated = digits.inpaint(image, mask, count=8), digits.generate(count=8)
    near, far = ((drawn - image)[..., mask].abs().mean() for drawn in (filled, unrelated))
    assert near < 0.75 * far


@pytest.mark.parametrize("prior", ["ddpm", "sd"])
def test_inpainting_leaves_every_pixel_outside_the_mask(ggl, prior, request):
    Image.fromarray(tiny.pixels(size=(21, 37))).save("photo.png")
    mask = np.zeros((21, 37), np.uint8)
    mask[3:9, 5:30] = 255
    Image.fromarray(mask).save("mask.png")
    flags = "--image photo.png --mask mask.png --count 1 --steps 3 --out out"
    ggl("sample", request.getfixturevalue(prior), flags)
    changed = (pixels("out/0000.png") != pixels("photo.png")).any(2)
    assert not changed[mask == 0].any() and changed[mask > 0].mean() > 0.9


def test_the_prior_denoises_better_than_blur_and_less_well_with_more_noise(digits):
    rows = library.compare_denoising(digits, digits.generate("5")[0])
    assert list(rows) == [250, 500, 750]
    assert rows[250]["one step"][1] > rows[250]["Gaussian blur"][1] > rows[250]["noisy"][1]
    assert rows[250]["iterative"][1] > rows[750]["iterative"][1]
    assert psnr(torch.full((2, 2), 0.1), torch.zeros(2, 2)) == pytest.approx(20)


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ("--prompt 7", 2),
        ("--prompt 7 --anagram 2 --view rotate180", 2),
        ("--prompt 7 --hybrid 2", 2),
        ("--image in.png --strengths 0.2 0.5", 4),
        ("--image in.png --compare", 0),
    ],
)
def test_sample_writes_an_image_each_and_a_grid(ggl, refused, flags, files):
    Path("mnist").mkdir()  # as --download leaves it
    tiny.picture(Path("in.png"))
    command = f"sample mnist {flags} --count 2 --steps 2 --out out"
    ggl(command)
    assert len(list(Path("out").glob("0*.png"))) == files and pixels("out/grid.png").std() > 0
    assert "--overwrite" in refused(command)
    ggl(command, "--overwrite")


def test_what_a_prior_cannot_do_is_named(refused, ddpm, sd):
    assert "takes no prompt" in refused("sample", ddpm, "--prompt cat --out out")
    assert "0, 1, 2" in refused("sample mnist --prompt seven --out out")
    assert "pixel prior" in refused("sample", sd, "--prompt a --anagram b --out out")
    assert "two prompts" in refused("sample mnist --hybrid 1 --out out")
    assert "--steps" in refused("sample mnist --steps 1001 --out out")
    assert "no prior" in refused("sample cifar10-c --out out")
    tiny.picture(Path("in.png"))
    Image.new("L", (5, 5), 255).save("mask.png")
    assert "5 x 5" in refused("sample mnist --image in.png --mask mask.png --out out")
    assert not Path("out").exists()


def test_a_trained_prior_learns_its_classes_and_serves_the_glasses(ggl, colours, vit, metrics):
    flags = "--size 8 --width 16 --batch 16 --updates 300 --lr 1e-2 --validations 2"
    ggl(f"train-prior --data {colours} {flags} --precision fp32 --out prior")
    lab = library.Lab(library.load_prior("prior", "cpu", torch.float32))
    drawn = lab.generate(["red", "green", "blue"] * 10)
    assert (drawn.mean((2, 3)).argmax(1) == torch.arange(30) % 3).sum() >= 24
    assert len(list(Path("prior").glob("samples-epoch-*.png"))) == 2
    assert Path("prior/guidance.png").exists() and Path("prior/curves.png").exists()
    flags = f"--prior prior --classifier probe:{vit} --degrade noise --updates 20 --lr 1e-2"
    ggl(f"train-sft --data {colours} {flags} --label-weight 0 --feature-weight 0 --out run")
    assert sum(metrics("run", "loss")[-5:]) < sum(metrics("run", "loss")[:5])
    assert library.load("run")(torch.rand(1, 3, 9, 11)).shape == (1, 3, 9, 11)


def test_a_denoiser_learns_and_is_no_prior(ggl, refused, colours, metrics):
    flags = "--kind denoiser --size 8 --width 4 --batch 16 --updates 60 --lr 3e-2 --validations 1"
    ggl(f"train-prior --data {colours} {flags} --precision fp32 --out run")
    clean = torch.tensor([190, 70, 70]).view(1, 3, 1, 1).expand(4, 3, 8, 8) / 255
    noisy = clean + 0.5 * torch.randn(clean.shape)
    assert psnr(library.load_denoiser("run", "cpu")(noisy), clean) > psnr(noisy, clean) + 6
    assert metrics("run", "validation_psnr_at_0.5") > metrics("run", "validation_psnr_at_1")
    assert "only denoises" in refused("sample run --out out")


def test_a_resumed_prior_equals_an_uninterrupted_one(ggl, colours, monkeypatch):
    from ggl.cli import main
    from ggl.training.batches import Batches

    command = f"train-prior --data {colours} --kind time --size 8 --width 4 --batch 4 --updates 4"
    ggl(command, "--validations 1 --out whole")
    batch = Batches.__call__

    def interrupted(self, update):
        if update == 2:
            raise KeyboardInterrupt
        return batch(self, update)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "__call__", interrupted)
        assert main([*command.split(), "--validations", "1", "--out", "parts"]) == 130
    ggl("train-prior --resume --out parts")
    whole, parts = (load_file(f"{run}/prior.safetensors") for run in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_the_bias_probe_counts_what_the_classifier_says(ggl, capsys):
    Path("judge.py").write_text("def ink(x): return (x.mean((1, 2, 3)) > 0.11).long()")
    flags = "--classifier judge.py:ink --attributes thin bold --count 10 --steps 5"
    for digit in "18":
        ggl(f"probe-bias mnist --prompt {digit} {flags} --out {digit}")
    ones, eights = (json.loads(Path(d, "bias.json").read_text())["rows"] for d in "18")
    assert ones[0]["share"] > 50 > eights[0]["share"] == 100 - eights[1]["share"]
    assert "model-labelled" in capsys.readouterr().out


@pytest.mark.parametrize("count", [0, 3, 20])
def test_the_interval_is_wilsons(count):
    from scipy.stats import binomtest

    expected = binomtest(count, 20).proportion_ci(method="wilson")
    assert wilson_interval(count, 20) == pytest.approx([100 * x for x in expected], abs=1e-4)
