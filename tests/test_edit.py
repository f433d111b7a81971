"""What ggl edit writes: grey, alpha, profiles, folders, large photos, and a stopped job."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import ExifTags, Image, ImageCms

import ggl as library
from ggl.cli import main, unlabelled
from ggl.data.dataset import as_pixels, image_tensor
from ggl.editors.configs import DenoiseConfig, RestorerConfig
from ggl.editors.restorer import Restorer
from ggl.editors.tiled import Tiled
from ggl.glasses.file import read_glasses
from ggl.glasses.gate import Gate

TINT = np.array([20, -10, 0])


@pytest.fixture(autouse=True)
def tinting(monkeypatch):
    """The glasses `tint`, on 16 px tiles, and `never`. Returns the size of each batch of tiles."""
    sizes = []

    def forward(self, images, context):
        sizes.append(len(images))
        return images + torch.tensor(TINT / 255).float().view(3, 1, 1)

    monkeypatch.setattr(Restorer, "forward", forward)
    config = RestorerConfig(tile=16)
    weights = Restorer(config, torch.float32, 0).weights()
    glasses = replace(read_glasses("cifar10-c"), config=config, lora={}, weights=weights)
    for name, gate in (("tint", "always"), ("never", "never")):
        replace(glasses, gate=Gate(gate)).save(Path(name))
    Path("judge.py").write_text("def judge(x): return x.mean((2, 3)).repeat(1, 4)[:, :10]")
    return sizes


def pixels(path):
    return np.array(Image.open(path)).astype(int)


def edited(ggl, image, name="a.png", **options):
    image.save(name, **options)
    ggl("edit tint", name, "--out out")
    return Image.open("out/a.png")


@pytest.mark.parametrize(
    ("mode", "name", "written"),
    [("L", "a.jpg", "L"), ("LA", "a.png", "LA"), ("RGB", "a.png", "RGB"), ("P", "a.png", "RGB")],
)
def test_grey_stays_grey(ggl, mode, name, written):
    result = edited(ggl, Image.fromarray(tiny.pixels()[..., 0]).convert(mode), name)
    change = np.array(result.convert("RGB"), int) - np.array(Image.open(name).convert("RGB"))
    assert result.mode == written and not np.ptp(change, axis=2).any()


def test_a_cut_out_keeps_its_alpha_upright_and_gets_no_halo(ggl):
    colours, alpha = tiny.pixels(size=(300, 9)), tiny.pixels(seed=1, size=(300, 9))[..., :1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # upside down
    result = np.array(edited(ggl, Image.fromarray(np.dstack([colours, alpha])), exif=exif))
    assert np.array_equal(result[::-1, ::-1, 3:], alpha)
    assert np.median(result[::-1, ::-1, :3] - colours.astype(int), (0, 1)).tolist() == list(TINT)


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.jpg"), ("RGBA", "a.png"), ("CMYK", "a.tif")])
def test_the_colour_profile_is_kept_if_it_describes_the_output(ggl, mode, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"RGB ", b"CMYK", 1) if mode == "CMYK" else profile
    result = edited(ggl, Image.fromarray(tiny.pixels()).convert(mode), name, icc_profile=profile)
    assert result.info.get("icc_profile") == (None if mode == "CMYK" else profile)


def test_evaluate_reads_a_kept_tree(ggl, rows, colours):
    Path("judge.py").write_text("def judge(x): return x.mean((2, 3)).flip(1)")
    ggl("edit tint", colours, "--keep-tree --out out")
    for path in colours.rglob("*.png"):
        expected = (pixels(path) + TINT).clip(0, 255)
        assert np.array_equal(pixels("out" / path.relative_to(colours)), expected)
    ggl("evaluate --data out --classifier judge.py:judge --no-base --out table")
    assert rows("table")["original"]["n"] == 18


def test_only_glasses_that_shrink_an_image_say_so(ggl, ddpm, capsys):
    Image.fromarray(tiny.pixels(size=(120, 120))).save("a.png")
    config = DenoiseConfig(prior=str(ddpm), size=16, steps=1, strength=0.1, eta=0, guidance=0)
    untuned = replace(read_glasses("tint"), weights={})
    for name, tile in (("whole", 0), ("tiled", 64)):
        replace(untuned, config=replace(config, tile=tile)).save(Path(name))
    for glasses, is_said in (("whole", True), ("tiled", False), ("tint", False)):
        ggl(f"edit {glasses} a.png --out out --overwrite")
        assert ("glasses work at" in capsys.readouterr().out) == is_said


def test_export_refuses_glasses_whose_work_is_not_in_a_lora(refused):
    assert "restorer" in refused("export photos --out lora --format lora")
    assert not Path("lora").exists()


@pytest.mark.parametrize("large", [0, 2**22])
def test_an_edit_that_is_not_finite_is_not_written(refused, large, monkeypatch):
    monkeypatch.setattr("ggl.glasses.module._LARGE", large)
    monkeypatch.setattr(Restorer, "forward", lambda self, images, context: (images - 0.5).log())
    assert "not finite" in refused("edit tint", tiny.picture(Path("a.png")), "--out out")
    assert not Path("out").exists()


def test_what_validation_rejected_is_applied_only_when_asked(ggl, capsys):
    before = pixels(tiny.picture(Path("a.png")))
    for flag, is_edited in (("", False), ("--policy always", True)):
        ggl("edit never a.png --out out --overwrite", flag)
        assert ("--policy always" in capsys.readouterr().out) != is_edited
        assert np.array_equal(pixels("out/a.png"), (before + TINT * is_edited).clip(0, 255))
        ggl("predict never a.png --classifier judge.py:judge --out p.csv --overwrite", flag)
        (row,) = csv.DictReader(Path("p.csv").read_text().splitlines())
        assert (row["before_confidence"] != row["after_confidence"]) == is_edited
        capsys.readouterr()


@pytest.mark.parametrize("out", ["out", "in/out", "in"])
def test_a_stopped_edit_goes_on_where_it_stopped(ggl, refused, tinting, out, monkeypatch, capsys):
    files = [tiny.picture(Path(f"in/{number}.jpg"), seed=number) for number in range(5)]
    command, forward = f"edit tint in --out {out}", Restorer.forward

    def stop_later(*arguments):
        if tinting:
            raise KeyboardInterrupt
        return forward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(unlabelled, "_BATCH_IMAGES", 2)
        patch.setattr(Restorer, "forward", stop_later)
        assert main(command.split()) == 130
    assert "run the same command" in capsys.readouterr().err
    ggl(command)
    assert tinting == [2, 3]  # as batches, and no image twice
    for path in files:
        expected = (pixels(path) + TINT).clip(0, 255)
        assert np.array_equal(pixels(f"{out}/{path.stem}.png"), expected)
    assert "--overwrite" in refused(command.replace("tint", "never"))
    tiny.picture(files[0], seed=9)
    assert "--overwrite" in refused(command)


def test_naming_many_namesakes_takes_linear_work(monkeypatch):
    files = [Path(f"{number}/a/b/c/frame.png") for number in range(300)]
    steps, equal, normalize = [], Path.__eq__, unlabelled.unicodedata.normalize
    with monkeypatch.context() as patch:
        patch.setattr(Path, "__eq__", lambda *pair: steps.append(0) or equal(*pair))
        patch.setattr("unicodedata.normalize", lambda *pair: steps.append(0) or normalize(*pair))
        stems = unlabelled.output_stems(files)
    assert len(set(stems)) == len(files) and len(steps) < 20 * len(files)


@pytest.mark.parametrize("shape", [(70, 45), (9, 40), (16, 16), (45, 7)])
def test_a_large_photo_is_edited_in_strips_as_it_would_be_whole(shape, monkeypatch):
    def forward(self, tiles, context):  # depends on the tile, and on the whole picture
        whole = context.whole.thumbnail[..., 5:6, 20:21] - context.whole.mean
        return tiles.flip(2) + 3 * whole

    monkeypatch.setattr(Restorer, "forward", forward)
    glasses, picture = library.load("tint", "cpu"), Image.fromarray(tiny.pixels(size=shape))
    expected = as_pixels(glasses(image_tensor(picture)))
    heights, tiled = [], Tiled.forward
    monkeypatch.setattr("ggl.glasses.module._LARGE", 20)
    monkeypatch.setattr(Tiled, "forward", lambda *a: heights.append(a[1].shape[2]) or tiled(*a))
    small, result = glasses([picture.resize((4, 4)), picture])
    assert np.abs(np.array(result, int) - expected).max() <= 1
    assert small.size == (4, 4) and max(heights) <= 32  # twice the tile
