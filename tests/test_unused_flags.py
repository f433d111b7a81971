"""A flag that would have no effect is refused, with the reason."""

from pathlib import Path

import pytest
from conftest import first_gradient


@pytest.mark.parametrize(
    ("command", "unused", "enabling"),
    [
        ("rl", "--clip 0.2", "--ppo-epochs 2"),
        ("sft", "--eta 1", "--steps 3"),
        ("sft", "--difficulty 0.2", "--degrade partial"),
        ("sft", "--pixel-weight 2", "--degrade noise"),
        ("sft", "--feature-weight 2", "--degrade noise"),
        ("sft --degrade camouflage", "--pixel-weight 2", "--masks"),
        ("sft --degrade noise --tile 16", "--label-weight 1", "--tile 0"),
        ("sft", "--last-steps 1", "--steps 3"),
        ("rl", "--pixel-weight 2", "--degrade noise"),
        ("rl --group 1 --degrade noise", "--pixel-weight 2", "--group 2"),
        ("rl --group 1", "--kl-weight 2", "--group 2"),
        ("rl --no-tone", "--tone-rate 9", "--tone"),
    ],
)
def test_a_training_flag_is_refused_only_where_it_would_do_nothing(
    refused, small, command, unused, enabling
):
    line = refused(f"train-{command}", small, unused, "--out run")
    assert f"{unused.split()[0]} would have no effect: " in line and not Path("run").exists()
    trainer, _, flags = command.partition(" ")
    assert first_gradient(trainer, small, flags, unused, enabling)[0].any()


@pytest.mark.parametrize("command", ["train-sft", "train-rl", "evaluate"])
@pytest.mark.parametrize(
    "unused", ["--guidance 3", "--template {name}!", "--difficulty 0.9", "--eta 1"]
)
def test_the_flags_that_commands_share(refused, small, command, unused):
    flags = small.replace("--batch 4 --rank 2", "")
    assert f"{unused.split()[0]} would have no effect" in refused(command, flags, unused)


@pytest.mark.parametrize("unused", ["--prior mnist", "--strength 0.5", "--rank 2", "--size 32"])
def test_a_restorer_has_no_sampler_and_no_lora(refused, colours, vit, unused):
    flags = f"--data {colours} --classifier probe:{vit} --editor restorer"
    assert f"{unused.split()[0]} would have no effect" in refused("train-sft", flags, unused)


@pytest.mark.parametrize(
    "command",
    [
        "sample mnist --prompt 1 --view mirror",
        "sample mnist --prompt 1 --sigma 2",
        "sample mnist --guidance 2",
        "train-prior --data {} --sigma 0.1",
        "train-prior --data {} --kind time --label-dropout 0.3",
    ],
)
def test_the_lab(refused, colours, command):
    assert "would have no effect" in refused(command.format(colours), "--out out")


def test_a_run_with_no_loss_is_refused(refused, small):
    assert "--label-weight" in refused("train-sft", small, "--degrade camouflage --label-weight 0")


def test_a_lora_with_no_layer_to_adapt_is_refused(refused, ggl, colours, vit):
    flags = f"--data {colours} --classifier probe:{vit} --recipe paper --prior mnist --updates 1"
    assert "--targets wide" in refused("train-sft", flags)
    ggl("train-sft", flags, "--targets wide --batch 2")


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("sft --editor restorer --degrade noise", "--no-lens"),
        ("sft --editor restorer", "--no-tone"),
        ("sft --editor restorer --degrade noise", "--anchor-weight=1"),
        ("rl --editor restorer", "--no-tone"),
        ("sft --prior {}", "--no-lens"),
        ("sft --prior {} --degrade noise --tile 16", "--no-tone"),
        ("rl --prior {} --group 1", "--no-tone"),
    ],
)
def test_a_switch_that_turns_nothing_off(refused, colours, vit, ddpm, command, unused):
    flags = f"--data {colours} --classifier probe:{vit} --updates 1 --batch 2"
    line = refused(f"train-{command.format(ddpm)}", flags, unused)
    assert f"{unused.partition('=')[0]} would have no effect" in line


def test_predict_has_nothing_to_overwrite_without_out(refused, colours):
    assert "--overwrite would have no effect" in refused("predict photos --overwrite", colours)
