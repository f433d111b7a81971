"""Every script in benchmarks/ runs to its result, at a tiny size."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from conftest import words
from PIL import Image

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch, capsys):
    """Run one in this process, which saves importing torch again, and return what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *words(arguments)])
        monkeypatch.syspath_prepend(BENCHMARKS)
        runpy.run_path(str(BENCHMARKS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def in_a_new_process(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *words(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def formats(sd, clip):
    """Tiny configs, laid out as the real ones are."""
    no_weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(sd, "formats/sd15", ignore=no_weights)
    folder = shutil.copytree(clip, Path("formats/clip-vit-base-patch16"), ignore=no_weights)
    tiny.edit_json(folder / "preprocessor_config.json", crop_size=16)
    return Path("formats")


def test_every_script_has_a_test():
    scripts = {path.stem for path in BENCHMARKS.glob("*.py") if "__main__" in path.read_text()}
    assert {f"test_{name}" for name in scripts} <= globals().keys()


def test_ablations(script, colours, ddpm, vit):
    printed = script("ablations.py", colours, f"--prior {ddpm} --classifier probe:{vit}")
    assert printed.count("RESULT") == 7


def test_commands(script):
    assert script("commands.py", "mistake", "help").count(" MiB") == 5


def test_controls(script, ggl, small, colours, rows):
    ggl("train-sft", small, "--updates 1 --out run")
    flags = "--glasses run --cnn-minutes 0.002 --pilot-minutes 0.001 --limit 6 --out table"
    script("controls.py", f"--train {colours} --test {colours}", flags)
    assert len(rows("table")) == 5 and rows("table")["DDA"]["n"] == 6


def test_full_size(formats, cod10k):
    printed = in_a_new_process("full_size.py", formats, cod10k, "--parity-size 32 --rl-steps 5")
    assert (printed.count("PARITY"), printed.count("UPDATE")) == (7, 2)


def test_kills():
    assert in_a_new_process("kills.py", "--kills 2 --updates 30").count("byte for byte") == 2


def test_lab(script):
    Path("mnist").mkdir()
    for split in ("train", "test"):
        images = np.random.default_rng(len(split)).integers(256, size=(40, 28, 28), dtype=np.uint8)
        np.savez(f"mnist/{split}.npz", images=images, labels=np.arange(40) % 10)
    assert "hybrids: " in script("lab.py", "mnist --each 1 --steps 1")


def test_rl_curves(script, ggl, small):
    ggl("train-rl", small, "--updates 2 --validations 2 --out run")
    script("rl_curves.py", "curves.png default=run")
    assert Image.open("curves.png").size == (800, 300)


def test_scaling(script):
    assert "evaluate, 100 images" in script("scaling.py", "100")


def test_speed(script, formats):
    tiny.edit_json(formats / "sd15/text_encoder/config.json", vocab_size=49408)
    text = tiny.TEXT | {"vocab_size": 49408}  # for the tokenizer that the benchmark writes
    tiny.edit_json(formats / "clip-vit-base-patch16/config.json", text_config=text)
    flags = "--quick --offline --size 16 --precision fp32 --device cpu --json speed.json"
    script("speed.py", flags, "--formats", formats.resolve(), "--only SFT empty")
    rows = json.loads(Path("speed.json").read_text())
    assert len(rows) == 2 and all(row["ratio"] > 0 and row["disagreement"] < 1e-3 for row in rows)


def test_spoil(script, colours):
    for damage in ("none", "warp", "streak", "dim", "interference"):
        script("spoil.py", damage, colours / "train", damage, "--limit 2")
        spoiled = sorted(Path(damage).glob("*/*.png"))
        clean = Image.open(Path("none", *spoiled[0].parts[1:]))
        assert len(spoiled) == 2
        assert np.array_equal(Image.open(spoiled[0]), clean) == (damage == "none")


def test_deploy():
    printed = in_a_new_process("deploy.py", "--only command --files 2 --sizes 720p")
    assert printed.count("in the network") == 2


def test_corrupt(script, colours, monkeypatch):
    """With a stand-in for the package, which is large and no dependency of ours."""
    kinds = {"fog": lambda x, severity: x // severity, "snow": lambda x, severity, seed: x}
    package = SimpleNamespace(corruption_dict=kinds, get_corruption_names=lambda: list(kinds))
    package.corrupt = lambda x, severity, name, **seed: kinds[name](x, severity, **seed)
    monkeypatch.setitem(sys.modules, "imagecorruptions", package)
    script("corrupt.py", colours / "train", "out --each 4")
    fog, snow = ({p.parts[3:] for p in Path("out", name).glob("5/*/*")} for name in kinds)
    assert len(fog) == len(snow) == 4 and fog != snow
    assert np.max(Image.open(Path("out/fog/5", *fog.pop()))) < 70


def test_ppo(script, colours, vit):
    flags = f"--classifier probe:{vit} --updates 1 --batch 2 --only weighed rollouts"
    assert script("ppo.py", colours, "out", flags).count("RESULT") == 2


def test_feeding(script):
    assert script("feeding.py", "--side 96 --count 14 --workers 1").count("RESULT") == 3


def test_memory(script, formats):
    printed = script("memory.py", formats, "--size 64 --only editing restore").splitlines()
    editing, restore = ([float(x) for x in line.split()[1:]] for line in printed[-2:])
    assert editing[0] < restore[0] < restore[1] < restore[2]  # bf16, fp16 and fp32
