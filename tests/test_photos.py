"""Tiles, masks and the generated tasks."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from conftest import assembled
from PIL import Image
from test_editor import edit, editor_for, with_lora
from tiny import assert_close

import ggl as library
from ggl.data.degrade import degrade, degrade_each
from ggl.data.readers.discover import discover
from ggl.data.tasks import apply_tasks, without_background
from ggl.editors.tiled import by_tiles
from ggl.editors.tiling import Side
from ggl.glasses.file import read_glasses
from ggl.runtime.seeds import generator
from ggl.training.crops import random_crops
from ggl.training.losses import pixel_error


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (16, 16), (17, 29), (61, 45)])
@pytest.mark.parametrize("batch", [1, 5])
def test_tiles_of_a_pointwise_edit_add_up_to_that_edit(shape, batch):
    images, sizes = torch.rand(2, 3, *shape), []

    def square(tiles):
        sizes.append(len(tiles))
        assert tiles.shape[2:] == (16, 16)
        return tiles**2

    assert_close(
        by_tiles(square, images, [Side(max(n, 16), 16, 4) for n in shape], batch), images**2
    )
    assert max(sizes) <= max(2, batch)


def test_tiles_that_disagree_leave_no_seam():
    def shade(tiles):
        return torch.rand(len(tiles), 1, 1, 1).round().expand_as(tiles)

    result = by_tiles(shade, torch.zeros(1, 1, 416, 500), [Side(n, 128, 32) for n in (416, 500)], 4)
    assert result.max() - result.min() > 0.99
    assert max(result.diff(dim=dim).abs().max() for dim in (2, 3)) < 0.05


def test_a_tile_is_edited_as_in_training_and_the_gains_see_the_whole(ddpm):
    editor = with_lora(editor_for(ddpm, "restore", tile=32))
    images = torch.rand(2, 3, 70, 90) / 2 + 0.25
    whole, corner = edit(editor, images), images[..., :32, :32]
    assert_close(whole[..., :19, :19], edit(editor.unwrapped, corner)[..., :19, :19])

    editor = with_lora(editor_for(ddpm, "restore", tile=32, exposure_gains=True))
    editor.unwrapped.gains.exposure.data.normal_(0, 0.02)
    darker = images.clone()
    darker[..., 40:, 40:] = 0
    assert (edit(editor, images) - edit(editor, darker))[..., :8, :8].abs().max() > 1e-3
    assert_close(edit(editor, images)[1:], edit(editor, images[1:]))


def test_an_image_and_its_target_are_cropped_alike():
    images = torch.rand(3, 3, 40, 50)
    crops = random_crops(images, (16, 16), [1, 2, 3])
    assert torch.equal(random_crops(2 * images[1:], (16, 16), [2, 3]), 2 * crops[1:])
    assert not torch.equal(random_crops(images, (16, 16), [4, 5, 6]), crops)


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_large_images_train_in_tiles_and_keep_their_size(ggl, ddpm, resnet, metrics, trainer):
    for path in tiny.class_folders(Path("photos"), each=4).rglob("*.png"):
        Image.open(path).resize((160, 140)).save(path)
    flags = f"--data photos --prior {ddpm} --classifier probe:{resnet}@160 --degrade noise"
    flags += " --no-lens" * (trainer == "sft")
    ggl(f"train-{trainer}", flags, "--size 16 --tile 32 --rank 2 --batch 2 --updates 2 --out run")
    adapter = read_glasses("run")
    assert (adapter.config.size, adapter.config.tile) == (16, 32)
    assert adapter.weights["fine_detail.out"].any()
    assert not metrics("run", "cross_entropy")  # a crop has no label
    for size in ((75, 33), (9, 20)):
        assert library.load("run", "cpu", policy="always")(Image.new("RGB", size)).size == size


def test_a_pixel_prior_tiles_large_images_unless_told_otherwise(ddpm, vit, refused):
    for path in tiny.class_folders(Path("photos"), each=4).rglob("*.png"):
        Image.open(path).resize((200, 200)).save(path)
    flags = f"--data photos --prior {ddpm} --classifier probe:{vit} --dry-run"
    sizes = {"": (64, 128), "--degrade all": (48, 192), "--degrade all --no-lens": (64, 128)}
    for more, wanted in (sizes | {"--tile 0": (128, 0), "--recipe paper": (128, 0)}).items():
        config = assembled("sft", flags, more).objective.editor.config
        assert (config.size, config.tile) == wanted
    assert "--tile 0" in refused("train-rl", flags, "--recipe paper --tile 32")
    assert "even number" in refused("train-sft", flags, "--tile 33")


def test_every_degradation_works_at_a_photos_size():
    clean = F.interpolate(torch.rand(40, 3, 12, 12), (96, 120), mode="bilinear")
    degraded = degrade(clean, ["all"], generator("test"))
    assert 0 <= degraded.min() <= degraded.max() <= 1
    assert ((degraded - clean).abs().mean((1, 2, 3)) > 0.003).all()


def test_camouflage_mixes_the_object_with_a_background_that_ignores_it():
    images = torch.rand(8, 3, 32, 32) / 5 + 0.4
    shuffled = images.flip(3)  # the same mean colour
    for difficulty in (0.0, 0.3, 1.0):
        one, masks = apply_tasks(images, ["camouflage"], difficulty, generator("test"))
        other, _ = apply_tasks(shuffled, ["camouflage"], difficulty, generator("test"))
        wanted = (1 - difficulty) * masks * (images - shuffled)
        assert (one - other - wanted).abs().max() < 1e-5
    assert 0.4 < masks.mean() < 0.8
    assert (masks[..., 16, 16] == 1).all()


def test_partial_erases_the_share_asked_for_and_all_leaves_the_tasks_out():
    images = torch.rand(32, 3, 32, 32)
    for difficulty in (0.0, 0.3, 0.7):
        erased = apply_tasks(images, ["partial"], difficulty, generator("test"))[0] != images
        assert erased.float().mean() == pytest.approx(difficulty, abs=0.03)
    easy, hard = (degrade_each(images[:4], ["all"], 0, range(4), d) for d in (0.1, 0.9))
    assert torch.equal(easy, hard)


def test_a_suppressed_background_is_quiet_and_the_object_untouched():
    images, masks = torch.rand(2, 3, 32, 32), torch.zeros(2, 1, 32, 32)
    masks[0, :, :10] = 1
    target = without_background(images, masks)
    assert torch.equal(target[0, :, :10], images[0, :, :10])
    assert target[0, :, 10:].std() < images[0, :, 10:].std() / 10
    assert torch.equal(target[1], images[1])


def test_masks_follow_their_images_into_training_and_no_further(small, colours, refused, ggl, rows):
    for split in ("train", "test"):
        for path in tiny.class_folders(Path("data", split), each=5).rglob("*.png"):
            mask, side = Path("data/masks", *path.parts[1:]), Image.open(path).width
            mask.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.tile(np.arange(side) < side // 2, (side, 1))).save(mask)
    flags = f"{small} --data data --masks --augment --batch 12 --dry-run"
    batch = assembled("sft", flags).batch(0)
    kept_pixels = batch.targets == batch.images
    kept = kept_pixels.float().mean((1, 2))
    assert {(row[0] == 1, row[-1] == 1) for row in kept.tolist()} == {(True, False), (False, True)}
    on_object, on_background = (
        torch.rand_like(batch.targets) * m for m in (kept_pixels, ~kept_pixels)
    )
    assert pixel_error(batch.targets + on_object, batch) == 0
    assert pixel_error(batch.targets + on_background, batch) > 0.2
    assert assembled("sft", flags, "--no-masks").batch(0).targets is None
    assert "no training image has a mask" in refused("train-sft", small, "--masks")

    for mask in Path("data/masks/test").rglob("*.png"):
        mask.write_text("never read")
    ggl("train-sft", small, "--data data --masks --updates 1 --out run")
    ggl("evaluate run --out table")
    assert rows("table")["run"]["n"] == 15
    for mask in Path("data/masks/train").rglob("*.png"):
        mask.write_text("broken")
    assert "drop --masks" in refused("train-sft", flags)


def test_cod10k_brings_its_masks(cod10k):
    items = discover(cod10k).splits["train"]
    assert all(Path(i.mask).parts[-2:] == ("GT_Object", Path(i.path).stem + ".png") for i in items)


def test_a_task_has_no_clean_picture_and_is_tested_at_its_own_difficulty(ggl, small):
    flags = f"{small} --degrade camouflage --difficulty 0.25"
    assert assembled("sft", flags).batch(0).targets is None
    ggl("train-sft", flags, "--updates 1 --out run")
    ggl("evaluate run --out table")
    results = json.loads(Path("table/results.json").read_text())
    assert (results["degrade"], results["difficulty"]) == (["camouflage"], 0.25)
