import json
import tempfile
from pathlib import Path

import pytest
import tiny
import torch

from ggl.cli import main
from ggl.cli.flags import read_config
from ggl.config import RlConfig, SftConfig
from ggl.training.objective import Progress
from ggl.training.train import assemble

torch.set_num_threads(1)  # the models are too small to share between threads


def built_once(builder):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        return builder(tmp_path_factory.mktemp(builder.__name__))

    return fixture


def split_colours(root):
    tiny.class_folders(root / "train", each=10)
    tiny.class_folders(root / "test", each=6, seed=1)
    return root


sd = built_once(tiny.stable_diffusion)
ddpm = built_once(tiny.ddpm)
clip = built_once(tiny.clip)
siglip = built_once(tiny.siglip)
vit = built_once(tiny.vit)
resnet = built_once(tiny.timm_resnet)
open_clip_model = built_once(tiny.open_clip_model)
cod10k = built_once(tiny.cod10k)
colours = built_once(split_colours)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the real files in ../shared are absent")
    return folder


def words(arguments):
    """Strings are split at spaces; paths are kept whole."""
    return [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]


@pytest.fixture
def ggl():
    def run(*arguments):
        assert main(words(arguments)) == 0

    return run


@pytest.fixture
def refused(capsys):
    """Run a command that must fail as a user's mistake does, and return its one line."""

    def run(*arguments):
        capsys.readouterr()
        assert main(words(arguments)) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def small(colours, ddpm, vit):
    """Flags for a quick, exact run on a pixel prior."""
    models = f"--prior {ddpm} --classifier probe:{vit}"
    return f"--data {colours} {models} --batch 4 --rank 2 --precision fp32 --device cpu"


@pytest.fixture
def latent(cod10k, sd, clip):
    """The same for the paper's setting."""
    models = f"--prior {sd} --classifier clip:{clip}"
    return f"--data {cod10k} {models} --recipe paper --batch 4 --precision fp32 --device cpu"


@pytest.fixture
def metrics():
    def read(run, key):
        entries = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return [entry[key] for entry in entries if key in entry]

    return read


@pytest.fixture
def rows():
    def read(folder):
        return {
            row["name"]: row for row in json.loads(Path(folder, "results.json").read_text())["rows"]
        }

    return read


def assembled(trainer, *flags):
    """A run that is ready to fit, in a new folder."""
    folder = Path(tempfile.mkdtemp(dir="."))
    kind = {"sft": SftConfig, "rl": RlConfig}[trainer]
    return assemble(read_config(kind, words([*flags, "--out", folder])), folder)


def first_gradient(trainer, *flags):
    """With the update's metrics. No step is taken, so several epochs add up their gradients."""
    loop = assembled(trainer, *flags)
    metrics = loop.objective.update(loop.batch(0), Progress(0, 0.0), lambda: None)
    return torch.cat([p.grad.flatten() for p in loop.weights.values()]), metrics
