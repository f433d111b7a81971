"""The restorer, its optimiser and its loss."""

import multiprocessing
from functools import partial
from pathlib import Path

import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
from conftest import assembled
from PIL import Image
from test_editor import edit, editor_for, gradient, with_lora
from tiny import assert_close

import ggl as library
from ggl.classifiers.stages import SoftReLU, Stages
from ggl.data.augment import reframed
from ggl.data.dataset import Batch
from ggl.editors.configs import CascadeConfig
from ggl.editors.editor import Whole
from ggl.glasses.file import read_glasses
from ggl.nets.restorer import RestorerNet
from ggl.priors.loading import PriorFiles
from ggl.training import feeding
from ggl.training.crops import with_variety
from ggl.training.loop import Loop
from ggl.training.losses import band_error
from ggl.training.soap import Soap


def shaken(network):
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return network


def restored(network, images):
    return network(images, Whole.of(images).thumbnail, torch.float32)


@pytest.mark.parametrize("shape", [(1, 1), (32, 32), (19, 50)])
def test_a_new_restorer_changes_nothing_and_a_flat_image_is_safe(shape):
    images, flat = torch.rand(2, 3, *shape), torch.zeros(1, 3, *shape)
    assert torch.equal(restored(RestorerNet(), images), images)
    assert restored(shaken(RestorerNet()), flat).isfinite().all()


def test_a_seed_sets_the_restorer_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (RestorerNet(seed).context.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_cascade_sees_the_whole_photo_and_the_prior_but_no_other_photo(ddpm):
    editor = with_lora(editor_for(ddpm, "restore", CascadeConfig, tile=32))
    shaken(editor.unwrapped.restorer)
    images = torch.rand(2, 3, 40, 70) / 2 + 0.25
    edited, darker = edit(editor, images), images.clone()
    darker[..., 40:] = 0
    assert (edited - edit(editor, darker))[..., :8].abs().max() > 1e-3
    assert_close(edited[1:], edit(editor, images[1:]))
    assert gradient(editor, edited.sum()).abs().max() > 0

    small = images[..., :24, :24]
    assert_close(edit(editor, small), edit(editor.unwrapped, small))  # never padded to a tile


def descend(kind, weight, loss, steps, lr):
    weight = weight.clone().requires_grad_()
    optimiser = kind([{"params": [weight]}])
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimiser.zero_grad()
        loss(weight).backward()
        optimiser.step()
    return weight.detach()


def adam(groups):
    return torch.optim.Adam(groups, betas=(0.9, 0.99))


def test_soap_is_adam_on_a_vector():
    start, target = torch.randn(2, 7)
    ours, theirs = (
        descend(kind, start, lambda w: (w - target).pow(4).sum(), 30, 0.1) for kind in (Soap, adam)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(6, 18), (6, 2, 3, 3)])
def test_soap_solves_a_skewed_problem_sooner_than_adam(shape):
    turn = torch.linalg.qr(torch.randn(6, 6))[0]
    skew, target = torch.logspace(0, -1, 6)[:, None] * turn, torch.randn(shape)

    def error(kind):
        def loss(weight):
            return (skew @ (weight - target).flatten(1)).square().sum()

        return (descend(kind, torch.zeros(shape), loss, 300, 0.1) - target).norm()

    assert error(Soap) < error(adam) / 3


def test_under_a_steady_gradient_soap_steps_along_its_polar_factor():
    left, right = torch.linalg.qr(torch.randn(2, 4, 4))[0]
    weight = torch.zeros(4, 4, requires_grad=True)
    weight.grad = left * torch.tensor([4.0, 3, 2, 1]) @ right
    optimiser = Soap([{"params": [weight], "lr": 1.0}])
    for _ in range(200):
        weight.data.zero_()
        optimiser.step()
    assert (weight + left @ right).abs().max() < 0.02


def test_soap_moves_weights_of_one_shape_as_it_would_each_alone():
    gradients = torch.randn(12, 3, 5, 4, 3, 3)

    def moved(places):
        weights = [torch.ones(5, 4, 3, 3, dtype=torch.float64) for _ in places]
        optimiser = Soap([{"params": weights, "lr": 0.1}], weight_decay=0.1)
        for update, each in enumerate(gradients):
            for weight, place in zip(weights, places, strict=True):
                weight.grad = each[place].double() * (place < 2 or update > 1)  # one starts late
            optimiser.step()
        return torch.stack(weights)

    assert_close(moved([0, 1, 2]), torch.cat([moved([place]) for place in range(3)]))


def test_reframing_zooms_and_flips_and_keeps_the_picture():
    ramp = torch.linspace(0.1, 0.9, 52).expand(200, 3, 52, 52)
    views = reframed(ramp, 40, torch.Generator().manual_seed(0))
    rise = views[:, 1, 0, -1] - views[:, 1, 0, 0]
    assert views.shape == (200, 3, 40, 40) and views.diff(dim=2).abs().max() < 1e-5
    assert 0.35 < (rise > 0).float().mean() < 0.65
    assert 0.4 < rise.abs().min() < 0.52 and 0.75 < rise.abs().max() < 0.9


def test_workers_make_the_same_batches_in_the_same_order(ggl, alone, monkeypatch, metrics):
    flags = "--degrade all --augment --feature-weight 0 --tile 32 --updates 4 --lr 1e-9"
    ggl("train-sft", alone, flags, "--out here")
    monkeypatch.setattr(feeding, "worker_count", lambda batches: 2)
    ggl("train-sft", alone, flags, "--out forked")
    assert metrics("forked", "loss") == pytest.approx(metrics("here", "loss"), abs=0.03)
    assert metrics("forked", "loss") != metrics("here", "loss")  # targets travel as bytes
    assert not multiprocessing.active_children()


def test_a_restorer_and_its_loss_compile(ggl, alone, monkeypatch, metrics):
    flags, graphs, compile_ = "--degrade noise --tile 32 --updates 2", [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend))
    for mode in ("off", "on"):
        ggl("train-sft", alone, flags, f"--compile {mode} --out {mode}")
    assert len(graphs) == 3  # the restorer, and the stages with and without a gradient
    assert metrics("on", "loss") == pytest.approx(metrics("off", "loss"), rel=1e-3)


def test_the_band_error_ignores_exposure_and_counts_detail_once():
    chequer = (torch.arange(32) + torch.arange(32)[:, None]).remainder(2).expand(1, 3, -1, -1)
    assert float(band_error(0.2 * chequer + 0.3)) == pytest.approx(0.1, abs=1e-6)


def test_a_soft_relu_has_the_gradient_of_softplus():
    x = (torch.randn(4, 2, 8, 8) * torch.tensor([1.0, 10.0]).view(2, 1, 1)).requires_grad_()
    y, scale = SoftReLU()(x), 0.3 * x.detach().std((0, 2, 3), keepdim=True, correction=0)
    assert torch.equal(y, x.relu())
    ours, theirs = (torch.autograd.grad(z.sum(), x)[0] for z in (y, scale * F.softplus(x / scale)))
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["resnet10t", "resnet26d", "test_efficientnet"])
def test_stages_are_the_networks_own_maps_and_leave_it_alone(name):
    network, x = timm.create_model(name), torch.randn(2, 3, 64, 64)
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    network(x)  # moves the running statistics
    wanted = network.eval().forward_intermediates(x, indices=4, intermediates_only=True)
    layers = [type(layer) for layer in network.modules()]
    for count in (2, 4):
        for ours, theirs in zip(Stages(network)(x, count), wanted[:count], strict=True):
            assert_close(ours, theirs)
    assert [type(layer) for layer in network.modules()] == layers


@pytest.fixture
def photos(ddpm, resnet):
    for path in tiny.class_folders(Path("photos"), each=4).rglob("*.png"):
        Image.open(path).resize((80, 70)).save(path)
    flags = f"--data photos --prior {ddpm} --classifier probe:{resnet}@64 --size 16 --tile 64"
    return f"{flags} --rank 2 --batch 2 --validations 1 --precision fp32 --device cpu"


def test_a_cascade_trains_in_phases_and_resumes_exactly(ggl, photos, metrics, monkeypatch):
    flags, sizes = f"{photos} --degrade noise --updates 20", []
    forward, step = RestorerNet.forward, Loop.step

    def watched(network, tiles, thumbnails, dtype, change=None):
        sizes.extend([(tiles.shape[2], change is not None)] * torch.is_grad_enabled())
        return forward(network, tiles, thumbnails, dtype, change)

    def interrupted(loop):
        if loop.state.update == 7:
            raise KeyboardInterrupt
        step(loop)

    with monkeypatch.context() as patch:
        patch.setattr(RestorerNet, "forward", watched)
        ggl("train-sft", flags, "--out whole")
        assert sizes == [(32, False)] * 12 + [(64, False)] * 6 + [(64, True)] * 2
        patch.setattr(Loop, "step", interrupted)
        with pytest.raises(AssertionError, match="130"):
            ggl("train-sft", flags, "--out cut")
    ggl("train-sft --out cut --resume")
    whole, cut = read_glasses("whole"), read_glasses("cut")
    for name, tensor in whole.weights.items():
        assert torch.equal(cut.weights[name], tensor), name
    assert any(tensor.any() for name, tensor in whole.lora.items() if name.endswith(".up"))
    assert metrics("whole", "validation_n")[0] % 4 == 0
    for size in ((75, 133), (9, 20)):
        assert library.load("whole", "cpu", policy="always")(Image.new("RGB", size)).size == size


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_labels_and_rewards_train_all_of_a_cascade_but_its_restorer(ggl, photos, trainer):
    ggl("train-sft", photos, "--degrade noise --updates 20 --out first")
    ggl(f"train-{trainer}", photos.replace("--rank 2", ""), "--init first --updates 2 --out second")
    before, after = read_glasses("first"), read_glasses("second")
    changed = {
        name for name, x in before.weights.items() if not torch.equal(after.weights[name], x)
    }
    assert after.weights["gains.exposure"].any() and not changed
    assert any(not torch.equal(after.lora[name], x) for name, x in before.lora.items())


@pytest.fixture
def alone(photos, resnet, monkeypatch):
    """Flags for a restorer, for which no prior can load."""
    monkeypatch.delattr(PriorFiles, "__init__")
    flags = f"--data photos --classifier probe:{resnet}@64 --editor restorer --policy always"
    return f"{flags} --batch 4 --validations 1 --precision fp32 --device cpu"


def test_a_restorer_learns_to_take_noise_away(ggl, alone):
    for path in Path("photos").rglob("*.png"):  # smooth, so that all fine detail is noise
        Image.open(path).resize((4, 4)).resize((32, 32), Image.Resampling.BICUBIC).save(path)
    flags = "--init none --degrade gaussian_noise --feature-weight 0 --updates 60 --warmup 5"
    ggl("train-sft", alone, flags, "--out run")
    clean = F.interpolate(0.3 + 0.4 * torch.rand(4, 3, 2, 2), 32, mode="bicubic")
    noisy = (clean + 0.1 * torch.randn_like(clean)).clamp(0, 1)
    error = (library.load("run", "cpu", torch.float32)(noisy) - clean).abs().mean()
    assert error < 0.6 * (noisy - clean).abs().mean()


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_a_restorer_starts_from_photos_and_needs_no_prior(ggl, alone, trainer, rows):
    ggl(f"train-{trainer}", alone, "--updates 1 --lr 1e-5 --warmup 0 --out run")
    ggl(f"train-{trainer} --out run --resume --updates 2")
    start = read_glasses("photos").weights
    moves = [(x - start[name]).abs().max() for name, x in read_glasses("run").weights.items()]
    assert 0 < max(moves) < 1e-3
    ggl("evaluate run --out table")
    assert list(rows("table")) == ["original", "start:run", "run"]


def test_crops_of_a_photo_hold_no_padding(alone, resnet):
    run = assembled("sft", alone, f"--degrade noise --classifier probe:{resnet}@32 --tile 64")
    crops = run.objective.crops(run.batch(0), 1.0).targets
    assert crops.shape[2:] == (64, 64) and crops[..., 40:, 40:].diff().abs().mean() > 0.005


def test_a_few_of_a_restorers_samples_are_plain_scenes_to_leave_alone():
    noisy, clean = torch.rand(2, 300, 3, 16, 16)
    batch = with_variety(Batch(noisy, torch.zeros(300), list(range(300)), clean))
    is_plain = (batch.images == batch.targets).flatten(1).all(1)
    assert 0.04 < is_plain.float().mean() < 0.12
    assert_close(
        *(
            (x - y)[~is_plain].sum((2, 3))
            for x, y in [(noisy, clean), (batch.images, batch.targets)]
        )
    )
