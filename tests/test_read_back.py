"""Files that we wrote are checked once, when they are read back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ggl as library
from ggl.config import OptimiserOptions
from ggl.runtime.hub import ASSETS
from ggl.runtime.runs import read_metrics
from ggl.training.optimiser import Optimiser


@pytest.fixture(scope="module")
def finished(tmp_path_factory, colours, ddpm, vit):
    flags = {"prior": ddpm, "updates": 2, "batch": 4, "rank": 2, "policy": "always"}
    out = tmp_path_factory.mktemp("read") / "run"
    return library.train_sft(colours, f"probe:{vit}", out=out, **flags)


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, Path("run"))


def faults(content, depth=2):
    """Copies of a JSON object with one key missing, added or mistyped, and that key."""
    yield content | {"stray": 1}, "stray"
    for key, value in content.items():
        yield {k: v for k, v in content.items() if k != key}, key
        yield content | {key: [[{}]]}, key
        if isinstance(value, dict) and depth > 1 and key != "scheduler":
            yield from ((content | {key: x}, name) for x, name in faults(value, depth - 1))


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["ggl"])


def rewrite(path, header, **tensors):
    saved = {name: x.clone() for name, x in load_file(path).items()} | tensors
    save_file(saved, path, {"ggl": header if isinstance(header, str) else json.dumps(header)})


def test_every_key_of_a_config(refused, run):
    for content, key in faults(json.loads((run / "config.json").read_text())):
        (run / "config.json").write_text(json.dumps(content))
        line = refused("train-sft --out run --resume")
        assert "config.json" in line, key


def test_every_key_of_a_glasses_header(run):
    path = run / "adapter.safetensors"
    for header, _ in [*faults(header_of(path)), ("{", ""), ("[]", "")]:
        rewrite(path, header)
        with pytest.raises(library.UserError, match=r"adapter\.safetensors"):
            library.load(run)


def test_every_key_of_a_checkpoint(refused, run):
    path = run / "checkpoint.safetensors"
    for header, key in faults(header_of(path)):
        rewrite(path, header)
        assert "checkpoint.safetensors" in refused("train-sft --out run --resume"), key


def test_every_key_of_a_small_prior():
    path = shutil.copy(ASSETS / "priors/mnist.safetensors", "own.safetensors")
    for header, _ in faults(header_of(path)):
        rewrite(path, header)
        with pytest.raises(library.UserError, match=r"own\.safetensors"):
            library.load_prior(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 10**6}, "steps"),
        ({"size": 10**6}, "size"),
        ({"tile": 1}, "tile"),
        ({"strength": 7}, "strength"),
    ],
)
def test_impossible_settings_in_a_header(run, change, cause):
    header = header_of(run / "adapter.safetensors")
    rewrite(run / "adapter.safetensors", header | {"edit": header["edit"] | change})
    with pytest.raises(library.UserError, match=cause):
        library.load(run)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("editor/gains.bias", torch.full((64,), torch.nan)),
        ("editor/gains.bias", torch.ones(3)),
        ("probe/bias", torch.ones(9)),
    ],
)
def test_tensors_that_do_not_fit(run, name, tensor):
    path = run / "adapter.safetensors"
    rewrite(path, header_of(path), **{name: tensor})
    with pytest.raises(library.UserError, match=name.partition("/")[2]):
        library.load(run)


def test_a_truncated_log_costs_only_its_last_line(ggl, run, metrics):
    log = run / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    ggl("evaluate run --no-base")
    ggl("train-sft --out run --resume --updates 3")
    assert len(metrics(run, "loss")) == 3


def test_a_run_says_how_many_updates_it_will_make(ggl, small, capsys):
    ggl("train-sft", small, "--epochs 0.4 --out run")
    assert "training for 3 updates" in capsys.readouterr().out


def test_results_hold_what_is_needed_to_repeat_a_row(ggl, latent):
    ggl("evaluate", latent.replace("--batch 4", ""), "--template a{name} --prompt oracle --out t")
    results = json.loads(Path("t/results.json").read_text())
    assert results["rows"][1]["timesteps"] == [301, 201, 101, 1]
    assert results["prompts"] == ["aBatFish", "aCrab", "aOwl"]
    assert results["oracle_prompts"][0] == "A clear photo of BatFish"
    assert "16 px" in results["resize"] and "bicubic" in results["resize"]


@pytest.mark.parametrize("key", ["update", "seconds", "loss", "validation_loss"])
def test_a_mistyped_value_in_the_log_costs_only_its_line(ggl, run, key):
    log = run / "metrics.jsonl"
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    next(entry for entry in entries if key in entry)[key] = "x"
    log.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert len(read_metrics(run)) == len(entries) - 1
    ggl("train-sft --out run --resume --updates 3")


@pytest.mark.parametrize("kept", [0, 1, -1])
def test_a_sweep_never_scores_a_run_by_a_cut_log(ggl, refused, small, kept):
    command = f"sweep --lrs 0.01 {small} --updates 2 --validations 2 --out sweep"
    ggl(command)
    log = Path("sweep/lr-0.01/metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:kept]))
    assert "metrics.jsonl lacks the last validation" in refused(command)


@pytest.mark.parametrize("soap", [False, True])
def test_every_tensor_of_an_optimiser(soap):
    weights = {"w": torch.rand(4, 3, 3, 3).requires_grad_(), "b": torch.rand(4).requires_grad_()}
    optimiser = Optimiser(weights, OptimiserOptions(), soap=soap)
    sum(weight.square().sum() for weight in weights.values()).backward()
    optimiser.step(0, 0)
    state = optimiser.state()
    optimiser.load_state(state)
    for kind, tensors in state.items():
        for name in tensors:
            others = {key: x for key, x in tensors.items() if key != name}
            for damaged in (others, others | {name: torch.ones(7)}):
                with pytest.raises(library.UserError, match=f"checkpoint.* {kind}/{name}"):
                    optimiser.load_state(state | {kind: damaged})


def test_resuming_a_finished_run_writes_its_lost_adapter_again(ggl, run, capsys):
    (run / "adapter.safetensors").unlink()
    last = {name: x.clone() for name, x in load_file(run / "last.safetensors").items()}
    ggl("train-sft --out run --resume")
    assert "latest weights" in capsys.readouterr().out
    torch.testing.assert_close(load_file(run / "adapter.safetensors"), last)


def test_a_lost_adapter_costs_no_queries(ggl, refused, small):
    ggl("train-rl", small, "--queries 200 --out run")
    Path("run/adapter.safetensors").unlink()
    assert "copy last.safetensors" in refused("train-rl --out run --resume")
