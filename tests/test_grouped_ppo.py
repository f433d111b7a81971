"""Per-step PPO with quiet steps left out, and with several rollouts of an image."""

from pathlib import Path

import pytest
import torch
from conftest import assembled, first_gradient
from tiny import assert_close

from ggl.training.objective import Progress

PPO = "--recipe paper --steps 10 --rollouts 4"


@pytest.mark.parametrize("prompt", ["", "--prompt oracle"])
def test_the_rollouts_own_pass_gives_the_replayed_gradient(latent, prompt):
    def gradient(flags):
        return first_gradient("rl", latent, PPO, prompt, "--min-std 0.1", flags)[0]

    own = gradient("--micro-batch 4")
    assert_close(own, gradient("--ppo-epochs 2") / 2, 1e-3)
    assert_close(own, gradient("--micro-batch 16"), 1e-3)


def test_an_images_rollouts_share_a_start_and_go_opposite_ways(small):
    run = assembled("rl", small, PPO)
    ppo = run.objective
    rollout = ppo.roll_out(run.batch(0), Progress(1, 0.0))
    start, after = (x.unflatten(0, (4, 4)) for x in rollout.states[:2])
    moves = after - ppo.policy(rollout.eps_fn, rollout.states[0], 0).mean.view_as(after)
    assert (start == start[0]).all() and not torch.equal(start[0, 0], start[0, 1])
    assert_close(moves[:2], -moves[2:], 1e-3)
    assert (moves[0] - moves[1]).std() > moves.std()

    advantages = ppo.advantages(rollout, rollout.rewards)
    rollout.rewards += torch.arange(4.0).repeat(4)  # how hard each image is doesn't count
    assert_close(ppo.advantages(rollout, rollout.rewards), advantages, 1e-2)


def test_quiet_steps_leave_the_loss_but_keep_their_noise(small, refused):
    runs = [assembled("rl", small, PPO, f"--min-std {std}") for std in (0, 0.02)]
    assert [run.objective.steps for run in runs] == [[0, 1, 2], [0, 1]]
    ends = [run.objective.roll_out(run.batch(0), Progress(1, 0.0)).states[-1] for run in runs]
    assert torch.equal(*ends)
    assert "--min-std" in refused("train-rl", small, PPO, "--min-std 2")
    assert "--group 1" in refused("train-rl", small, "--rollouts 2")
    assert "pairs" in refused("train-rl", small, "--recipe paper --rollouts 3")


def test_ppo_raises_a_reward_with_the_real_mnist_prior(ggl, colours, vit, metrics):
    Path("dark.py").write_text("def score(edited, *_):\n    return -edited.mean((1, 2, 3))\n")
    flags = f"--data {colours} --prior mnist --classifier probe:{vit} --reward dark.py:score"
    flags += " --targets wide --lr 1e-2 --min-std 0.02 --batch 3 --precision fp32 --device cpu"
    ggl("train-rl", PPO, flags, "--updates 8 --validations 1 --out run")
    rewards = metrics("run", "reward")
    assert rewards[0] < -0.2 and rewards[-1] > -0.1
