"""diffusers with peft: as people write it, or tuned (channels-last, fused LoRA, torch.compile)."""

import diffusers
import harness
import peft
import torch
import torch.nn.functional as F
import transformers
from harness import device, dtype, folder, job

TUNED = job.side == "tuned"


def add_lora(unet):
    factors = harness.lora_factors()
    names = sorted({name.rpartition(".")[0] for name in factors})
    rank = len(factors[f"{names[0]}.down"])
    unet.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names))
    return copy_lora(unet)


def copy_lora(unet):
    """Give the adapter our factors, and return its parameters under our names."""
    parameters = {}
    for name, factor in harness.lora_factors().items():
        layer, _, part = name.rpartition(".")
        weight = unet.get_parameter(f"{layer}.lora_{'A' if part == 'down' else 'B'}.default.weight")
        weight.data = factor.to(
            weight.device, weight.dtype if job.kind == "edit" else torch.float32
        )
        parameters[name] = weight
    return parameters


def clip_logits():
    """The prompts are embedded once."""
    model = transformers.CLIPModel.from_pretrained(folder / "clip").requires_grad_(False)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / "clip")
    prompts = [f"An image of {name}" for name in ("crab", "owl")]
    tokens = tokenizer(prompts, padding=True, return_tensors="pt")
    texts = F.normalize(model.text_projection(model.text_model(**tokens).pooler_output))
    texts = (model.logit_scale.exp() * texts).to(device)
    model.to(device, dtype)

    side = model.config.vision_config.image_size

    def logits(images):
        pixels = F.interpolate((images.float() - 0.5) / 0.25, side, mode="bicubic")
        features = model.visual_projection(model.vision_model(pixels.to(dtype)).pooler_output)
        return F.normalize(features.float()) @ texts.T

    return logits


def pipeline():
    kind = diffusers.StableDiffusionImg2ImgPipeline
    pipe = kind.from_pretrained(folder / "sd15", torch_dtype=dtype).to(device)
    pipe.set_progress_bar_config(disable=True)
    for network in (pipe.unet, pipe.vae, pipe.text_encoder):
        network.requires_grad_(False)
    return pipe, add_lora(pipe.unet)


def tune(*networks):
    """Returns what compiles them."""
    for network in networks if TUNED else ():
        network.to(memory_format=torch.channels_last)
    return lambda: [network.compile(dynamic=False) for network in networks]


def fuse(unet):
    if TUNED:
        unet.fuse_lora()
        unet.unload_lora()


def edit():
    pipe, _ = pipeline()
    fuse(pipe.unet)

    def work(size):
        return pipe(
            job.prompt,
            harness.images(size),
            strength=(job.steps + 0.25) / job.grid,
            num_inference_steps=job.grid,
            guidance_scale=job.guidance,
            eta=job.eta,
            generator=torch.Generator().manual_seed(job.seeds[0]),
            output_type="pt",
        ).images

    return work, tune(pipe.unet, pipe.vae.encoder, pipe.vae.decoder)


def sft():
    (pipe, factors), logits = pipeline(), clip_logits()
    unet, vae, scheduler = pipe.unet, pipe.vae, pipe.scheduler
    unet.enable_gradient_checkpointing()  # as on our side; without it, fp32 needs over 24 GB
    optimiser = torch.optim.AdamW(factors.values(), 1e-4)
    gradient = harness.watch_gradient(optimiser, factors)
    context = pipe.encode_prompt("", device, 1, False)[0]
    scheduler.set_timesteps(job.grid, device)
    times, scale = scheduler.timesteps[-job.steps :], vae.config.scaling_factor

    def work(size):
        source = torch.Generator().manual_seed(job.seeds[0])
        posterior = vae.encode(2 * harness.images(size).to(dtype) - 1).latent_dist
        draws = [torch.randn(posterior.mean.shape, generator=source).to(device) for _ in range(2)]
        x0 = scale * (posterior.mean + posterior.std * draws[0])
        x = scheduler.add_noise(x0, draws[1], times[:1]).requires_grad_(TUNED)  # one graph
        for t in times:
            x = x.contiguous(memory_format=torch.channels_last) if TUNED else x
            x = scheduler.step(
                unet(x.to(dtype), t.clone(), context).sample.float(), t, x
            ).prev_sample
        edited = ((vae.decode((x / scale).to(dtype)).sample + 1) / 2).clamp(0, 1)
        F.cross_entropy(logits(edited), harness.labels()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return gradient[0]

    return work, tune(unet, vae.encoder, vae.decoder)


class PeftUNet(diffusers.UNet2DModel, diffusers.loaders.PeftAdapterMixin):
    pass


def cifar(training):
    unet = PeftUNet.from_pretrained(job.cifar, torch_dtype=dtype).to(device).requires_grad_(False)
    factors, t = add_lora(unet), torch.tensor(60, device=device)
    optimiser = torch.optim.AdamW(factors.values(), 1e-4)
    gradient = harness.watch_gradient(optimiser, factors)
    if not training:
        fuse(unet)

    @torch.set_grad_enabled(training)
    def work(size):
        noise = unet(harness.images(size).to(dtype), t).sample
        if not training:
            return noise
        noise.float().square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        return gradient[0]

    return work, tune(unet)


if __name__ == "__main__":
    if TUNED:
        from ggl.runtime.devices import keep_freed_memory

        keep_freed_memory()
    if job.kind.startswith("cifar"):
        harness.run(*cifar(training=job.kind == "cifar_step"))
    else:
        harness.run(*{"edit": edit, "sft": sft}[job.kind]())
