"""Both trainers, through the command line."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import assembled, first_gradient
from PIL import Image
from safetensors.torch import load_file
from tiny import assert_close

from ggl.cli.flags import read_config
from ggl.config import RlConfig, SftConfig
from ggl.editors.editor import Context
from ggl.glasses.file import read_glasses
from ggl.priors.conditioning import TextConditioning
from ggl.runtime.records import flattened
from ggl.training import loop, ppo
from ggl.training.objective import Progress
from ggl.training.validation import Validator

TRAINERS = ["sft", "rl"]


def test_the_paper_recipes():
    def settings(kind, names):
        config = flattened(read_config(kind, ["--recipe", "paper", "--data", "."]))
        return [config[name] for name in names.split()]

    assert settings(SftConfig, "lr weight_decay batch epochs rank") == [1e-4, 0.01, 16, 30, 4]
    assert settings(SftConfig, "steps strength eta tone lr_decay") == [10, 0.4, 0, False, False]
    assert settings(RlConfig, "lr weight_decay batch updates clip") == [1e-4, 1e-4, 256, 500, 1e-4]
    assert settings(RlConfig, "reward targets exploration steps") == ["logit", "attention", 0, 50]


def before_and_after(trainer, objective, *flags):
    """The objective on a batch that training never draws, with the same noise both times."""
    run = assembled(trainer, *flags, "--validations 1")

    def measure():
        step = run.optimiser.inner.zero_grad
        return run.objective.update(run.batch(999), Progress(999, 0.0), step)[objective]

    before = measure()
    run.fit()
    return before, measure(), run.folder


def test_sft_lowers_its_loss_on_a_latent_prior(latent):
    before, after, _ = before_and_after(
        "sft", "loss", latent, "--batch 8 --updates 30 --lr 1e-2 --steps 5 --targets wide"
    )
    assert after < before - 0.15


def test_ppo_raises_its_reward_on_a_latent_prior(latent, metrics):
    flags = "--batch 32 --updates 21 --lr 3e-3 --steps 2 --strength 1 --targets wide"
    before, after, run = before_and_after("rl", "reward", latent, flags)
    assert after > before + 0.03
    assert Image.open(run / "trajectory-00010.png").height > 0
    assert len(metrics(run, "reward")) == len(metrics(run, "images_per_second")) == 21
    assert not metrics(run, "ratio")  # with one epoch, nothing measures it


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
def test_a_replay_under_the_same_weights_has_a_ratio_of_one(latent, precision):
    flags = f"--steps 10 --prompt crab --precision {precision} --ppo-epochs 2"
    gradient, measured = first_gradient("rl", latent, flags)
    assert measured["ratio"] == pytest.approx(1, abs=1e-6) and measured["clip_fraction"] == 0
    assert precision != "fp32" or measured["replay_gap"] < 1e-5
    assert gradient.isfinite().all() and gradient.any()


def test_a_replay_that_differs_from_its_rollout_shows_in_the_log(latent, monkeypatch):
    def unprompted(self, rollout, index):
        eps_fn = self.editor.eps_fn(len(rollout.rewards), Context(None, guidance=0))
        return replay(self, replace(rollout, eps_fn=eps_fn), index)

    replay = ppo.PPO.replay
    monkeypatch.setattr(ppo.PPO, "replay", unprompted)
    _, measured = first_gradient("rl", latent, "--steps 10 --prompt crab --ppo-epochs 2")
    assert measured["replay_gap"] > 1e-3


def test_later_epochs_move_the_ratio_and_are_clipped(ggl, small, metrics):
    ggl("train-rl", small, "--updates 1 --ppo-epochs 3 --lr 0.1 --out run")
    assert metrics("run", "kl")[0] > 0
    assert 0 < metrics("run", "clip_fraction")[0] <= 1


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
    embed, validate = TextConditioning.__call__, Validator.__call__

    def spy(self, prompts, device):
        seen[phase[0]].update(prompts)
        return embed(self, prompts, device)

    monkeypatch.setattr(TextConditioning, "__call__", spy)
    monkeypatch.setattr(
        Validator, "__call__", lambda job: phase.insert(0, "validate") or validate(job)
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
            next(iter(self.weights.values())).grad.fill_(torch.nan)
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
    validate, accuracies = Validator.__call__, iter([50.0, 70.0, 60.0])

    def scripted(job):
        metrics_found, policy = validate(job)
        return metrics_found | {"accuracy": next(accuracies)}, policy

    monkeypatch.setattr(Validator, "__call__", scripted)
    ggl("train-sft", small, "--updates 6 --validations 3 --out run")
    assert read_glasses("run").training.updates == 4
    assert read_glasses("run/last.safetensors").training.updates == 6
    assert min(metrics("run", "validation_drift")) > 0


def test_without_data_the_scripts_use_the_sample_and_say_so(ggl, ddpm, vit, capsys, rows):
    for trainer in ("sft", "sft", "rl"):
        flags = "--updates 1 --batch 2 --validation-size 4"
        ggl(f"train-{trainer} --prior {ddpm} --classifier probe:{vit}", flags)
    assert "bundled sample" in capsys.readouterr().out
    ggl("evaluate --limit 10 --out table")
    assert {"original", "base", "sample-sft-2", "sample-rl"} <= rows("table").keys()
    assert json.loads(Path("table/results.json").read_text())["degrade"] == ["all"]
