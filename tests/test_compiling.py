"""torch.compile: the same results, one graph a network, and no run lost to it."""

import time
from pathlib import Path

import pytest
import torch
import torch._inductor.metrics
from safetensors.torch import load_file
from tiny import assert_close

from ggl.evaluation.scoring import Scorer
from ggl.runtime import compiling
from ggl.runtime.compiling import Compiler

FIXTURES = Path(__file__).parent / "fixtures/format-1"


@pytest.fixture
def backend(monkeypatch):
    """Have torch.compile hand its graphs to a function, in place of Inductor."""
    compile_ = torch.compile

    def use(function):
        torch.compiler.reset()
        monkeypatch.setattr(
            torch, "compile", lambda f, **options: compile_(f, backend=function, **options)
        )

    return use


def broken(graph, inputs):
    raise RuntimeError("no such instruction\nand a long story")


def test_the_three_commands_under_inductor_agree_with_eager(ggl, colours, monkeypatch):
    models = f"--prior {FIXTURES}/prior --classifier probe:{FIXTURES}/vit --data {colours}"
    training = f"{models} --rank 2 --targets attention --batch 4 --updates 2 --degrade noise"
    logits, score = {"off": [], "on": []}, Scorer._logits

    def recorded(*arguments):
        result = score(*arguments)
        logits[mode].append(result["logits"])
        return result

    monkeypatch.setattr(Scorer, "_logits", recorded)
    runs = {"sft": "train-sft", "rl": "train-rl", "ppo": "train-rl --recipe paper --steps 8"}
    torch.compiler.reset()
    kernels = torch._inductor.metrics.generated_kernel_count
    for mode in logits:
        flags = f"--precision fp32 --device cpu --compile {mode}"
        for run, command in runs.items():
            ggl(command, training, flags, f"--out {mode}/{run}")
        ggl("evaluate off/sft --no-base --micro-batch 4", flags, f"--out {mode}/table")
    cache_hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    assert torch._inductor.metrics.generated_kernel_count > kernels or cache_hits
    for run in runs:
        saved = [load_file(f"{mode}/{run}/checkpoint.safetensors") for mode in ("on", "off")]
        names = [name for name in saved[0] if name.startswith("exp_avg/")]  # the gradients' mean
        assert_close(*(torch.cat([each[n].flatten() for n in names]) for each in saved), 1e-3)
    assert_close(torch.cat(logits["on"]), torch.cat(logits["off"]))


@pytest.mark.parametrize("command", ["train-sft", "train-rl", "evaluate"])
def test_compiled_steps_have_no_break_and_no_recompile(ggl, latent, command, backend):
    graphs = []
    backend(lambda graph, inputs: graphs.append(graph) or graph.forward)
    flags = "--updates 2 --steps 10" if "train" in command else "--micro-batch 4"
    ggl(
        command,
        latent.replace("--batch 4", "--batch 4" * ("train" in command)),
        flags,
        "--compile on",
    )
    assert len(graphs) == 3  # the UNet, the decoder and the classifier


def test_compiled_evaluation_edits_each_image_once(ggl, small, backend, monkeypatch):
    sizes, score = [], Scorer._logits
    backend(lambda graph, inputs: graph.forward)
    monkeypatch.setattr(Scorer, "_logits", lambda *x: sizes.append(len(x[2].ids)) or score(*x))
    monkeypatch.setattr(Scorer, "chunk", 8)  # as on a large GPU, where a batch outgrows a chunk
    ggl(
        "evaluate",
        small.replace("--batch 4 --rank 2", ""),
        "--micro-batch 64 --compile on --limit 17",
    )
    assert sizes == [8, 8, 1] * 2


@pytest.mark.parametrize("command", ["train-sft", "train-rl", "evaluate eager"])
def test_under_auto_a_failed_compile_costs_one_line(
    ggl, small, command, backend, monkeypatch, capsys
):
    flags = f"{small} --updates 3" if "train" in command else "--precision fp32 --micro-batch 4"
    ggl(command if "train" in command else "train-sft", small, "--updates 3 --out eager")
    backend(broken)
    monkeypatch.setitem(compiling.PAYS_AFTER_SECONDS, "cpu", 0)
    ggl(command, flags, "--out auto")
    assert capsys.readouterr().out.count("compiling failed") == 1
    if "train" in command:
        files = (Path(run, "last.safetensors").read_bytes() for run in ("auto", "eager"))
        assert next(files) == next(files)


def test_a_compile_that_was_asked_for_fails_with_the_remedy(refused, small, backend):
    backend(broken)
    assert "--compile off" in refused("train-sft", small, "--updates 1 --compile on")


def test_compiling_is_not_on_the_runs_clock(ggl, small, backend, metrics, monkeypatch):
    hours, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    backend(lambda graph, inputs: hours.append(1) or graph.forward)
    ggl("train-sft", small, "--updates 2 --compile on --out run")
    assert hours and metrics("run", "seconds")[-1] < 3600


def test_compiling_is_automatic_only_for_long_jobs():
    def pays(choice, seconds):
        return Compiler(choice, torch.device("cpu")).pays(seconds)

    assert [pays("auto", 60), pays("auto", 1e5)] == [False, True]
    assert [pays("on", 0), pays("off", 1e5)] == [True, False]
