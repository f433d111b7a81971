"""A rehearsal of CUDA on the CPU: devices that mix, waits for the card, and its memory."""

from contextlib import closing

import pytest
import torch
from conftest import assembled
from pretend_cuda import pretend_cuda
from safetensors.torch import load_file
from tiny import assert_close

import ggl as library
from ggl.diffusion.noise import Noise
from ggl.editors.diffusion import DiffusionEditor
from ggl.runtime import compiling, devices, distributed
from ggl.training.backprop import Backprop
from ggl.training.feeding import feed
from ggl.training.memory import rehearse
from ggl.training.objective import Progress
from ggl.training.optimiser import Optimiser
from ggl.training.ppo import PPO

CUDA = "--device cuda"
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture
def card():
    with pretend_cuda() as card:
        yield card


@pytest.fixture
def latent(latent):
    """Shorter than elsewhere, since the pretence slows every operation."""
    return f"{latent} --steps 5 --validation-size 2"


def mean_gradient(run):
    saved = load_file(f"{run}/checkpoint.safetensors")
    return torch.cat([saved[n].flatten() for n in sorted(saved) if n.startswith("exp_avg/")])


@pytest.mark.parametrize(
    ("models", "command"),
    [
        ("latent", "train-sft --prompt oracle --anneal --guidance 2 --masks"),
        ("latent", "train-rl"),
        ("latent", "train-rl --rollouts 2 --ppo-epochs 2"),
        ("small", "train-sft --degrade all camouflage"),
        ("small", "train-rl --degrade all --kl-weight 1"),
    ],
)
def test_training_on_the_card_is_training_on_the_cpu(ggl, request, models, command):
    flags = request.getfixturevalue(models), "--updates 1 --validations 1"
    ggl(command, *flags, "--out cpu")
    with pretend_cuda() as card:
        ggl(command, *flags, CUDA, "--out card")
    assert card.uploads
    assert_close(mean_gradient("card"), mean_gradient("cpu"), 1e-3)


def test_every_other_command_runs_on_the_card(ggl, card, small, colours, vit, clip, cod10k, sd):
    exact, images = f"{CUDA} --precision fp32", colours / "test"
    ggl("train-sft", small, CUDA, "--updates 1 --degrade noise --policy always --out run")
    ggl("train-sft --resume --updates 2 --out run")
    restorer = f"--data {colours} --classifier probe:{vit} --editor restorer --batch 2 --updates 1"
    ggl("train-sft", restorer, exact, "--out labels")
    ggl("train-sft", restorer, exact, "--degrade all --augment --out targets")
    ggl("evaluate run --baselines --limit 6", exact)
    ggl("edit photos", images, exact, "--out edited")
    ggl("predict run", images, exact)
    ggl("sweep --strengths 0.1", small, CUDA, "--updates 1 --out sweep")
    ggl("train-prior --data", colours, exact, "--updates 1 --batch 4 --width 8 --out prior")
    ggl("sample mnist --count 2 --steps 2", exact, "--out samples")
    attributes = f"--attributes red blue --classifier clip:{clip}"
    ggl("probe-bias mnist --prompt 7 --count 2 --steps 2", attributes, exact, "--out bias")
    models = f"--prior {sd} --classifier clip:{clip} --data {cod10k} --batch 2"
    ggl("reproduce prompts --dry-run", models, exact, "--out table")
    edited = library.load("run", "cuda", torch.float32)(torch.rand(1, 3, 16, 16).cuda())
    assert edited.is_cuda


def test_a_planted_mismatch_is_caught(card, latent, monkeypatch):
    monkeypatch.setattr(Noise, "__call__", lambda self, like: torch.randn(like.shape))
    with pytest.raises(RuntimeError, match="same device"):
        assembled("sft", latent, CUDA)


@pytest.mark.parametrize("flags", ["", "--rollouts 2 --prompt crab", "--group 2 --exploration 1"])
def test_a_rollout_neither_waits_nor_uploads_between_its_steps(card, latent, flags, monkeypatch):
    loop = assembled("rl", latent, CUDA, "--steps 10", flags)
    counts, predict = [], DiffusionEditor._predict_noise

    def counted(*arguments):
        counts.append((len(card.syncs), len(card.uploads)))
        return predict(*arguments)

    monkeypatch.setattr(DiffusionEditor, "_predict_noise", counted)
    loop.objective.update(loop.batch(1), Progress(1, 0.0), loop.step)
    assert len(counts) >= 4 and len(set(counts[:4])) == 1


@pytest.mark.parametrize("recipe", ["paper", "restore"])
def test_an_sft_update_waits_twice_whatever_its_passes(card, latent, recipe):
    loop = assembled("sft", latent.replace("paper", recipe), CUDA, "--batch 2", "--micro-batch 1")
    with closing(feed(loop.batch, 0)) as batches:
        for update in range(2):  # the first embeds the prompt
            card.syncs.clear()
            loop.objective.update(next(batches), Progress(update, 0.0), loop.step)
    assert card.syncs == ["__bool__", "tolist"]  # is the gradient finite; the metrics


@pytest.mark.parametrize(
    ("trainer", "flags", "room", "expected"),
    [
        ("sft", "", 100, 6),
        ("sft", "", 5, 3),  # two equal passes
        ("sft", "--micro-batch 2", 100, 2),
        ("rl", "--rollouts 2", 2, 4),
    ],
)
def test_a_trial_sizes_the_micro_batch(latent, trainer, flags, room, expected):
    with pretend_cuda(free=room * 130, each=100):
        loop = assembled(trainer, latent, CUDA, "--batch 6", flags)
    assert loop.objective.micro_batch == expected
    assert not loop.queries.pending and all(x.grad is None for x in loop.weights.values())


def test_a_trial_that_runs_out_of_memory_waits_for_no_other_process(card, latent, monkeypatch):
    loop, others = assembled("sft", latent, CUDA, "--micro-batch 4"), []

    def failing(*_):
        others.append(distributed.world_size() - 1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    batch = loop.batch(0)
    monkeypatch.setattr(Backprop, "update", failing)
    monkeypatch.setattr(distributed, "gathered", lambda room: [room, 100])
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    loop.memory.fill(batch, torch.device("cuda"))
    assert others == [0, 0] and loop.objective.micro_batch == 1 and loop.objective.editor.recomputes


def test_a_rehearsal_on_one_image_replays_nothing(latent, monkeypatch):
    loop = assembled("rl", latent, "--micro-batch 1")
    monkeypatch.setattr(PPO, "replay", lambda *_: pytest.fail("a dry run would time this too"))
    rehearse(loop.objective, loop.batch(0))


def test_steps_are_recomputed_only_if_one_image_would_not_fit(latent):
    for free, recomputes in ((200, False), (100, True)):
        with pretend_cuda(free=free, each=100):
            assert assembled("sft", latent, CUDA).objective.editor.recomputes == recomputes


@pytest.mark.parametrize("command", ["train-sft", "train-rl --ppo-epochs 2"])
def test_running_out_of_memory_halves_the_pass_and_changes_nothing(
    ggl, latent, command, monkeypatch, capsys
):
    flags = command, latent, "--updates 2 --validations 1 --lr 1e-2"
    ggl(*flags, "--micro-batch 1 --out narrow")
    steps, step = [], Optimiser.step

    def failing(optimiser, *arguments):
        steps.append(None)
        if len(steps) < 4 and len(steps) != 1 + ("sft" in command) * 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(optimiser, *arguments)

    monkeypatch.setattr(Optimiser, "step", failing)
    ggl(*flags, "--micro-batch 4 --out halved")
    assert "the micro-batch is now 1" in capsys.readouterr().out
    assert_close(mean_gradient("halved"), mean_gradient("narrow"), 1e-3)


def test_memory_too_short_for_one_image_ends_in_one_line(refused, latent, monkeypatch):
    def failing(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Backprop, "update", failing)
    assert "lower --size" in refused("train-sft", latent, "--updates 1")


def test_a_card_without_bf16_gets_fp16_and_a_full_precision_vae(latent):
    with pretend_cuda(capability=(7, 5)):
        assert devices.set_up("cuda", "auto", training=True).dtype == torch.float16
    prior = assembled("sft", latent, "--precision fp16").objective.editor.prior
    assert (prior.dtype, prior.codec.vae.quant_conv.weight.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    "command",
    ["train-sft --label-weight 1e-4", "train-rl", "train-rl --ppo-epochs 2"],
)
def test_a_scaled_loss_keeps_the_gradient_in_fp16(ggl, latent, command):
    for precision in ("fp16", "fp32"):
        ggl(
            command,
            latent,
            "--batch 2",
            f"--updates 1 --lr 1e-9 --precision {precision} --out {precision}",
        )
    half, full = mean_gradient("fp16"), mean_gradient("fp32")
    assert (half - full).norm() < 0.1 * full.norm()


def test_overflows_lower_the_scale_and_do_not_end_the_run(ggl, latent, metrics):
    flags = "--precision fp16 --label-weight 3e3 --batch 1 --steps 2 --validations 1"
    ggl("train-sft", latent, flags, "--updates 10 --out run")
    skipped = metrics("run", "skipped")
    assert skipped[2] == 3 and skipped[-1] < 10


def test_a_card_without_kernels_gets_the_remedy(refused, small, monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", ones)
    assert "pytorch.org" in refused("train-sft", small, CUDA)


def test_only_passes_without_a_gradient_are_cuda_graphs(monkeypatch):
    buffer, modes = torch.zeros(2), []

    def compile_(function, mode=None, **_):
        return lambda x: modes.append(mode) or buffer.copy_(function(x))

    monkeypatch.setattr(torch, "compile", compile_)
    run = compiling.Compiler("auto", torch.device("cuda"))(torch.neg)
    with torch.no_grad():
        first = run(torch.ones(2))
    run(torch.zeros(2))
    with torch.no_grad():
        compiling.Compiler("auto", torch.device("cuda"), training=True)(torch.neg)(first)
    assert modes == ["reduce-overhead", None, None] and first.tolist() == [-1, -1]
