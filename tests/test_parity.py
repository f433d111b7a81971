"""Our networks, sampler and LoRA against diffusers and peft, in fp32."""

import diffusers
import peft
import pytest
import torch
from tiny import assert_close
from transformers import CLIPTextModel, CLIPTokenizer

import ggl
from ggl.config import CIFAR_PRIOR
from ggl.diffusion.noise import Noise
from ggl.diffusion.sampler import sample
from ggl.editors.configs import SDEditConfig
from ggl.editors.editor import Context
from ggl.editors.sdedit import SDEdit
from ggl.priors import lora
from ggl.runtime.hub import model_folder


def ours(name):
    return ggl.load_prior(name, device="cpu", dtype=torch.float32)


def sdedit(name, **sampler):
    return SDEdit(SDEditConfig(prior="", strength=0.4, **sampler), ours(name))


def test_conditional_unet(sd):
    reference = diffusers.UNet2DConditionModel.from_pretrained(sd / "unet")
    x, t, context = torch.randn(2, 4, 8, 12), torch.tensor([3, 981]), torch.randn(2, 7, 32)
    assert_close(ours(sd).unet(x, t, context), reference(x, t, context).sample)


@pytest.mark.parametrize("real", [False, True])
def test_pixel_unet(ddpm, real):
    name = CIFAR_PRIOR if real else ddpm
    x = torch.randn(2, 3, 32, 32)
    assert_close(ours(name).unet(x, 60), diffusers.UNet2DModel.from_pretrained(name)(x, 60).sample)


def test_vae(sd):
    reference, vae = diffusers.AutoencoderKL.from_pretrained(sd / "vae"), ours(sd).codec.vae
    x, z = torch.randn(2, 3, 16, 24), torch.randn(2, 4, 8, 8)
    posterior, (mean, std) = reference.encode(x).latent_dist, vae.encode(x)
    assert_close(mean, posterior.mean)
    assert_close(std, posterior.std)
    assert_close(vae.decode(z), reference.decode(z).sample)


@pytest.mark.parametrize(
    ("steps", "eta", "guidance", "prompt"),
    [(10, 0.0, 1.0, ""), (10, 0.0, 1.0, "a crab"), (50, 1.0, 7.0, "a crab"), (10, 0.5, 7.0, "")],
)
def test_img2img_trajectory(sd, steps, eta, guidance, prompt):
    scheduler = diffusers.DDIMScheduler.from_pretrained(sd / "scheduler", clip_sample=False)
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(
        diffusers.AutoencoderKL.from_pretrained(sd / "vae"),
        CLIPTextModel.from_pretrained(sd / "text_encoder"),
        CLIPTokenizer.from_pretrained(sd / "tokenizer"),
        diffusers.UNet2DConditionModel.from_pretrained(sd / "unet"),
        scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    images, states = torch.rand(2, 3, 16, 16), []
    expected = pipeline(
        [prompt] * 2,
        images,
        strength=0.4,
        num_inference_steps=steps,
        guidance_scale=guidance,
        eta=eta,
        generator=Noise(0, [5, 6]).streams,
        output_type="pt",
        callback_on_step_end=lambda _, i, t, found: states.append(found["latents"]) or found,
    ).images

    editor = sdedit(sd, size=16, steps=steps, eta=eta, guidance=guidance, prompt=prompt)
    context = Context(Noise(0, [5, 6]))
    x, eps_fn = editor.start(images, context).x, editor.eps_fn(2, context)
    taken = sample(eps_fn, editor.prior.schedule, x, editor.times, eta, context.noise)
    for step, state in zip(taken, states, strict=True):
        assert_close(step.x_next, state)
    with torch.no_grad():
        assert_close(editor.edit(images, Context(Noise(0, [5, 6]))), expected)


@torch.no_grad()
def test_real_prior_trajectory_with_clipping():
    folder = model_folder(CIFAR_PRIOR, ["*.json", "*.safetensors"])
    unet = diffusers.UNet2DModel.from_pretrained(folder)
    scheduler = diffusers.DDIMScheduler.from_pretrained(folder)
    scheduler.set_timesteps(10)
    images, noise = torch.rand(1, 3, 32, 32).round(), Noise(0, [1])
    x = scheduler.add_noise(2 * images - 1, noise(images), torch.tensor(300))
    for t in scheduler.timesteps[-4:]:
        options = {"eta": 1.0, "use_clipped_model_output": True, "variance_noise": noise(x)}
        x = scheduler.step(unet(x, t).sample, t, x, **options).prev_sample
    editor = sdedit(CIFAR_PRIOR, size=32, steps=10, eta=1.0, guidance=1.0)
    assert_close(editor.edit(images, Context(Noise(0, [1]))), (x + 1) / 2)


@pytest.mark.parametrize("targets", ["attention", "wide"])
def test_lora_gradients_match_peft(sd, targets):
    reference = diffusers.UNet2DConditionModel.from_pretrained(sd / "unet")
    names = list(lora.TARGETS[targets])
    reference.add_adapter(
        peft.LoraConfig(r=3, target_modules=names, lora_alpha=5, init_lora_weights=False)
    )
    theirs = {n: m for n, m in reference.named_modules() if hasattr(m, "lora_A")}
    tensors = {f"{name}.alpha": torch.tensor(5.0) for name in theirs}
    for name, layer in theirs.items():
        tensors[f"{name}.down"] = layer.lora_A.default.weight.detach()
        tensors[f"{name}.up"] = layer.lora_B.default.weight.detach()
    unet, fresh = ours(sd).unet, ours(sd).unet
    lora.load(unet, tensors)
    lora.attach(fresh, targets, 3, torch.Generator())
    assert lora.layers(fresh).keys() == theirs.keys()

    x, context = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 32)
    unet(x, 301, context).square().sum().backward()
    reference(x, 301, context).sample.square().sum().backward()
    for name, layer in lora.layers(unet).items():
        assert_close(layer.down.grad, theirs[name].lora_A.default.weight.grad)
        assert_close(layer.up.grad, theirs[name].lora_B.default.weight.grad)
        assert layer.base.weight.grad is None
