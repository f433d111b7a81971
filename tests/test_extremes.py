"""No editor blows up, and an edit that is not finite goes no further."""

from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image, ImageDraw
from test_editor import edit, editor_for, with_lora

import ggl as library
from ggl.data.dataset import image_tensor
from ggl.editors.configs import CascadeConfig, RestorerConfig
from ggl.editors.denoise import Denoise
from ggl.editors.restorer import Restorer
from ggl.editors.tiled import Tiled


def extreme_images(height, width):
    """Flat, smooth, saturated and finely patterned, by name."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    source = torch.Generator().manual_seed(0)
    found = {f"flat {level}": torch.full((height, width), level / 255) for level in (0, 128, 255)}
    found |= {f"checkers {n}": ((x // n + y // n) % 2).float() for n in (1, 2, 3)}
    found |= {"weave": (128 + 6 * found["checkers 2"] - 3) / 255, "stripes": (x % 2).float()}
    found |= {"ramp": x / width, "faint ramp": 0.6 + 0.05 * y / height, "dot": 1.0 * (x + y == 0)}
    found = {name: image.expand(3, -1, -1) for name, image in found.items()}
    found["red"] = torch.tensor([1.0, 0, 0]).view(3, 1, 1).expand(3, height, width)
    return found | {"static": torch.rand(3, height, width, generator=source).round()}


EDITORS = {
    "sdedit": lambda prior: editor_for(prior, "paper"),
    "tiled sdedit": lambda prior: editor_for(prior, "paper", tile=32),
    "denoise": lambda prior: editor_for(prior, "restore", exposure_gains=True, detail_gains=True),
    "fine detail": lambda prior: editor_for(prior, "restore", tile=32, fine_detail=True),
    "cascade": lambda prior: editor_for(prior, "restore", CascadeConfig, tile=32),
    "restorer": lambda _: Tiled(Restorer(RestorerConfig(tile=32), torch.bfloat16, 0)),
}


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (45, 38)])
@pytest.mark.parametrize("kind", EDITORS)
@torch.no_grad()
def test_every_editor_is_finite_on_extreme_images(ddpm, kind, shape):
    editor = EDITORS[kind](ddpm)
    editor = editor if kind == "restorer" else with_lora(editor)
    for weight in editor.weights().values():
        weight += 0.02 * torch.randn_like(weight)
    images = torch.stack(list(extreme_images(*shape).values()))
    edited = edit(editor, images)
    assert edited.shape == images.shape and 0 <= edited.min() <= edited.max() <= 1


def test_an_edit_that_is_not_finite_is_never_written_or_classified(
    ggl, refused, small, monkeypatch
):
    ggl("train-sft", small, "--updates 1 --policy always --out run")
    tiny.picture(Path("a.png"))
    monkeypatch.setattr(Denoise, "decode", lambda self, x, start: start.images / 0 * 0)
    for command in ("edit run a.png --out out", "predict run a.png", "evaluate run --out out"):
        assert "not finite" in refused(command)
    assert "not finite" in refused("train-rl", small, "--updates 1")
    assert not list(Path("out").glob("[!.]*"))
    with pytest.raises(library.UserError, match="not finite"):
        library.load("run")(torch.rand(1, 3, 8, 8))


def test_glasses_that_validation_rejected_change_nothing_unless_asked(ggl, small):
    ggl("train-sft", small, "--updates 1 --policy never --out run")
    images = torch.rand(2, 3, 16, 16)
    assert torch.equal(torch.nn.Sequential(library.load("run"))(images), images)
    assert not torch.equal(library.load("run", policy="always")(images), images)


def test_glasses_take_no_images_refuse_bad_ones_and_can_be_saved(ggl, latent):
    ggl("train-sft", latent, "--updates 1 --steps 3 --out run")
    glasses, images = library.load("run", "cpu"), torch.rand(2, 3, 16, 16)
    assert glasses.classify(images[:0]).shape == glasses.classify([]).shape == (0, 3)
    for bad in (images[0, 0], 255 * images, images * torch.nan, images.byte(), "a.png"):
        with pytest.raises(library.UserError):
            glasses(bad)
    torch.save(torch.nn.Sequential(glasses), "model.pt")
    assert torch.equal(torch.load("model.pt", weights_only=False)(images), glasses(images))


def test_a_negative_flag_works_as_a_keyword(colours, ddpm, vit):
    assert list(library.evaluate((), colours, f"probe:{vit}", no_base=True)) == ["original"]


def test_the_photo_glasses_leave_plain_scenes_and_text_alone():
    page = Image.new("RGB", (300, 224), "white")
    ImageDraw.Draw(page).multiline_text((9, 9), "Pack my box with five dozen jugs.\n" * 14, "black")
    images = extreme_images(224, 300) | {"text": image_tensor(page)}
    del images["static"]  # which is damage
    glasses = library.load("photos", "cpu", torch.float32)
    for name, image in images.items():
        assert 255 * (glasses(image) - image).abs().max() < 4, name
