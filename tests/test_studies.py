"""ggl reproduce and ggl sweep, on tiny random models."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ggl.priors import lora
from ggl.priors.loading import load_prior
from ggl.runtime.hub import read_json
from ggl.studies import estimates
from ggl.training.ppo import PPO


def table(path):
    with Path(path).open(newline="") as file:
        return {line[0]: line[1:] for line in csv.reader(file)}


@pytest.fixture
def models(sd, clip):
    return f"--prior {sd} --classifier clip:{clip} --device cpu --precision fp32 --out study"


def authors_loras(sd):
    """Their two spellings of the same tensors."""
    unet = load_prior(sd, "cpu", torch.float32).unet
    lora.attach(unet, "attention", 4, torch.Generator())
    for file, names in (
        ("rl", "unet.{}.lora.{}.weight"),
        ("sft", "base_model.model.{}.lora_{}.weight"),
    ):
        parts = ("down", "up") if file == "rl" else "AB"
        tensors = {
            names.format(name, part): torch.randn_like(factor) / 50
            for name, layer in lora.layers(unet).items()
            for part, factor in zip(parts, (layer.down, layer.up), strict=True)
        }
        save_file(tensors, f"{file}.safetensors")
    return "--loras rl.safetensors sft.safetensors"


def test_table_1_resumes_and_holds_its_runs_figures(
    ggl, refused, rows, models, cod10k, sd, monkeypatch
):
    command = f"reproduce cod10k --data {cod10k} {models} --updates 1 --batch 2 --limit 6"
    command += f" {authors_loras(sd)}"

    def stop(*arguments, **settings):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PPO, "update", stop)
        with pytest.raises(AssertionError, match="130"):
            ggl(command)
    finished = Path("study/results/paper-sft/results.json").stat().st_mtime_ns
    ggl(command)
    assert Path("study/results/paper-sft/results.json").stat().st_mtime_ns == finished
    lines = table("study/table.csv")
    assert {"linear probe", "resize only", "rl.safetensors", "sft.safetensors"} < lines.keys()
    for name in ("paper-sft", "paper-rl", "restore"):
        measured = rows(f"study/results/{name}")
        assert lines[name][:2] == ["6", f"{measured[name]['top1']:.2f}"]
        assert lines[f"base for {name}"][1] == f"{measured['base']['top1']:.2f}"
    assert lines["grouped-rl"][1] == f"{rows('study/results/grouped-rl')['grouped-rl']['top1']:.2f}"
    assert lines["paper-sft"][-1] == "25.32 / 45.95 / 56.07"
    assert "limit 6" in refused(command, "--limit 7")


def test_only_one_row_of_the_prompts_table_sees_a_label(ggl, rows, models, shared):
    ggl(
        f"reproduce prompts --data {shared}/data/COD10K-v3 {models} --updates 1 --batch 2 --limit 3"
    )
    last = {path.name: list(rows(path).values())[-1] for path in Path("study/results").iterdir()}
    assert [name for name, row in last.items() if row.get("leaks_label")] == ["oracle-told"]
    assert last["de-camouflage"]["edit"]["prompt"] == "De-camouflage the animal"
    assert len(table("study/table.csv")) == 8


def test_the_digits_table_tells_one_row_the_class(ggl, rows, colours, vit):
    for split in ("train", "test"):
        for colour, digit in (("red", "3"), ("blue", "7")):
            shutil.copytree(colours / split / colour, f"digits/{split}/{digit}")
    flags = "--updates 1 --batch 2 --limit 2 --precision fp32 --out study"
    ggl(f"reproduce mnist --data digits --classifier probe:{vit}", flags)
    last = {path.name: list(rows(path).values())[-1] for path in Path("study/results").iterdir()}
    assert [name for name, row in last.items() if row.get("leaks_label")] == ["oracle-told"]
    assert read_json(Path("study/results/oracle-told/results.json"))["oracle_prompts"] == ["3", "7"]
    lines = table("study/table.csv")
    assert len(lines) == 10 and lines["ppo"][1] == f"{last['ppo']['top1']:.2f}"


def test_a_dry_run_estimates_each_row_and_saves_nothing(
    ggl, refused, models, cod10k, monkeypatch, capsys
):
    monkeypatch.setattr(estimates, "_seconds", lambda work: (work(), 36.0)[1])
    command = f"reproduce cod10k --data {cod10k} {models} --batch 4 --micro-batch 2 --dry-run"
    ggl(command, "--updates 1000 --limit 4")
    lines = {
        words[0]: words[1:]
        for words in map(str.split, capsys.readouterr().out.split("\n"))
        if words
    }
    for name, passes in {"paper-sft": 2, "paper-rl": 2, "restore": 2, "grouped-rl": 1}.items():
        assert lines[name][0] == "1,000" and 0 < float(lines[name][1]) - 10 * passes < 2
    assert not Path("study").exists()
    assert "does not exist" in refused(command, "--prior ./absent")


def test_a_corruption_table_is_at_severity_5(ggl, models, shared):
    ggl(f"reproduce cifar10-c --data {shared}/data/CIFAR-10-C {models}")
    lines = table("study/table.csv")
    assert (lines["glass_blur"][0], lines["glass_blur"][-1]) == ("20", "43.00")
    assert lines["mean of 15"][-1] == "61.16"


def test_imagenet_c_and_the_real_cod10k_files_fill_their_tables(ggl, rows, models, shared):
    ggl(f"reproduce imagenet-c --data {shared}/data/photos-c5 {models} --limit 30")
    lines, alone = table("study/table.csv"), rows("study/results/classifier")["original"]
    assert (len(lines), lines["fog"][0]) == (17, "2")
    assert lines["mean of 15"][:2] == ["30", f"{alone['top1']:.2f}"]

    flags = f"--data {shared}/data/COD10K-v3 {models}-2 --updates 1 --batch 2 --limit 3"
    ggl("reproduce cod10k", flags)
    lines = table("study-2/table.csv")
    assert {lines[name][0] for name in ("resize only", "paper-sft", "paper-rl", "restore")} == {"3"}
    assert "linear probe" not in lines  # the sample tests on classes that it never trains on


def test_a_sweep_trains_each_point_as_the_trainer_would(ggl, refused, small, metrics):
    flags = f"{small} --degrade noise --updates 2 --validations 1"
    ggl("sweep --strengths 0.1 0.3", flags, "--lrs 0.001 0.05 --out sweep")
    ggl("train-sft", flags, "--strength 0.3 --lr 0.05 --out alone")
    with Path("sweep/sweep.csv").open(newline="") as file:
        results = {(r["strength"], r["lr"]): r for r in csv.DictReader(file)}
    assert len({result["cross-entropy"] for result in results.values()}) == 4
    assert (
        results["0.3", "0.05"]["cross-entropy"] == f"{metrics('alone', 'validation_loss')[0]:.4g}"
    )
    assert Path("sweep/sweep.png").stat().st_size
    assert "--prompt" in refused("sweep --guidances 1 7 --out other", flags)
    assert "--strength 2" in refused("sweep --strengths 0.1 2 --out other", flags)
    assert not Path("other").exists()
