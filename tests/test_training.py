"""Both trainers, through the command line."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from conftest import words
from PIL import Image
from safetensors.torch import load_file
from tiny import assert_close

from ggl.config import RlOptions, SftOptions
from ggl.glasses.file import read_glasses
from ggl.priors.conditioning import TextConditioning
from ggl.runtime import devices
from ggl.training import backprop, loop, ppo, validation
from ggl.training.launch import open_job, read_options

TRAINERS = {"sft": (SftOptions, backprop.backprop), "rl": (RlOptions, ppo.ppo)}


def first_gradient(trainer, *flags):
    kind, method = TRAINERS[trainer]
    options = read_options(kind, words([*flags, "--out", tempfile.mkdtemp(dir=".")]))
    with open_job(options) as job:
        figures = method(job, options)(job.batch(0), 0, lambda: None)
        return torch.cat([p.grad.flatten() for p in job.parameters().values()]), figures


def test_the_paper_recipes():
    sft, rl = (
        read_options(kind, ["--recipe", "paper", "--data", "."]) for kind, _ in TRAINERS.values()
    )
    assert (sft.lr, sft.weight_decay, sft.batch, sft.epochs, sft.rank) == (1e-4, 0.01, 16, 30, 4)
    assert (rl.lr, rl.weight_decay, rl.batch, rl.updates, rl.clip) == (1e-4, 1e-4, 256, 500, 1e-4)
    assert (rl.reward, rl.targets, rl.exploration, sft.tone) == ("logit", "attention", 0, False)


def before_and_after(trainer, objective, *flags):
    """The objective on a batch that training never draws, with the same noise both times."""
    kind, method = TRAINERS[trainer]
    options = read_options(kind, words([*flags, "--validations 1 --out run"]))
    with open_job(options) as job:
        update, trainer_loop = method(job, options), loop.Loop(job)
        before = update(job.batch(999), 999, trainer_loop.optimiser.zero_grad)[objective]
        trainer_loop.run(update)
        return before, update(job.batch(999), 999, lambda: None)[objective]


def test_sft_lowers_its_loss_on_a_latent_prior(latent):
    before, after = before_and_after(
        "sft", "loss", latent, "--batch 8 --updates 30 --lr 1e-2 --steps 5 --targets wide"
    )
    assert after < before - 0.15


def test_ppo_raises_its_reward_on_a_latent_prior(latent, metrics):
    flags = "--batch 32 --updates 21 --lr 3e-3 --steps 2 --strength 1 --targets wide"
    before, after = before_and_after("rl", "reward", latent, flags)
    assert after > before + 0.03
    assert Image.open("run/trajectory-00010.png").height > 0
    assert len(metrics("run", "kl")) == len(metrics("run", "images_per_second")) == 21


def test_restore_undoes_a_degradation_from_clean_targets_alone(ggl, small, metrics):
    flags = "--degrade contrast --label-weight 0 --feature-weight 0 --lr 1e-2 --batch 16"
    ggl("train-sft", small, flags, "--updates 40 --validations 1 --out run")
    losses = metrics("run", "loss")
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("flags", ["--recipe paper --steps 10", "--degrade all"])
def test_the_micro_batch_does_not_change_the_update(trainer, flags, small):
    whole, _ = first_gradient(trainer, small, flags, "--batch 5 --micro-batch 5")
    for size in (1, 2, 3):
        parts, _ = first_gradient(trainer, small, flags, f"--batch 5 --micro-batch {size}")
        assert_close(parts, whole, 1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_ratio_is_one_before_any_update(latent, precision):
    gradient, figures = first_gradient(
        "rl", latent, f"--steps 10 --prompt crab --precision {precision}"
    )
    assert (figures["ratio"], figures["clip_fraction"], figures["kl"]) == (1, 0, 0)
    assert precision != "fp32" or figures["replay_gap"] < 1e-5
    assert gradient.isfinite().all() and gradient.any()


def test_later_epochs_move_the_ratio_and_are_clipped(ggl, small, metrics):
    ggl("train-rl", small, "--updates 1 --ppo-epochs 3 --lr 0.1 --out run")
    assert metrics("run", "kl")[0] > 0
    assert 0 < metrics("run", "clip_fraction")[0] <= 2 / 3 + 1e-6


def test_the_clip_stops_only_gains_past_the_trust_region():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0], requires_grad=True)
    ppo.clipped_loss(ratio, torch.tensor([1.0, -1, 1, -1, 2]), 0.2).sum().backward()
    assert ratio.grad.tolist() == [0, 1, -1, 0, -2]


def test_advantages_are_standardised_and_limited():
    def advantages(rewards):
        return ppo.advantages_of(rewards, rewards)

    assert advantages(torch.tensor([1.0, 3, 5])).tolist() == pytest.approx([-1, 0, 1])
    assert advantages(torch.eye(100)[0]).max() == 5
    assert not advantages(torch.ones(4)).any()


def test_a_last_step_without_noise_stays_out_of_the_loss(small):
    gradient, _ = first_gradient("rl", small, "--recipe paper --steps 10")
    assert gradient.isfinite().all() and gradient.any()


def test_a_low_strength_still_takes_a_step(latent):
    assert first_gradient("sft", latent, "--strength 0.001")[0].any()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_oracle_prompts_reach_training_and_never_validation(ggl, latent, trainer, monkeypatch):
    seen, phase = {"train": set(), "validate": set()}, ["train"]
    embed, validate = TextConditioning.__call__, validation.validate

    def spy(self, prompts, device):
        seen[phase[0]].update(prompts)
        return embed(self, prompts, device)

    monkeypatch.setattr(TextConditioning, "__call__", spy)
    monkeypatch.setattr(
        validation, "validate", lambda job: phase.insert(0, "validate") or validate(job)
    )
    ggl(f"train-{trainer}", latent, "--prompt oracle --steps 5 --batch 16 --updates 1 --out run")
    ggl("evaluate run")
    assert "A clear photo of BatFish" in seen["train"]
    assert seen["validate"] == {""}


def poison(monkeypatch, updates):
    """Make the gradient NaN at these updates."""
    step = loop.Loop.step

    def poisoned(self):
        if self.state.update in updates:
            self.parameters[0].grad.fill_(torch.nan)
        step(self)

    monkeypatch.setattr(loop.Loop, "step", poisoned)


def test_nan_steps_are_skipped_and_counted(ggl, small, metrics, monkeypatch):
    poison(monkeypatch, {1, 2, 4})
    ggl("train-sft", small, "--updates 6 --out run")
    assert metrics("run", "skipped") == [0, 1, 2, 2, 3, 3]
    assert all(tensor.isfinite().all() for tensor in read_glasses("run").lora.values())


def test_nan_steps_in_a_row_stop_the_run_at_a_good_checkpoint(refused, small, monkeypatch):
    poison(monkeypatch, range(2, 99))
    assert "not finite" in refused("train-sft", small, "--updates 99 --out run")
    tensors = load_file("run/checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert {float(t) for name, t in tensors.items() if name.startswith("step/")} == {2}


def test_the_best_adapter_is_kept_beside_the_last(ggl, small, metrics, monkeypatch):
    validate, accuracies = validation.validate, iter([50.0, 70.0, 60.0])

    def scripted(job):
        figures, policy = validate(job)
        return figures | {"accuracy": next(accuracies)}, policy

    monkeypatch.setattr(validation, "validate", scripted)
    ggl("train-sft", small, "--updates 6 --validations 3 --out run")
    assert read_glasses("run").training["updates"] == 4
    assert read_glasses("run/last.safetensors").training["updates"] == 6
    assert min(metrics("run", "validation_drift")) > 0


def test_without_data_the_scripts_use_the_sample_and_say_so(ggl, ddpm, vit, capsys, rows):
    for trainer in ("sft", "sft", "rl"):
        flags = "--updates 1 --batch 2 --validation-size 4"
        ggl(f"train-{trainer} --prior {ddpm} --classifier probe:{vit}", flags)
    assert "bundled sample" in capsys.readouterr().out
    ggl("evaluate --limit 10 --out table")
    assert {"original", "base", "sample-sft-2", "sample-rl"} <= rows("table").keys()
    assert json.loads(Path("table/results.json").read_text())["degrade"] == ["all"]


@pytest.mark.parametrize("command", ["train-sft", "train-rl", "evaluate"])
def test_compiled_steps_have_no_break_and_no_recompile(ggl, latent, command, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=backend, **options)
    )
    flags = "--updates 2 --steps 10" if "train" in command else "--micro-batch 4"
    ggl(
        command,
        latent.replace("--batch 4", "--batch 4" * ("train" in command)),
        flags,
        "--compile on",
    )
    assert len(graphs) == 3  # the UNet, the decoder and the classifier


def test_compiling_is_automatic_only_for_long_jobs():
    cpu = torch.device("cpu")
    assert [devices.should_compile("auto", cpu, seconds) for seconds in (60, 1e5)] == [False, True]
    assert devices.should_compile("on", cpu, 0) and not devices.should_compile("off", cpu, 1e5)
