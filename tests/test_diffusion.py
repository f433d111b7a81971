import pytest
import torch
from tiny import SD_SCHEDULER, assert_close

from ggl.diffusion.guidance import guided
from ggl.diffusion.noise import Noise
from ggl.diffusion.schedule import CLEAN, FINAL, Gaussian, Schedule


def test_the_papers_timesteps():
    schedule = Schedule(SD_SCHEDULER)
    assert schedule.times(10, 0.4).tolist() == [301, 201, 101, 1, FINAL]
    assert schedule.times(50, 0.4).tolist() == [*range(381, 0, -20), FINAL]
    assert schedule.times(1, 0.06, direct=True).tolist() == [60, CLEAN]


@pytest.mark.parametrize(
    ("steps", "strength", "taken"), [(50, 0.8, 40), (100, 0.29, 29), (10, 0.01, 1), (10, 0, 0)]
)
def test_strength_is_rounded_and_never_loses_the_only_step(steps, strength, taken):
    assert len(Schedule({}).times(steps, strength)) - 1 == taken


def test_log_prob_is_the_mean_normal_log_density():
    mean, std, x = torch.randn(3, 2, 4, 4), torch.rand(3, 1, 1, 1) + 0.1, torch.randn(3, 2, 4, 4)
    expected = torch.distributions.Normal(mean, std).log_prob(x).mean((1, 2, 3))
    assert_close(Gaussian(mean, std).log_prob(x), expected, 1e-6)


def test_eta_one_is_the_ddpm_posterior_even_when_x0_is_clipped():
    schedule, x, eps = Schedule({}), 2 * torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4)
    now, after = schedule.alpha_bars[[500, 480]]
    x0, alpha = (x - (1 - now).sqrt() * eps) / now.sqrt(), now / after
    assert x0.abs().max() > 1
    mean = after.sqrt() * (1 - alpha) * x0.clamp(-1, 1) + alpha.sqrt() * (1 - after) * x
    step = schedule.transition(x, eps, torch.tensor(500), torch.tensor(480), 1.0)
    assert_close(step.mean, mean / (1 - now))
    assert_close(step.std.squeeze() ** 2, (1 - alpha) * (1 - after) / (1 - now))


@pytest.mark.parametrize(
    ("prompt", "scale", "expected", "rows"),
    [(3.0, 0, 1, 2), (3.0, 1, 3, 2), (3.0, 7, 15, 4), (None, 7, 1, 2)],
)
def test_guidance_runs_two_branches_only_when_they_differ(prompt, scale, expected, rows):
    def network(x, t, context):
        assert len(x) == rows
        return context

    eps_fn = guided(network, prompt and torch.full((2,), prompt), torch.ones(2), scale)
    assert eps_fn(torch.zeros(2), torch.tensor(1)).tolist() == [expected] * 2


def test_noise_depends_on_seed_and_id_alone():
    def draw(seed, ids):
        return Noise(seed, ids)(torch.empty(len(ids), 5))

    assert torch.equal(draw(0, [7, 8, 9])[2], draw(0, [9])[0])
    assert not torch.equal(draw(0, [9]), draw(1, [9]))
    assert not torch.equal(draw(0, [9]), draw(0, [8]))
