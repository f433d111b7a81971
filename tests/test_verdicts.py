"""Verdicts, and the baselines that glasses are compared with."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image, ImageFilter, ImageOps
from tiny import assert_close
from torch import nn

import ggl as library
from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.filters import autocontrast, median
from ggl.data.listing import Item
from ggl.evaluation.statistics import compare
from ggl.evaluation.verdicts import direction, images_needed, is_still_improving, verdict
from ggl.runtime import runs


def paired(fixed, broken, n=400, sources=None, **more):
    before = np.arange(n) < fixed
    after = (np.arange(n) >= fixed) & (np.arange(n) < fixed + broken)
    items = [Item("", "", index % (sources or n)) for index in range(n)]
    return compare(items, after, before) | {"name": "other", "policy": "always"} | more


@pytest.mark.parametrize(
    ("row", "word", "advice"),
    [
        (paired(60, 5, over_start=paired(40, 5)), "helps", "+8.8 points"),
        (paired(60, 5, still_improving=True), "helps", "resume it"),
        (paired(60, 5, over_baseline=paired(9, 10)), "helps", "can't tell them apart"),
        (paired(60, 5, over_baseline=paired(5, 50)), "a baseline does better", "Use other"),
        (paired(60, 5, over_start=paired(3, 3)), "no better than its start", "+0.0 points"),
        (paired(60, 5, over_start=paired(5, 40)), "worse than its start", "lower --lr"),
        (paired(100, 0, sources=2), "too few images to tell", "It would take"),
        (paired(5, 60), "harms", "Don't use"),
        (paired(0, 0, policy="never"), "switched off", "The edit harms"),
        (paired(5, 0, n=20), "too few images to tell", "It would take about 40"),
        (paired(0, 0, n=20), "too few images to tell", "It would take"),
        (paired(10, 10, n=2000), "no measurable effect", "--baselines"),
    ],
)
def test_verdicts(row, word, advice):
    found, sentences = verdict(row, paired(5, 60))
    assert found == word and advice in " ".join(sentences)


def test_the_images_asked_for_usually_settle_it():
    count, random = images_needed(paired(12, 7, n=100)), np.random.default_rng(0)
    trials = random.multinomial(count, [0.12, 0.07, 0.81], 40)
    shown = np.mean([direction(paired(fixed, broken, count)) == 1 for fixed, broken, _ in trials])
    assert 0.65 < shown < 0.95


@pytest.mark.parametrize(
    ("losses", "expected"), [([2, 1.5], True), ([1, 2, 1.5], False), ([2], False)]
)
def test_a_run_is_still_improving_if_its_last_loss_is_clearly_its_lowest(losses, expected):
    lines = [
        json.dumps({"update": i, "seconds": i, "validation_loss": x}) for i, x in enumerate(losses)
    ]
    Path("metrics.jsonl").write_text("\n".join(lines) + "\n")
    assert is_still_improving(".") == expected


def test_a_run_is_compared_with_its_own_start(ggl, small, rows):
    ggl("train-sft", small, "--updates 1 --out first")
    ggl("train-sft", small.replace("--rank 2", ""), "--init first --updates 1 --lr 1e-9 --out next")
    ggl("evaluate first next --out table")
    first, second = (rows("table")[name]["over_start"] for name in ("first", "next"))
    assert (first["name"], second["name"]) == ("base", "start:next")
    assert second["fixed"] == second["broken"] == 0


def test_the_filters_are_pillows():
    images = (0.3 + 0.2 * torch.rand(1, 3, 40, 50) * 255).round() / 255
    picture = Image.fromarray(as_pixels(images[0]))
    assert_close(median(images, 5)[0], image_tensor(picture.filter(ImageFilter.MedianFilter(5))))
    assert_close(autocontrast(images)[0], image_tensor(ImageOps.autocontrast(picture, 1)), 0.03)


@pytest.fixture
def cast():
    """A perfect classifier with BatchNorm, and images under a red cast that misleads it."""
    for split, seed in (("train", 0), ("test", 1)):
        for path in tiny.class_folders(Path("cast", split), each=30, seed=seed).rglob("*.png"):
            pixels = np.array(Image.open(path)) // 3 + np.uint8([150, 0, 0])
            Image.fromarray(pixels).save(path)
    reader = nn.Linear(3, 3)
    reader.weight.data, reader.bias.data = 5 * torch.eye(3).flip(0), torch.zeros(3)  # blue first
    return nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), reader).eval()


def test_baselines_mend_a_cast_and_leave_the_classifier_alone(cast):
    before = {name: x.clone() for name, x in cast.state_dict().items()}
    run = library.train_sft(
        "cast", cast, editor="restorer", init="none", updates=1, lr=1e-9, policy="always"
    )
    rows = library.evaluate(run, None, cast, baselines=True, out="table")
    assert rows["original"]["top1"] == pytest.approx(100 / 3)
    for name in ("bias", "batchnorm", "fine-tune"):
        assert rows[f"baseline:{name}"]["top1"] == 100, name
    assert (
        rows["baseline:filter"]["setting"] and rows[run.name]["verdict"] == "a baseline does better"
    )
    assert (
        "64 px" in json.loads(Path("table/results.json").read_text())["skipped"]["baseline:photos"]
    )
    assert all(torch.equal(x, before[name]) for name, x in cast.state_dict().items())
    assert "Use baseline:" in Path("table/report.html").read_text()


def test_fine_tuning_learns(cast, monkeypatch):
    from ggl.evaluation import adapting, baselines

    ticks = iter(range(10**6))
    monkeypatch.setattr(adapting.time, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(baselines, "_training_seconds", lambda plan: 60)
    monkeypatch.setattr(adapting, "_SETTINGS", ((1.0, 1e-9), (1.0, 0.3)))
    rows = library.evaluate((), "cast", cast[1:], baselines=True, base=False)
    assert "baseline:batchnorm" not in rows and rows["baseline:fine-tune"]["top1"] > 90


def test_baselines_that_cannot_apply_say_why_and_clean_images_are_scored(cast, capsys):
    rows = library.evaluate(
        (), "cast", lambda x: cast(x), baselines=True, base=False, degrade="noise"
    )
    assert list(rows) == ["original", "baseline:filter", "baseline:bias"]
    assert "baseline:fine-tune is skipped: the classifier is a function" in capsys.readouterr().out
    assert rows["original"]["clean_top1"] == pytest.approx(100 / 3)
    assert rows["baseline:bias"]["clean_top1"] > 90
    assert list(library.evaluate((), "cast/test", cast, baselines=True, base=False)) == ["original"]


def test_advice_never_contradicts_the_figures():
    _, advice = verdict(paired(5, 60, still_improving=True), paired(5, 60))
    assert "resume" not in " ".join(advice)
    _, advice = verdict(paired(0, 0, policy="never"), paired(60, 5))
    assert "it helps here" in advice[0]


def test_baselines_learn_from_the_runs_damage_and_split(ggl, small, colours, monkeypatch):
    from ggl.evaluation import baselines

    given = []
    monkeypatch.setattr(baselines, "_tuned", lambda _, data, seconds: given.append(data) or [])
    ggl("train-sft", small, "--degrade noise --validation-size 2 --updates 1 --out run")
    ggl(f"evaluate run --data {colours} --degrade blur --baselines --no-base")
    assert given[0].damage.degrade == ("noise",)
    assert len(given[0].held_out.data) == runs.read_metrics(Path("run"))[-1]["validation_n"]


def test_a_start_edits_as_its_run_does(ggl, small, rows):
    ggl("train-sft", small, "--updates 1 --out first")
    flags = "--init first --strength 0.3 --updates 1 --out next"
    ggl("train-sft", small.replace("--rank 2", ""), flags)
    ggl("evaluate next --out table")
    assert rows("table")["start:next"]["edit"] == rows("table")["next"]["edit"]
