from dataclasses import replace

import pytest
import torch
from tiny import assert_close

import ggl
from ggl.config import EditorOptions
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import sample
from ggl.editors.building import diffusion_editor, tiled
from ggl.editors.choice import usual_config
from ggl.editors.editor import Context, Whole
from ggl.editors.gains import Gains
from ggl.glasses.gate import Gate, choose_gate
from ggl.priors import lora
from ggl.recipes import METHODS


def editor_for(folder, recipe, kind=None, **changes):
    prior = ggl.load_prior(folder, "cpu", torch.float32)
    config = usual_config(EditorOptions(prior=str(folder), method=METHODS[recipe]), 16)
    config = replace(kind(**vars(config)) if kind else config, **changes)
    return tiled(diffusion_editor(config, prior, torch.Generator().manual_seed(0)))


def with_lora(editor):
    lora.attach(editor.unwrapped.unet, "wide", 2, torch.Generator().manual_seed(0))
    for layer in lora.layers(editor).values():
        layer.up.data.normal_(0, 0.05)
    return editor


def edit(editor, images):
    return editor.edit(images, Context(Noise(0, range(len(images)))))


def gradient(editor, loss):
    factors = [p for p in editor.unwrapped.unet.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, factors)])


def test_restore_is_one_noiseless_prediction_of_the_clean_image(ddpm):
    editor, images = editor_for(ddpm, "restore"), torch.rand(2, 3, 16, 16)
    alpha_bar, x = editor.prior.schedule.alpha_bars[60], 2 * images - 1
    eps = editor.prior.unet(alpha_bar.sqrt() * x, 60)
    clean = x - ((1 - alpha_bar) / alpha_bar).sqrt() * eps
    assert_close(edit(editor, images), (clean.clamp(-1, 1) + 1) / 2)


@pytest.mark.parametrize("shape", [(16, 16), (37, 50)])
def test_restore_loses_nothing_to_the_vae_or_the_working_size(sd, shape):
    editor, images = editor_for(sd, "restore"), torch.rand(2, 3, *shape)
    assert (edit(editor, images) - images).abs().max() > 1e-3
    editor.run_unet = lambda x, t, context: torch.zeros_like(x)
    assert_close(edit(editor, images), images)


@pytest.mark.parametrize("recipe", ["paper", "restore"])
def test_strength_zero_is_the_identity(sd, recipe):
    images = torch.rand(2, 3, 16, 16)
    assert torch.equal(edit(editor_for(sd, recipe, strength=0), images), images)


def test_disabling_and_merging_a_lora(ddpm):
    editor, images = editor_for(ddpm, "restore"), torch.rand(2, 3, 16, 16)
    untuned = edit(editor, images)
    tuned = edit(with_lora(editor), images)
    assert (tuned - untuned).abs().max() > 1e-3
    with lora.disabled(editor.prior.unet):
        assert torch.equal(edit(editor, images), untuned)
    lora.merge(editor.prior.unet)
    assert not lora.layers(editor.prior.unet)
    assert_close(edit(editor, images), tuned)


def test_recomputing_activations_gives_the_same_gradient(sd):
    editor, images = with_lora(editor_for(sd, "paper")), torch.rand(1, 3, 16, 16)
    kept = gradient(editor, edit(editor, images).sum())
    editor.recomputes = True
    assert_close(gradient(editor, edit(editor, images).sum()), kept)


def test_truncation_is_the_gradient_of_the_last_steps(sd):
    editor, images = with_lora(editor_for(sd, "paper")), torch.rand(1, 3, 16, 16)
    editor.last_steps = 2
    truncated = gradient(editor, edit(editor, images).sum())
    context = Context(Noise(0, [0]))
    start, eps_fn = editor.start(images, context), editor.eps_fn(1, context)
    x = start.x
    for times in (editor.times[:3], editor.times[2:]):
        *_, last = sample(eps_fn, editor.prior.schedule, x.detach(), times, 0.0, context.noise)
        x = last.x_next
    assert_close(truncated, gradient(editor, editor.decode(x, start).clamp(0, 1).sum()))


def test_the_gains_start_as_the_identity_and_learn_to_undo_low_contrast():
    network = Gains(torch.Generator().manual_seed(0))

    def tone(images):
        return network.expose(images, Whole.of(images))

    clean = torch.nn.functional.interpolate(torch.rand(16, 3, 4, 4), 16, mode="bilinear")
    gains = torch.linspace(0.15, 1, 16).view(-1, 1, 1, 1)
    faded = torch.lerp(clean.mean((2, 3), keepdim=True), clean, gains)
    assert torch.equal(tone(faded), faded)
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(150):
        optimiser.zero_grad()
        (error := (tone(faded) - clean).abs().mean()).backward()
        optimiser.step()
    assert error < 0.3 * (faded - clean).abs().mean()


@pytest.mark.parametrize(
    ("original", "edited", "kind"),
    [
        ([4, 4], [-4, 4], "never"),
        ([4, 4], [4, 4], "never"),  # of equals, the cheapest
        ([-9, -9], [1, 1], "always"),
        ([-0.1, 9], [1, -20], "gate"),
        ([-6, 6], [9, -1], "fuse"),
    ],
)
def test_the_policy_that_is_right_most_often_is_chosen(original, edited, kind):
    before, after = (torch.tensor([[m, 0.0] for m in margins]) for margins in (original, edited))
    policy = choose_gate(before, after, torch.zeros(2))
    assert policy.kind == kind
    assert policy.combine(before, after).argmax(1).tolist() == [0, 0]


def test_fusing_is_a_product_of_probabilities():
    before, after = torch.randn(4, 5), torch.randn(4, 5)
    product = before.softmax(1) ** 0.2 * after.softmax(1) ** 0.8
    fused = Gate("fuse", 0.8).combine(before, after).softmax(1)
    assert_close(fused, product / product.sum(1, keepdim=True))
