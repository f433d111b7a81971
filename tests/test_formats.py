"""Runs that earlier releases wrote, with what each release made of them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import assert_close

import ggl as library
from ggl.runs import FORMAT


@pytest.mark.parametrize("run", ["sft", "rl"])
@pytest.mark.parametrize("version", range(1, FORMAT))
def test_an_earlier_run_edits_and_resumes_as_it_did(ggl, version, run, metrics):
    fixtures = Path(__file__).parent / "fixtures"
    for model in ("prior", "vit"):
        shutil.copytree(fixtures / "format-1" / model, model)
    shutil.copytree(fixtures / f"format-{version}", ".", dirs_exist_ok=True)
    tiny.class_folders(Path("data/train"), each=10)
    options = json.loads(Path(run, "config.json").read_text())["options"]  # real ones are absolute
    options |= {"prior": str(Path.cwd() / "prior"), "classifier": f"probe:{Path.cwd() / 'vit'}"}
    tiny.edit_json(Path(run, "config.json"), options=options)
    expected = load_file("expected.safetensors")

    def edited(path):
        return library.load(path, "cpu", torch.float32)(expected["images"])

    assert_close(edited(run), expected[run])
    ggl(f"train-{run} --out {run} --resume --updates 4 --device cpu")
    change = edited(f"{run}/last.safetensors") - expected[run]
    assert_close(change, expected[f"{run} resumed"] - expected[run], 0.05)
    assert json.loads(Path(run, "config.json").read_text())["format"] == FORMAT
    assert len(metrics(run, "images_per_second")) == 4
