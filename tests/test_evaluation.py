import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import ggl as library
from ggl.cli import main
from ggl.data.corruptions import STANDARD
from ggl.data.listing import Item
from ggl.evaluation.scoring import Scorer
from ggl.evaluation.statistics import paired_interval, summarise
from ggl.glasses.file import read_glasses
from ggl.glasses.gate import Gate


def predictions(folder, row=None):
    with Path(folder, "predictions.csv").open() as file:
        return [line for line in csv.DictReader(file) if row in (None, line["row"])]


def benchmark(root, corruptions=("fog", "snow", "spatter"), each=10):
    for index, name in enumerate(corruptions):
        for severity in (1, 5):
            tiny.class_folders(root / name / str(severity), each, seed=10 * index + severity)
    return root


@pytest.fixture
def run(ggl, small):
    ggl("train-sft", small, "--degrade noise --updates 3 --lr 0.1 --policy fuse --out run")
    return "run"


def test_the_papers_table_in_one_call(ggl, latent, rows, capsys):
    ggl("train-sft", latent, "--updates 1 --out sft")
    ggl("train-rl", latent, "--updates 1 --steps 5 --out rl")
    ggl("evaluate sft rl --out table")
    table = rows("table")
    assert list(table) == ["original", "base", "sft", "base:rl", "rl"]
    assert table["base:rl"]["edit"] == table["rl"]["edit"] != table["base"]["edit"]
    for name, row in table.items():
        right = [line["label"] == line["prediction"] for line in predictions("table", name)]
        assert (row["n"], row["top3"], row["top5"]) == (18, 100, 100)  # there are three classes
        assert row["top1"] == pytest.approx(100 * np.mean(right))
    ggl("evaluate sft --prompt oracle --out oracle")
    assert rows("oracle")["sft"]["leaks_label"] and not table["sft"]["leaks_label"]
    assert "LEAKS THE LABEL" in capsys.readouterr().out


def test_an_identity_editor_reproduces_the_original_row(ggl, latent):
    ggl("evaluate", latent.replace("--batch 4", ""), "--strength 0 --degrade all --out table")
    original, base = (
        [line | {"row": ""} for line in predictions("table", r)] for r in ("original", "base")
    )
    assert original == base


def test_results_do_not_depend_on_batch_size_or_company(ggl, run):
    flags = "--recipe restore --eta 1 --steps 3 --strength 0.9 --degrade all --precision fp32"
    ggl("evaluate run", flags, "--micro-batch 7 --out all")
    ggl("evaluate run", flags, "--micro-batch 1 --limit 9 --out some")
    assert len(predictions("some", "run")) == 9
    assert all(line in predictions("all") for line in predictions("some"))
    assert sorted(line["label"] for line in predictions("some", "run")) == sorted(
        [*tiny.COLOURS] * 3
    )


def test_the_plain_edit_is_shown_beside_the_policy(ggl, run, rows):
    ggl("evaluate run --out table")
    table = rows("table")
    assert table["run:edit"]["policy"] == "always" and table["run"]["policy"].startswith("fuse")
    for row in table.values():
        change = 100 * (row["fixed"] - row["broken"]) / row["n"]
        assert row["top1"] - table["original"]["top1"] == pytest.approx(change) == row["gain"]


def test_evaluation_resumes(ggl, run, monkeypatch):
    monkeypatch.setattr(Scorer, "chunk", 8)
    ggl("evaluate run --micro-batch 2 --out whole")
    calls, logits = [], Scorer._logits

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 15:
            raise KeyboardInterrupt
        return logits(*arguments)

    monkeypatch.setattr(Scorer, "_logits", counted)
    assert main(["evaluate", "run", "--micro-batch", "2", "--out", "cut"]) == 130
    ggl("evaluate run --micro-batch 1 --out cut")
    assert len(calls) == 15 + 10 + 18  # what `base` had left after one chunk, then the run
    assert predictions("cut") == predictions("whole")


def test_labels_are_matched_by_name_and_an_unknown_class_is_refused(ggl, refused, run, rows):
    tiny.class_folders(Path("fewer"), seed=5, classes=["red", "green"])
    ggl("evaluate run --data fewer --out table")
    assert rows("table")["original"]["top1"] == 100
    tiny.class_folders(Path("fewer"), classes=["pink"])
    assert "'pink'" in refused("evaluate run --data fewer")


def test_overlap_is_found_by_content(ggl, run, colours, rows, capsys):
    from PIL import Image

    data = shutil.copytree(colours / "test", Path("mixed"))
    for number in range(4):
        Image.open(colours / f"train/red/{number}.png").save(data / f"red/other{number}.bmp")
    ggl("evaluate run --data mixed --out table")
    assert (rows("table")["run"]["overlap"], rows("table")["run"]["n"]) == (4, 22)
    assert "4 test images are also training images" in capsys.readouterr().out


def test_a_run_on_a_benchmark_is_tested_on_other_source_images(ggl, small, rows):
    data = benchmark(Path("bench"))
    ggl("train-sft", small, f"--data {data}/fog --updates 1 --out run")
    ggl(f"evaluate run --data {data} --out table")
    row = rows("table")["run"]
    assert (row["n"], row["overlap"], len(row["corruptions"])) == (6 * 2 * 2, 0, 6)
    assert len({Path(line["image"]).parts[-2:] for line in predictions("table")}) == 6


def test_unsplit_folders_are_tested_on_what_was_reserved(ggl, small, rows):
    ggl("train-sft", small, f"--data {tiny.class_folders(Path('flat'), 10)} --updates 1 --out run")
    ggl("evaluate run --data flat --out table")
    assert (rows("table")["run"]["n"], rows("table")["run"]["overlap"]) == (6, 0)


@pytest.mark.parametrize("flags", ["run", "probe:{vit} --train-data flat"])
def test_no_probe_is_scored_on_the_images_that_it_learned(ggl, small, vit, flags, rows):
    ggl("train-sft", small, f"--data {tiny.class_folders(Path('flat'), 10)} --updates 1 --out run")
    ggl("evaluate --data flat --no-base --out table --classifier", flags.format(vit=vit))
    assert rows("table")["original"]["n"] <= 8 and rows("table")["original"]["overlap"] == 0


def test_a_new_probe_is_fitted_on_training_images_only(ggl, refused, run, resnet, colours, rows):
    flags = f"--data {colours}/test --classifier probe:{resnet} --no-base --out table"
    assert "--train-data" in refused("evaluate", flags)
    ggl("evaluate run", flags)
    assert rows("table")["original"]["overlap"] == 0 and rows("table")["original"]["top1"] > 80


def test_names_stay_text_in_a_spreadsheet(ggl, clip):
    tiny.class_folders(Path("data"), 1, classes=["=1+1", "b"])
    ggl(f"evaluate --data data --classifier clip:{clip} --no-base --out table")
    assert [line["label"] for line in predictions("table")] == ["'=1+1", "b"]


def test_the_mean_weighs_standard_corruptions_equally_and_leaves_out_extras():
    cells = [("fog", 1, 0)] * 6 + [("fog", 5, 4)] * 2 + [("snow", 5, 0)] + [("spatter", 5, 9)] * 5
    items = [Item("", "a", i, name, severity) for i, (name, severity, _) in enumerate(cells)]
    ranks = np.array([rank for *_, rank in cells])
    row = summarise(items, ranks, np.ones(len(cells)), imagenet=True)
    assert (row["n"], row["top1"], row["top3"], row["top5"], row["fixed"]) == (9, 75, 75, 100, 7)
    assert "mce" not in row


def test_mce_is_100_for_alexnets_errors():
    items, ranks = [], []
    for name, errors in STANDARD.items():
        items += [Item("", "a", source, name, 3) for source in range(1000)]
        ranks += [source < 1000 * errors[2] for source in range(1000)]
    ranks = np.array(ranks, dtype=int)
    assert summarise(items, ranks, ranks, imagenet=True)["mce"] == pytest.approx(100, abs=0.2)


def test_the_interval_matches_theory_and_copies_of_a_source_do_not_narrow_it():
    changes = np.random.default_rng(1).choice([-1, 0, 1], 900, p=[0.1, 0.6, 0.3])
    expected = 100 * (changes.mean() + np.array([-1.96, 1.96]) * changes.std() / 30)
    for copies in (1, 15):
        repeated, sources = np.tile(changes, copies), np.tile(np.arange(900), copies)
        found = paired_interval(repeated, np.ones(len(sources)), sources)
        assert found == pytest.approx(expected, abs=0.4)


def test_loaded_glasses_edit_any_size_and_skip_gated_out_images(run):
    replace(read_glasses(run), gate=Gate("gate", 0.9)).save(Path("gated.safetensors"))

    def red(images):
        return 20 * images[:, :, 0, 0] * torch.tensor([1, 0, 0])

    glasses = library.load("gated.safetensors", dtype=torch.float32, classifier=red)
    images = torch.rand(3, 3, 21, 34, dtype=torch.float64)
    edited = glasses(images)
    assert (edited.shape, edited.dtype) == (images.shape, images.dtype)
    assert not edited.requires_grad
    assert 0 <= edited.min() <= edited.max() <= 1 and not torch.equal(edited, images)
    tiny.assert_close(glasses(images[1:2]), edited[1:2])
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        glasses(255 * images)

    passes = []
    glasses.editor.prior.unet.register_forward_hook(lambda _, inputs, out: passes.append(len(out)))
    images = torch.zeros(3, 3, 16, 16)
    images[0] = 1
    assert glasses.classify(images)[0].tolist() == [20, 0, 0]
    assert passes == [2]
