"""Runs that earlier releases wrote, with what each release made of them."""

import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import assert_close

import ggl as library
from ggl.runtime.archive import read_archive
from ggl.runtime.runs import FORMAT

# The run with a lens started with all but six channels at zero, so that its files compress.
RUNS = [(1, "sft"), (1, "rl"), (2, "sft"), (2, "rl")]
RUNS += [(3, "lens"), (3, "fine"), (3, "rl"), (3, "paper")]
ON_CROPS = [(2, "sft"), (3, "lens"), (3, "fine")]  # these continue under another loss


@pytest.mark.parametrize(("version", "run"), RUNS)
def test_an_earlier_run_edits_as_it_did_and_resumes(ggl, version, run, metrics):
    fixtures = Path(__file__).parent / "fixtures"
    for model in ("prior", "vit"):
        shutil.copytree(fixtures / "format-1" / model, model)
    shutil.copytree(fixtures / f"format-{version}", ".", dirs_exist_ok=True)
    for packed in Path().glob("*.tar.xz"):
        with tarfile.open(packed) as archive:
            archive.extractall(filter="data")
    tiny.class_folders(Path("data/train"), each=10)
    config = json.loads(Path(run, "config.json").read_text())
    options, updates = config["options"], config["options"]["updates"] + 2
    # A real run's paths are absolute.
    options |= {"prior": str(Path.cwd() / "prior"), "classifier": f"probe:{Path.cwd() / 'vit'}"}
    tiny.edit_json(Path(run, "config.json"), options=options)
    expected = load_file("expected.safetensors")

    def edited(path):
        return library.load(path, "cpu", torch.float32, policy="always")(expected["images"])

    assert_close(edited(run), expected[run])
    stored = load_file(f"{run}/checkpoint.safetensors")
    ggl(f"train-{config['trainer']} --out {run} --resume --updates {updates} --device cpu")
    if (version, run) not in ON_CROPS:
        change = edited(f"{run}/last.safetensors") - expected[run]
        assert_close(change, expected[f"{run} resumed"] - expected[run], 0.05)
    resumed = load_file(f"{run}/checkpoint.safetensors")
    before, after = ([int(x) for n, x in s.items() if "step/" in n] for s in (stored, resumed))
    assert before and Counter(steps + 2 for steps in before) <= Counter(after)  # it went on
    assert json.loads(Path(run, "config.json").read_text())["format"] == FORMAT
    assert len(metrics(run, "images_per_second")) == updates


def test_a_named_dataset_has_the_fingerprint_that_format_3_stored(ddpm, vit):
    images = (torch.arange(12 * 3 * 16 * 16) * 7919 % 251).byte().view(12, 3, 16, 16)
    data = torch.utils.data.TensorDataset(images, torch.arange(12) % 3)
    data.classes = ["zebra", "n01443537", "cat"]
    # A resumed run of format 3 keeps its split, which ignored near copies such as these.
    settings = {"prior": ddpm, "rank": 2, "batch": 2, "updates": 1, "group_copies": False}
    run = library.train_sft(data, f"probe:{vit}", **settings)
    assert read_archive(run / "checkpoint.safetensors")[1]["fingerprint"] == 4259537956800737157
