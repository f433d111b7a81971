"""No run is lost: resuming, signals, locks, full disks and early mistakes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from conftest import words

from ggl.classifiers import backbones
from ggl.cli import main
from ggl.glasses.file import read_glasses
from ggl.priors.loading import PriorFiles
from ggl.runtime import files, runs
from ggl.training.loop import Loop

FLAGS = "--degrade all --augment --updates 4 --validations 2"


def same_files(first, second):
    return all(
        Path(first, n).read_bytes() == Path(second, n).read_bytes() for n in (runs.BEST, runs.LAST)
    )


def during_update(monkeypatch, number, action):
    """Act just after the weights have moved, when the state is at its least consistent."""
    step = Loop.step

    def interrupted(self):
        step(self)
        if self.state.update == number:
            monkeypatch.setattr(Loop, "step", step)
            action()

    monkeypatch.setattr(Loop, "step", interrupted)


@pytest.mark.parametrize("command", ["train-sft", "train-rl --ppo-epochs 2"])
@pytest.mark.parametrize(
    ("number", "update"), [(signal.SIGINT, 2), (signal.SIGTERM, 3), (signal.SIGTERM, 0)]
)
def test_a_signal_then_resume_is_exact(
    ggl, small, command, number, update, monkeypatch, metrics, capsys
):
    ggl(command, small, FLAGS, "--out whole")
    during_update(monkeypatch, update, lambda: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may ignore it
    assert main(words([command, small, FLAGS, "--out cut"])) == 128 + number
    signal.signal(signal.SIGINT, previous)
    ggl(command.split()[0], "--out cut --resume")
    assert update == 0 or f"after update {update}" in capsys.readouterr().out
    assert same_files("whole", "cut")
    assert metrics("cut", "update") == metrics("whole", "update")


def test_two_updates_and_two_more_equal_four(ggl, latent):
    ggl("train-sft", latent, "--steps 5 --updates 4 --validations 2 --out whole")
    ggl("train-sft", latent, "--steps 5 --updates 2 --validations 2 --out halves")
    half = read_glasses("halves/last.safetensors").lora
    ggl("train-sft --out halves --resume --updates 4")
    whole, resumed = (read_glasses(f"{run}/last.safetensors").lora for run in ("whole", "halves"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not all(torch.equal(whole[name], half[name]) for name in whole)


def test_a_full_disk_leaves_the_checkpoint_whole(ggl, refused, small, monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 10)
        raise OSError(errno.ENOSPC, "No space left on device")

    ggl("train-sft", small, FLAGS, "--out whole")
    with monkeypatch.context() as patch:
        during_update(patch, 3, lambda: patch.setattr(os, "fsync", full))
        assert "--out" in refused("train-sft", small, FLAGS, "--out cut")
    assert not list(Path("cut").glob(".*.partial"))
    ggl("train-sft --out cut --resume")
    assert same_files("whole", "cut")


def test_exhausted_memory_names_the_flag_and_resumes_with_it(ggl, refused, small, monkeypatch):
    during_update(monkeypatch, 1, lambda: torch.empty(2**60, dtype=torch.uint8))
    assert "--micro-batch" in refused("train-sft", small, FLAGS, "--out run")
    ggl("train-sft --out run --resume --micro-batch 1")
    assert read_glasses("run/last.safetensors").training.updates == 4


def test_a_run_is_never_overwritten_or_changed_in_passing(ggl, refused, small, colours):
    data = shutil.copytree(colours, "data")
    ggl("train-sft", small, f"--data {data} --updates 1 --out run")
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    assert "--resume" in refused("train-sft", small, "--out run")
    assert "--lr 0.002 (now 0.5)" in refused("train-sft --out run --resume --lr 0.5")
    assert "train-sft" in refused("train-rl --out run --resume")
    assert "other files" in refused("train-sft", small, "--out data --resume")
    with files.locked(Path("run")):
        assert "another process" in refused("train-sft --out run --resume")
    tiny.picture(Path("data/train/red/new.png"))
    assert "differ" in refused("train-sft --out run --resume")
    assert before == {path: path.read_bytes() for path in Path("run").glob("[!.]*")}


def test_a_run_follows_its_models_to_another_place(ggl, refused, small, ddpm, vit):
    for place in ("old", "new"):
        shutil.copytree(ddpm, f"{place}/prior")
        shutil.copytree(vit, f"{place}/vit")
    models = "--prior {0}/prior --classifier probe:{0}/vit".format
    ggl("train-sft", small, models("old"), "--updates 1 --out run")
    assert "was started with" in refused("train-sft --out run --resume", models("new"))
    shutil.rmtree("old")
    ggl("train-sft --out run --resume --updates 2", models("new"))
    assert read_glasses("run/last.safetensors").config.prior == str(Path("new/prior").resolve())


def test_a_newer_format_is_refused(ggl, refused, small, monkeypatch):
    ggl("train-sft", small, "--updates 1 --out run")
    monkeypatch.setattr(runs, "FORMAT", 0)
    assert "upgrade" in refused("evaluate run")
    assert "upgrade" in refused("train-sft --out run --resume")


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("train-sft", "--data nowhere", "nowhere does not exist"),
        ("train-sft", "--data hollow", "has no images"),
        ("train-sft", "--data broken", "cut.png"),
        ("train-sft", "--data numbered --classifier clip:some/model", "--class-names"),
        ("train-sft", "--data uneven", "'pink' is in the test split"),
        ("train-sft", "--prior ./nowhere", "does not exist"),
        ("train-sft", "--prior model.ckpt", "pickled"),
        ("train-sft", "--classifier resnet", "timm:"),
        ("train-sft", "--lr nan", "--lr"),
        ("train-sft", "--batch 0", "--batch"),
        ("train-sft", "--strength 1.5", "--strength"),
        ("train-sft", "--strength 0", "--strength"),
        ("train-sft", "--minutes 1 --epochs 1", "give one"),
        ("train-sft", "--size 17", "multiple of 2"),
        ("train-sft", "--steps 500", "--steps"),
        ("train-sft", "--prompt hello", "takes no prompt"),
        ("train-sft", "--template photo", "{name}"),
        ("train-sft", "--degrade rain", "rain"),
        ("train-sft", "--device abacus", "abacus"),
        ("train-sft", "--colour", "--colour"),
        ("train-rl", "--recipe paper --eta 0", "random step"),
        ("train-rl", "--recipe paper --strength 0.02", "random step"),
        ("train-rl", "--group 1 --batch 1", "--batch 2"),
    ],
)
def test_mistakes_are_found_before_weights_load(refused, small, command, flags, cause, monkeypatch):
    monkeypatch.delattr(PriorFiles, "load")
    monkeypatch.delattr(backbones, "_pretrained")
    (tiny.class_folders(Path("hollow")) / "empty").mkdir()
    tiny.class_folders(Path("numbered"), classes=["0", "1"])
    tiny.picture(tiny.class_folders(Path("uneven/train")).parent / "test/pink/a.png")
    cut = tiny.picture(tiny.class_folders(Path("broken/train")) / "red/cut.png")
    cut.write_bytes(cut.read_bytes()[:200])
    assert cause in refused(command, small, flags, "--out run")
    assert not Path("run").exists()


def test_a_model_that_cannot_be_downloaded_points_to_a_local_folder(refused, small, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("a long\nstory")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert "local folder" in refused("train-sft", small, "--prior some/model")
    assert "local folder" in refused("train-sft", small, "--classifier clip:some/model")


@pytest.mark.parametrize("script", ["train_sft.py", "train_rl.py", "evaluate.py"])
def test_the_scripts_report_a_mistake_without_importing_torch(script):
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[1] / script]
    result = subprocess.run([*command, "--data", "nowhere"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.endswith("ggl: --data nowhere does not exist; check the path\n")
    assert " torch\n" not in result.stderr
