"""The report, edit, predict and the Python API."""

import base64
import copy
import csv
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image
from tiny import assert_close
from torch import nn
from torch.utils.data import TensorDataset

import ggl as library
from ggl.cli import COMMANDS, main
from ggl.cli.unlabelled import output_stems
from ggl.evaluation.verdicts import direction


@pytest.fixture(scope="module")
def run(tmp_path_factory, colours, ddpm, vit):
    out = tmp_path_factory.mktemp("using") / "run"
    flags = {"prior": ddpm, "degrade": "all", "updates": 4, "lr": 0.1, "policy": "always"}
    return library.train_sft(colours, f"probe:{vit}", out=out, precision="fp32", **flags)


def test_the_report_shows_images_fixed_and_broken_and_names_stay_text(run):
    names = ["<script>alert(1)", 'b&w "{{7*7}}"']
    for shade, name in zip((110, 146), names, strict=True):
        for number in range(30):
            tiny.picture(Path("data", name, f"<i>{number}.png"), [shade] * 3, [shade, number])

    def corner(images):  # one pixel decides, so that any edit both fixes and breaks
        return (images[:, 0, 0, 0] > 0.5).long()

    row = library.evaluate(run, "data", corner, out="out", precision="fp32")["run"]
    page = Path("out/report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;alert(1)" in page
    assert "{{7*7}}" in page and f"run: {row['verdict']}" in page and "Training: run" in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    for title, count in (("Fixed", row["fixed"]), ("Broken", row["broken"])):
        section = re.split("<h[23]>", page.partition(f"<h3>{title}")[2])[0]
        pictures = re.findall('base64,([^"]+)', section)
        assert len(pictures) == 2 * min(6, count) > 0
        before, after = (tiny.read(io.BytesIO(base64.b64decode(text))) for text in pictures[:2])
        assert_close(after, library.load(run, "cpu", torch.float32)(before), 0.01)
        assert corner(before[None]) != corner(after[None])


@pytest.mark.parametrize(
    ("interval", "changed", "expected"),
    [([1, 5], 20, 1), ([-5, -1], 20, -1), ([-1, 5], 20, 0), ([100, 100], 3, 0)],
)
def test_a_gain_counts_if_chance_does_not_explain_it(interval, changed, expected):
    assert direction({"gain_interval": interval, "sources_changed": changed}) == expected


def test_edit_keeps_each_size_and_equals_the_library(ggl, run):
    Path("in/deep").mkdir(parents=True)
    Image.fromarray(tiny.pixels(size=(9, 31))).save("in/deep/wide.png")
    tiny.picture(Path("in/square.jpg"))
    Path("in/notes.txt").write_text("not an image")
    for _ in range(2):  # the second time, its own output lies inside its input
        ggl("edit", run, "in in/square.jpg --out in/out --precision fp32 --overwrite")
    assert sorted(path.name for path in Path("in/out").glob("*.png")) == ["square.png", "wide.png"]
    expected = library.load(run, "cpu", torch.float32)(tiny.read("in/deep/wide.png"))
    assert_close(tiny.read("in/out/wide.png"), expected, 0.005)


def test_edit_replaces_no_input_and_no_earlier_file(refused, run):
    before = tiny.picture(Path("in/a.png")).read_bytes()
    Path("link").symlink_to("in")
    tiny.picture(Path("other/a.png"))
    assert "replace an input" in refused("edit", run, "in --out link --overwrite")
    assert "exists" in refused("edit", run, "other --out in")
    assert Path("in/a.png").read_bytes() == before


def test_outputs_never_collide():
    files = ["a/x.png", "b/x.png", "b/X.jpg", "a-x.png", "c/y.png", "b/x.PNG"]
    stems = output_stems([Path(file) for file in files])
    assert stems == ["a-x-2", "b-x-png", "b-X-jpg", "a-x", "y", "b-x-PNG-2"]


def test_a_broken_file_is_named_or_skipped(ggl, refused, run):
    tiny.picture(Path("in/good.png"))
    Path("in/bad.png").write_bytes(b"no")
    assert "bad.png" in refused("edit", run, "in --out out")
    ggl("edit", run, "in --out out --skip-unreadable")
    assert [path.name for path in Path("out").glob("*.png")] == ["good.png"]


def test_predict_agrees_with_evaluate_and_names_stay_text(ggl, run, colours):
    shutil.copytree(colours / "test", "=cells")
    ggl("predict", run, "=cells --precision fp32 --out sheets/p.csv")
    ggl("evaluate", run, "--data =cells --precision fp32 --out table")
    predicted, scored = (
        list(csv.DictReader(Path(file).read_text().splitlines()))
        for file in ("sheets/p.csv", "table/predictions.csv")
    )
    for column, name in (("before", "original"), ("after", "run")):
        assert [r[column] for r in predicted] == [
            r["prediction"] for r in scored if r["row"] == name
        ]
    assert all(row["image"].startswith("'=cells") for row in predicted)


def test_glasses_take_pil_images_and_compose(run):
    glasses, picture = library.load(run, "cpu", torch.float32), tiny.picture(Path("a.png"))
    wide, square = glasses([Image.new("L", (30, 10), 99), Image.open(picture)])
    assert wide.size == (30, 10) and square == glasses(Image.open(picture))
    model = nn.Sequential(glasses, nn.Flatten(), nn.Linear(3 * 16 * 16, 2)).train()
    images = tiny.read(picture)[None].requires_grad_()
    model(images).sum().backward()
    assert images.grad.any() and len(list(model.parameters())) == 2
    assert_close(glasses.classify(Image.open(picture)), glasses.classify(images))
    with pytest.raises(ValueError, match="normalising"):
        glasses(images - 0.5)


class Stripes(nn.Module):
    """Reads 12 px images alone, and needs their contrast to be normal."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm2d(3), nn.Parameter(torch.tensor(20.0))

    def forward(self, images):
        rows = self.norm(images).view(-1, 3, 2, 6, 12).mean((1, 3, 4))
        return self.gain * torch.stack([rows[:, 0] - rows[:, 1] - 0.15, 0 * rows[:, 0]], 1)


def faint_stripes(count, seed):
    labels = torch.arange(count) % 2
    images = 0.5 + 0.01 * torch.randn(count, 3, 12, 12, generator=torch.manual_seed(seed))
    images[:, :, :6] += 0.06 * (1 - 2 * labels).view(-1, 1, 1, 1)
    return TensorDataset(images, labels)


@pytest.mark.parametrize("trainer", ["train_sft", "train_rl"])
def test_own_dataset_and_module(trainer, ddpm):
    network = Stripes()
    before = copy.deepcopy(network.state_dict())
    flags = {"prior": ddpm, "updates": 30, "lr": 1e-2, "batch": 8, "validations": 1}
    folder = getattr(library, trainer)(
        faint_stripes(40, 0), network, validation=faint_stripes(20, 1), out="run", **flags
    )
    rows = library.evaluate(folder, faint_stripes(40, 2), network)
    assert (rows["original"]["top1"], rows["run"]["verdict"], rows["run"]["overlap"]) == (
        50,
        "helps",
        0,
    )
    assert network.training and network.norm.training and network.gain.grad is None
    assert all(torch.equal(tensor, before[name]) for name, tensor in network.state_dict().items())
    assert library.load(folder, classifier=network.eval()).classify(
        torch.rand(2, 3, 12, 12)
    ).shape == (2, 2)


def test_mistakes_in_python_are_named(ddpm):
    data, flags = faint_stripes(20, 0), {"prior": ddpm, "updates": 1}
    for settings, cause in [({"epoch": 1}, "no setting epoch"), ({"degrade": "fog"}, "haze")]:
        with pytest.raises(library.UserError, match=cause):
            library.train_sft(data, Stripes(), **flags, **settings)
    with pytest.raises(library.UserError, match="train_rl"):
        library.train_sft(data, lambda images: Stripes()(images.detach()).detach(), **flags)
    with pytest.raises(library.UserError, match="normalise"):
        library.train_sft([(torch.randn(3, 12, 12), 0)], Stripes(), **flags)


def test_a_dry_run_estimates_and_saves_nothing(ggl, small, capsys):
    ggl("train-sft", small, "--updates 500 --dry-run")
    assert "about 500 updates" in capsys.readouterr().out and not os.listdir()


def test_a_run_holds_pictures_and_a_tensorboard_log(ggl, small, metrics):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ggl("train-sft", small, "--updates 3 --tensorboard --out run")
    logged = [event.value for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss")]
    assert logged == pytest.approx(metrics("run", "loss"))
    assert all(Image.open(f"run/{name}.png").width > 99 for name in ("before-after", "curves"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "--out" in text and len(text.splitlines()) < 90


def test_help_and_mistakes_import_no_torch():
    script = f"""
import contextlib, sys
from ggl.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert main([command, "--no-such-flag"]) == 2
assert main("edit cifar10-c nowhere --out x".split()) == 2
assert main("edit nowhere . --out x".split()) == 2
assert main("evaluate nowhere".split()) == 2
assert "torch" not in sys.modules
"""
    tiny.picture(Path("a.png"))
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_the_wheel_works_outside_the_checkout(small, colours):
    root, skipped = (
        Path(__file__).parents[1],
        shutil.ignore_patterns(".*", "runs", "results", "build"),
    )
    shutil.copytree(root, "source", ignore=skipped)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "./source"], check=True)
    subprocess.run([*pip, "install", "--no-deps", "-t", "site", *Path().glob("*.whl")], check=True)
    assert {path.name for path in Path("site").iterdir() if "dist" not in path.name} == {
        "ggl",
        "bin",
    }
    assert Path("site/ggl/py.typed").exists()
    script = f"""
import ggl.cli
assert "site" in ggl.__file__
for command in [
    "train-sft {small} --updates 1 --out run",
    "evaluate run --out table",
    "edit cifar10-c {colours}/test/red/0.png --out edited",
    "sample mnist --steps 2 --out drawn",
]:
    assert ggl.cli.main(command.split()) == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": "site"}
    )
    assert all(map(os.path.exists, ["table/report.html", "edited/0.png", "drawn/grid.png"]))
