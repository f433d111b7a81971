"""A user's own photos: at their own size, in pairs or without labels, and on a laptop."""

import json
import shutil
import time
from itertools import islice
from pathlib import Path
from threading import Timer

import numpy as np
import pytest
import tiny
import torch
from conftest import assembled, first_gradient
from PIL import Image
from tiny import assert_close

import ggl as library
from ggl.cli.flags import read_config
from ggl.config import RlConfig, SftConfig
from ggl.data.dataset import Batch, image_tensor
from ggl.editors.tiled import by_tiles
from ggl.editors.tiling import Side
from ggl.evaluation.scoring import Scorer
from ggl.training import validation, warmup
from ggl.training.anchors import good_photo
from ggl.training.backprop import Backprop
from ggl.training.objective import Progress
from ggl.training.start import with_default_editor

SHAPES = [(96, 70), (96, 70), (66, 120), (130, 90)]
HEAD = """
import torch
from torch import nn

with torch.random.fork_rng():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

def fixed(images):
    assert images.shape[2:] == SIDES.setdefault("only", images.shape[2:])
    return images.mean((2, 3))

SIDES = {}

def counted(images):
    with open("queries", "a") as file:
        file.write("." * len(images))
    return brightest(images)

def brightest(images):  # the brightest channel, or 3 for a dark picture
    means = images.mean((2, 3))
    return 20 * torch.cat([means, 0.3 + 0 * means[:, :1]], 1)
"""


@pytest.fixture
def photos(resnet):
    """Of several shapes."""
    for split, seed in (("train", 0), ("test", 1)):
        paths = sorted(tiny.class_folders(Path("photos", split), each=4, seed=seed).rglob("*.png"))
        for index, path in enumerate(paths):
            Image.open(path).resize(SHAPES[index % 4]).save(path)
    return f"--data photos --classifier probe:{resnet}@32 --tile 64 --batch 4 --precision fp32"


@pytest.fixture
def pairs():
    """Dark pictures with no labels, and their bright twins under another suffix."""
    Path("head.py").write_text(HEAD)
    random = np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 9)):
        for index in range(count):
            pixels = random.integers(0, 100, (9, 12, 3), np.uint8)
            pixels[..., index % 3] += 150
            good = Image.fromarray(pixels).resize((96, 72))
            for kind, image in (("good", good), ("bad", good.point(lambda x: x // 4))):
                Path(kind, split).mkdir(parents=True, exist_ok=True)
                image.save(f"{kind}/{split}/{index}.{'png' if kind == 'bad' else 'bmp'}")
    return "--data bad --clean good --classifier head.py:brightest --precision fp32"


def test_validation_evaluate_and_classify_take_one_path(ggl, photos, monkeypatch):
    validated, scored, logits = [], [], Scorer._logits
    monkeypatch.setattr(Scorer, "_logits", lambda *x: scored.append(y := logits(*x)) or y)
    choose = validation.choose_gate
    monkeypatch.setattr(validation, "choose_gate", lambda *x: validated.append(x[1]) or choose(*x))
    ggl("train-sft", photos, "--updates 1 --validations 1 --policy always --out run")
    ggl("evaluate run --no-base --precision fp32")

    glasses = library.load("run", "cpu", torch.float32)
    tests = [Image.open(path) for path in sorted(Path("photos/test").rglob("*.png"))]
    before, after = glasses.compare(tests)
    assert_close(torch.cat([each["logits"] for each in scored]), torch.cat([before, after]))
    deployed = [glasses._classifier(glasses(image_tensor(image)[None])) for image in tests]
    assert_close(after, torch.cat(deployed))
    trains = glasses.classify([Image.open(path) for path in Path("photos/train").rglob("*.png")])
    assert (validated[0][:, None] - trains).abs().amax(2).amin(1).max() < 1e-3


def test_the_papers_recipe_keeps_its_resize(ggl, photos, ddpm):
    ggl(
        "evaluate",
        photos.partition(" --tile")[0],
        f"--recipe paper --prior {ddpm} --size 16 --out a",
    )
    assert json.loads(Path("a/results.json").read_text())["resize"].startswith("squashed to 32 px")


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_photos_of_mixed_shapes_give_one_gradient_at_any_micro_batch(photos, trainer):
    ours, theirs = (
        first_gradient(trainer, photos, f"--augment --micro-batch {n}")[0] for n in (1, 4)
    )
    assert ours.any()
    assert_close(ours, theirs, 1e-2)


def test_few_of_a_large_photos_tiles_carry_a_gradient():
    gain, images = torch.tensor(2.0, requires_grad=True), torch.ones(1, 3, 64, 64)
    learning, sides = [], [Side(64, 16, 4)] * 2

    def edit(tiles):
        learning.append(torch.is_grad_enabled())
        return gain * tiles

    assert_close(by_tiles(edit, images, sides, 1, 3), 2 * images)
    assert (len(learning), sum(learning)) == (25, 3)

    def gradient(batch, seed):
        return torch.autograd.grad(by_tiles(edit, images, sides, batch, 3, seed).mean(), gain)[0]

    assert_close(gradient(1, 0), gradient(8, 0))
    assert_close(
        torch.stack([gradient(8, seed) for seed in range(100)]).mean(), torch.ones(()), 0.1
    )


def test_a_restorer_learns_from_pairs_without_labels(ggl, pairs, rows, capsys):
    flags = "--editor restorer --init none --feature-weight 0 --tile 48 --batch 4 --lr 5e-3"
    ggl("train-sft", pairs, flags, "--updates 40 --warmup 2 --validations 1 --out run")
    assert "validation agreement 0.0% -> 100.0%" in capsys.readouterr().out
    ggl("evaluate run --classifier head.py:brightest --out table")
    assert "top-1 is agreement" in capsys.readouterr().out
    assert [rows("table")[name]["top1"] for name in ("original", "run")] == [0, 100]
    assert json.loads(Path("table/results.json").read_text())["top1"] == "agreement"


def test_anchors_keep_what_was_learned_on_bad_photos_off_good_ones(ggl, photos):
    good, changes = good_photo(torch.Generator().manual_seed(1)), []
    for weight in (0, 20):
        flags = f"--init none --anchor-weight {weight} --updates 12 --warmup 2 --validations 1"
        ggl("train-sft", photos, flags, f"--out {weight}")
        changes.append((library.load(str(weight), policy="always")(good) - good).abs().mean())
    assert changes[1] < changes[0] / 2


def test_a_pair_is_flipped_and_cropped_together(pairs):
    run = assembled("sft", pairs, "--tile 48 --augment --feature-weight 0 --batch 8")
    (part,) = run.batch(0).own_parts(8)
    crops = run.objective.crops(part, 1.0)
    for bad, good in zip(crops.images, crops.targets, strict=True):
        if not torch.equal(bad, good):  # a plain scene is its own target
            bad, good = (x.amax(0) - x.amax(0).mean() for x in (bad, good))  # hue is jittered
            assert torch.cosine_similarity(bad.flatten(), good.flatten(), 0) > 0.9


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_clean_photos_need_no_labels(ggl, pairs, trainer, metrics, rows):
    flags = "--data good --degrade noise --classifier head.py:network"
    ggl(f"train-{trainer}", flags, "--batch 2 --updates 1 --out run")
    assert metrics("run", "validation_clean_original") == [100]
    ggl("evaluate run --no-base --classifier head.py:network --out table")
    assert rows("table")["run"]["n"] == 9


def test_mistakes_with_pairs_are_named(refused, pairs, clip):
    assert "no class folders" in refused("train-sft --data bad")
    assert "has none" in refused("train-sft", pairs, f"--classifier clip:{clip}")
    assert "keep them apart" in refused("train-sft", pairs, "--data bad/train --clean bad/train")
    Image.new("RGB", (50, 72)).save("good/train/3.bmp")
    assert "3.bmp has another shape" in refused("train-sft", pairs)
    Path("good/train/3.bmp").unlink()
    assert "3.png has no good picture" in refused("train-sft", pairs)


@pytest.mark.parametrize(
    ("flags", "side", "device", "editor"),
    [
        ("", 224, "cpu", "restorer"),
        ("--tile 128 --lr 1e-3", 65, "mps", "restorer"),
        ("--init none", 224, "cpu", "restorer"),
        ("", 224, "cuda", None),
        ("", 64, "cpu", None),
        ("--editor diffusion", 224, "cpu", "diffusion"),
        *[(x, 224, "cpu", None) for x in ("--recipe paper", "--prior mnist", "--prompt oracle")],
    ],
)
@pytest.mark.parametrize("kind", [SftConfig, RlConfig])
def test_without_cuda_photos_get_the_restorer(kind, flags, side, device, editor, capsys):
    config = with_default_editor(read_config(kind, flags.split()), side, torch.device(device))
    assert config.edit.editor == editor
    assert ("--editor diffusion" in capsys.readouterr().out) == (editor == "restorer")


def test_a_run_that_cannot_warm_up_says_so_during_its_first_update(ggl, small, monkeypatch, capsys):
    update, heard = Backprop.update, []

    def slow(*arguments):
        for _ in range(600):
            if "warm-up" in (text := capsys.readouterr().out):
                break
            time.sleep(0.05)
        heard.append(text)
        return update(*arguments)

    ggl("train-sft", small, "--updates 2 --warmup 2")
    assert "warm-up" not in capsys.readouterr().out
    monkeypatch.setattr(Backprop, "update", slow)
    ggl("train-sft", small, "--minutes 0.00001")
    assert "won't get past its 20 updates of warm-up" in heard[0]


def test_a_long_run_is_judged_by_the_images_that_its_first_update_has_begun(monkeypatch, capsys):
    timers = []
    monkeypatch.setattr(warmup, "Timer", lambda *x: timers.append(x) or Timer(60, print))
    batch = Batch(torch.zeros(16, 3, 1, 1), torch.zeros(16), list(range(16)))
    for begun, warns in ((3, True), (8, False)):  # 3 of 16 in 40 s: 8 updates in half an hour
        with warmup.WarmupCheck(20, "").watching(batch, 30) as watched:
            list(islice(watched.own_parts(1), begun))
            wait, judge = timers.pop()
            judge()
        assert wait < 60 and ("warm-up" in capsys.readouterr().out) == warns


def test_a_users_classifier_gets_one_size_from_mixed_photos(ggl, photos, rows):
    Path("head.py").write_text(HEAD)
    ggl("train-sft --data photos --classifier head.py:fixed --batch 4 --updates 1 --out run")
    ggl("evaluate run --classifier head.py:fixed --out table")
    assert rows("table")["run"]["n"] == 12


def test_labelling_pairs_counts_against_the_queries(ggl, refused, pairs, metrics):
    flags = pairs.replace("brightest", "counted") + " --batch 2 --validation-size 2"
    assert "after 12 spent" in refused("train-rl", flags, "--queries 25")
    ggl("train-rl", flags, "--queries 45 --validations 1 --out run")
    assert len(Path("queries").read_text()) == metrics("run", "queries")[-1] <= 45


def test_good_pictures_cannot_be_added_on_resuming(ggl, refused, photos):
    ggl("train-sft", photos, "--updates 1 --out run")
    shutil.copytree("photos", "good")
    assert "--clean unset" in refused("train-sft --out run --resume --clean good")


def test_a_black_box_explores_a_large_photo_at_a_size_that_it_can_use(pairs):
    objective = assembled("rl", pairs).objective
    part = Batch(
        torch.rand(1, 3, 300, 1024), torch.zeros(1).long(), [0], torch.rand(1, 3, 300, 1024)
    )
    objective.update(part, Progress(0, 0.0), lambda: None)
    assert objective.edit(part, Progress(0, 0.0)).shape == (1, 3, 150, 512)
    assert any(p.grad is not None and p.grad.any() for p in objective.editor.parameters())
