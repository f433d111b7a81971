"""No command destroys a file, and each one's messages name flags that it has."""

import errno
import os
import random
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from conftest import words
from test_runs import during_update

import ggl as library
from ggl.cli import COMMANDS, main
from ggl.glasses.file import read_glasses
from ggl.runtime.archive import read_archive

RESULTS = ["predictions.csv", "results.json", "report.html"]
RUN = ["config.json", "adapter.safetensors", "last.safetensors", "metrics.jsonl", "curves.png"]
SCRATCH = [".lock", ".chunks/notes", *(f".{name}.partial" for name in [*RESULTS, *RUN, "0.png"])]
JUDGE = "--classifier judge.py:judge"
# Each command, and what it writes in the folder `out`.
WRITERS = {
    "train-sft {small} --updates 1 --validations 1 --resume --out out": RUN,
    "train-rl {small} --updates 1 --validations 1 --out out": RUN,
    "train-prior --data {data} --size 8 --width 4 --updates 1 --kind denoiser --resume --out out": [
        "prior.safetensors",
        *RUN,
    ],
    "evaluate {run} --limit 3 --no-base --out out": RESULTS,
    "sweep {small} --updates 1 --validations 1 --lrs 0.01 --out out": [
        "sweep.csv",
        "sweep.png",
        "lr-0.01/adapter.safetensors",
    ],
    f"reproduce cifar10-c --data benchmark {JUDGE} --out out": [
        "table.csv",
        "settings.json",
        *(f"results/classifier/{name}" for name in RESULTS),
    ],
    "edit {run} {data}/test/red --out out": ["0.png", "1.png"],
    "predict {run} {data}/test/red --out out/p.csv": ["p.csv"],
    "export {run} --out out": ["pytorch_lora_weights.safetensors"],
    "sample {prior} --steps 1 --count 1 --out out": ["0000.png", "grid.png"],
    f"probe-bias {{prior}} --steps 1 --count 2 {JUDGE} --attributes a b c --out out": [
        "bias.json",
        "grid.png",
    ],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, colours, ddpm, vit):
    out = tmp_path_factory.mktemp("files") / "run"
    flags = {"prior": ddpm, "updates": 1, "batch": 4, "validations": 1, "policy": "always"}
    return library.train_sft(colours, f"probe:{vit}", out=out, precision="fp32", **flags)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(path, source):
    """A file of the user's, or a link of either kind to one."""
    precious = Path("elsewhere", f"{source.getrandbits(64):x}")
    for folder in (path.parent, precious.parent):
        folder.mkdir(parents=True, exist_ok=True)
    precious.write_bytes(source.choice([b'{"mine": 1}', b"image,label\r\n", source.randbytes(99)]))
    path.unlink(missing_ok=True)
    source.choice([shutil.copy, os.link, os.symlink])(precious.resolve(), path)
    return {file: precious.read_bytes() for file in (path, precious)}


def test_every_command_is_tried():
    assert sorted(command.split()[0] for command in WRITERS) == sorted(COMMANDS)


@pytest.mark.parametrize("template", WRITERS, ids=lambda template: template.split()[0])
def test_no_command_changes_a_byte_that_it_did_not_write(template, small, run, colours, ddpm):
    command = template.format(small=small, run=run, data=colours, prior=ddpm).split()
    source, names = random.Random(template), WRITERS[template]
    Path("judge.py").write_text("def judge(x): return x.mean((2, 3))")
    tiny.class_folders(Path("benchmark/fog/5"), each=1, classes="012")
    inputs = contents() | contents(run) | contents(colours)

    def attempt(chosen):
        theirs = inputs.copy()
        for name in chosen:
            theirs |= plant(Path("out", name), source)
        status = main(command)
        assert [path for path in theirs if path.read_bytes() != theirs[path]] == []
        return status

    for name in names:
        assert attempt([name, *source.sample(SCRATCH, 3)]) == 2
        shutil.rmtree("out")
    assert attempt(SCRATCH) == 0
    if not command[0].startswith("train"):  # a resumed run's folder is its own
        assert attempt(names[:1]) == 2  # the user's file now stands where the command's did


def test_a_finished_run_without_its_checkpoint_is_not_started_again(refused, run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("checkpoint.*"))
    before = contents()
    assert "checkpoint.safetensors" in refused("train-sft --out run --resume --updates 2")
    assert before.items() <= contents().items()


def test_evaluate_replaces_its_own_results_but_never_its_data(ggl, refused, rows, run):
    for limit in (3, 6):
        ggl("evaluate", run, f"--limit {limit} --no-base --out out")
    assert rows("out")["run"]["n"] == 6
    before = contents("out")
    assert "an input" in refused("evaluate", run, "--data out/predictions.csv --out out")
    assert contents("out") == before


def test_evaluate_replaces_the_results_of_a_release_without_a_ledger(ggl, rows, run):
    shutil.copytree(Path(__file__).parent / "fixtures/format-3/results", "out")
    ggl("evaluate", run, "--limit 6 --no-base --out out")
    assert rows("out")["run"]["n"] == 6


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("results.json", b"", None),
        ("results.json", b'"format": 3', b'"format": 4'),
        ("predictions.csv", b"rank", b"rank,notes"),
        ("predictions.csv", b",0,1,3", b",0,1,3,look again"),
        ("predictions.csv", b"original,data/1/0.png,,,1,0,2\r\n", b""),
    ],
)
def test_a_users_copy_of_predictions_is_no_earlier_result(refused, run, name, old, new):
    path = shutil.copytree(Path(__file__).parent / "fixtures/format-3/results", Path("out")) / name
    path.unlink() if new is None else path.write_bytes(path.read_bytes().replace(old, new))
    before = contents()
    assert "predictions.csv would be replaced" in refused("evaluate", run, "--no-base --out out")
    assert contents() == before


@pytest.mark.parametrize("flags", ["", "--keep-tree"])
def test_edit_replaces_no_input_that_lies_in_its_output(run, flags):
    for seed, name in enumerate(["cats/1.png", "dogs/1.png", "cats/dogs/1.png", "1.png"]):
        tiny.picture(Path("all", name), seed=seed)
    before = contents()
    assert main(words(["edit", run, "all --out all/cats --overwrite", flags])) == 2
    assert contents() == before


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_hangup_or_a_warning_signal_leaves_a_checkpoint(run, name, monkeypatch):
    number = getattr(signal, name)
    shutil.copytree(run, "run")
    during_update(monkeypatch, 2, lambda: signal.raise_signal(number))
    previous = signal.signal(number, lambda *_: None)  # or a failure would kill the tests
    try:
        assert main(words(["train-sft --out run --resume --updates 4"])) == 128 + number
    finally:
        signal.signal(number, previous)
    assert read_archive(Path("run/checkpoint.safetensors"))[1]["state"]["update"] == 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(ggl, run, colours, code, monkeypatch):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", unsupported)
    for _ in range(2):
        ggl("edit", run, colours / "test/red/0.png", "--out out --overwrite")
    assert Path("out/0.png").exists()


def help_flags(command, capsys):
    has_more = command.startswith("train") or command == "evaluate"
    with pytest.raises(SystemExit):
        main([command, "--help-verbose" if has_more else "--help"])
    own = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    return own | help_flags("train-sft", capsys) if command == "sweep" else own


@pytest.mark.parametrize("command", COMMANDS)
def test_a_failure_names_only_flags_that_the_command_has(command, capsys, monkeypatch):
    known = help_flags(command, capsys)
    for error in (MemoryError(), KeyboardInterrupt(), OSError(errno.ENOSPC, "full")):

        def fail(arguments, error=error):
            raise error

        monkeypatch.setattr(f"ggl.cli.{command.replace('-', '_')}.main", fail)
        assert main([command]) in (2, 130)
        assert set(re.findall(r"--[a-z-]+", capsys.readouterr().err)) <= known


def test_a_shared_mistake_names_only_flags_that_the_command_has(refused, run, clip, vit, capsys):
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("adapter.*"))
    glasses = read_glasses(run)
    replace(glasses, config=replace(glasses.config, steps=10**6)).save(Path("endless"))
    tiny.picture(Path("a.png"))
    Path("judge.py").write_text("def broken(x): 1 / 0")
    tiny.class_folders(Path("benchmark/fog/5"), each=1, classes="012")
    for command in (
        "edit unfinished a.png --out out",
        "predict endless a.png",
        f"probe-bias mnist --classifier hf:{vit} --attributes thin bold --out out",
        f"predict {run} a.png --classifier judge.py:broken",
        f"reproduce cifar10-c --data benchmark --classifier clip:{clip} --out out",
    ):
        named = set(re.findall(r"--[a-z-]+", refused(command)))
        assert named <= help_flags(command.split()[0], capsys)
