"""SD 1.5 and CLIP ViT-B/16 at full size, with random weights: parity, then one update of each.

    python benchmarks/full_size.py FORMATS COD10K

FORMATS holds the real configs and tokenizers, in sd15/ and clip-vit-base-patch16/.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import peft
import torch
import transformers

import ggl
from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.diffusion.noise import Noise
from ggl.editors.configs import SDEditConfig
from ggl.editors.editor import Context
from ggl.editors.sdedit import SDEdit
from ggl.priors import lora

PROMPT = "De-camouflage the animal"


def compare(name, ours, reference):
    error = float((ours - reference).detach().abs().max() / reference.detach().abs().max())
    print(f"PARITY {name}: {error:.1e}", flush=True)
    assert error < 1e-4


def random_pipeline(sd):
    def network(kind, part):
        return kind.from_config(kind.load_config(sd / part)).eval().requires_grad_(False)

    text = transformers.CLIPTextConfig.from_pretrained(sd / "text_encoder")
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(
        network(diffusers.AutoencoderKL, "vae"),
        transformers.CLIPTextModel(text).eval(),
        transformers.CLIPTokenizer.from_pretrained(sd / "tokenizer"),
        network(diffusers.UNet2DConditionModel, "unet"),
        diffusers.DDIMScheduler.from_pretrained(sd / "scheduler"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    for part, stem in (
        ("vae", "diffusion_pytorch_model"),
        ("unet", "diffusion_pytorch_model"),
        ("text_encoder", "model"),
    ):
        with tempfile.TemporaryDirectory() as saved:  # keep the real configs, as they are
            getattr(pipeline, part).save_pretrained(saved)
            shutil.move(f"{saved}/{stem}.safetensors", sd / part)
    return pipeline


def check_prior(sd, size):
    pipeline, prior = random_pipeline(sd), ggl.load_prior(sd, "cpu", torch.float32)
    images, x = torch.rand(1, 3, size, size), torch.randn(1, 4, size // 8, size // 8)
    with torch.no_grad():
        context = prior.text([PROMPT, ""], "cpu")
        compare("text encoder", context, torch.cat(pipeline.encode_prompt(PROMPT, "cpu", 1, True)))
        vae = prior.codec.vae
        compare("VAE encoder", vae.encode(images)[0], pipeline.vae.encode(images).latent_dist.mean)
        compare("VAE decoder", vae.decode(x), pipeline.vae.decode(x).sample)
        options = {"strength": 0.4, "num_inference_steps": 10, "guidance_scale": 7.0, "eta": 1.0}
        expected = pipeline(
            PROMPT, images, generator=Noise(0, [0]).streams, output_type="pt", **options
        )
        sampler = {"steps": 10, "strength": 0.4, "eta": 1.0, "guidance": 7.0}
        editor = SDEdit(SDEditConfig(prior="", size=size, prompt=PROMPT, **sampler), prior)
        edited = editor.edit(images, Context(Noise(0, [0])))
        compare("guided img2img, 4 steps", edited, expected.images)

    targets = list(lora.TARGETS["attention"])
    pipeline.unet.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    )
    lora.attach(prior.unet, "attention", 4, torch.Generator())
    pairs = []
    for name, layer in lora.layers(prior.unet).items():
        other = pipeline.unet.get_submodule(name)
        pairs += [
            (layer.down, other.lora_A.default.weight),
            (layer.up, other.lora_B.default.weight),
        ]
    for ours, theirs in pairs:
        ours.data.copy_(theirs)
    outputs = prior.unet(x, 301, context[:1]), pipeline.unet(x, 301, context[:1]).sample
    compare("UNet", *outputs)
    sum(output.square().sum() for output in outputs).backward()
    compare(
        "LoRA gradients",
        *(torch.cat([p.grad.flatten() for p in side]) for side in zip(*pairs, strict=True)),
    )


@torch.no_grad()
def check_clip(folder):
    model = transformers.CLIPModel(transformers.CLIPConfig.from_pretrained(folder)).eval()
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        shutil.move(f"{saved}/model.safetensors", folder)
    side = model.config.vision_config.image_size
    names, pixels = ["BatFish", "Owl", "sea horse"], torch.randint(256, (2, 3, side, side)).byte()
    inputs = transformers.CLIPProcessor.from_pretrained(folder)(
        text=[f"An image of {name}" for name in names],
        images=pixels,
        padding=True,
        return_tensors="pt",
    )
    spec = ClassifierSpec(f"clip:{folder}", [Class(name, name) for name in names])
    classifier = load_classifier(spec, torch.device("cpu"), torch.float32)
    compare("CLIP logits", classifier(pixels / 255), model(**inputs).logits_per_image)


def one_update(command, flags, out):
    flags = [*flags, "--recipe", "paper", "--updates", "1", "--validation-size", "1", "--out", out]
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ggl", command, *flags])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = time.perf_counter() - started
    print(f"UPDATE {command}: {seconds:.0f} s in all, {usage.ru_maxrss / 2**20:.1f} GiB")
    print((out / "metrics.jsonl").read_text().splitlines()[0], flush=True)


def parity(rank, sd, clip, size):
    torch.manual_seed(0)
    check_clip(clip)
    check_prior(sd, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", type=Path)
    parser.add_argument("cod10k")
    parser.add_argument("--parity-size", type=int, default=512, help="the updates are at 512 px")
    parser.add_argument("--rl-steps", default="50", help="40%% of these are taken")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sd, clip = (Path(scratch, name) for name in ("sd15", "clip-vit-base-patch16"))
        for folder in (sd, clip):
            shutil.copytree(arguments.formats / folder.name, folder)
            for path in (folder, *folder.iterdir()):
                path.chmod(0o755)
        # In a process of its own, so that its memory doesn't count towards the updates'.
        torch.multiprocessing.spawn(parity, (sd, clip, arguments.parity_size))
        flags = ["--data", arguments.cod10k, "--prior", sd, "--classifier", f"clip:{clip}"]
        one_update("train-sft", [*flags, "--batch", "1"], Path(scratch, "sft"))
        one_update(
            "train-rl", [*flags, "--batch", "2", "--steps", arguments.rl_steps], Path(scratch, "rl")
        )
