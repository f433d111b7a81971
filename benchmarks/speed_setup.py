"""For speed.py: full-size models with random weights, the authors' packages, and arithmetic."""

import fcntl
import json
import multiprocessing
import shutil
import string
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from ggl.config import CIFAR_PRIOR
from ggl.nets.single_file import SCHEDULER
from ggl.nets.unet import UNet
from ggl.nets.vae import VAE
from ggl.priors import lora
from ggl.priors.loading import PriorFiles
from ggl.runtime.hub import model_folder
from ggl.runtime.seeds import digest

VAE_SIDES = (("Down", "En"), ("Up", "De"))
SEEDS = [digest("noise", 0, image) for image in range(2)]  # so that the peers draw our noise
AUTHORS = "imageddpo==0.1.2 trl==0.21.0 diffusers==0.36.0 transformers==4.57.3 peft==0.18.0"
THEIR_NEEDS = "huggingface_hub<1 tokenizers>=0.22,<0.23 requests urllib3 charset_normalizer"
THEIR_NEEDS += " wandb==0.23.1 protobuf<7 pydantic sentry-sdk gitpython platformdirs httpx pandas"


def stem(job):
    return f"{digest(json.dumps(job, sort_keys=True)):x}"


def authors_packages(work):
    """Their old versions, in a folder that goes before ours on the path. Both share one torch."""
    folder = work / "authors"
    if not (folder / "imageddpo").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder]
        subprocess.run([*pip, "--no-warn-conflicts", *THEIR_NEEDS.split()], check=True)
        subprocess.run([*pip, "--no-deps", *AUTHORS.split()], check=True)
    return folder


def _tokenizer(folder):
    """Letter by letter. Prompts are padded to 77 tokens, so the work is the same."""
    words = [*(c + end for end in ("", "</w>") for c in string.ascii_lowercase + "-")]
    vocabulary = {word: index for index, word in enumerate(words)}
    vocabulary |= {f"unused{i}": i for i in range(len(words), 49406)}
    vocabulary |= {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 77}')


def _save_models(work, formats):
    import diffusers
    import transformers

    def config(part, **shape):
        return json.loads((formats / part / "config.json").read_text()) if formats else shape

    torch.manual_seed(0)
    sd, clip = work / "sd15", work / "clip"
    unet = config("sd15/unet", sample_size=64, cross_attention_dim=768)
    diffusers.UNet2DConditionModel.from_config(unet).save_pretrained(sd / "unet")
    blocks = {f"{s.lower()}_block_types": [f"{s}{c}coderBlock2D"] * 4 for s, c in VAE_SIDES}
    vae = config("sd15/vae", block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    diffusers.AutoencoderKL.from_config(vae).save_pretrained(sd / "vae")
    text = config("sd15/text_encoder", hidden_size=768, intermediate_size=3072)
    text = transformers.CLIPTextConfig(**{"num_attention_heads": 12} | text)
    text.save_pretrained(sd / "text_encoder")
    weights = transformers.CLIPTextModel(text).state_dict()  # named as in the real file
    weights = {f"text_model.{k.removeprefix('text_model.')}": v for k, v in weights.items()}
    save_file(weights, sd / "text_encoder/model.safetensors", {"format": "pt"})
    scheduler = SCHEDULER | {"_class_name": "DDIMScheduler", "clip_sample": False}
    diffusers.DDIMScheduler.from_config(scheduler).save_pretrained(sd / "scheduler")
    parts = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "scheduler": "DDIMScheduler"}
    index = {part: ["diffusers", kind] for part, kind in parts.items()}
    index |= {"text_encoder": ["transformers", "CLIPTextModel"], "requires_safety_checker": False}
    index |= {"tokenizer": ["transformers", "CLIPTokenizer"]}
    index |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
    (sd / "model_index.json").write_text(
        json.dumps({"_class_name": "StableDiffusionPipeline", **index})
    )
    shape = config("clip-vit-base-patch16", vision_config={"patch_size": 16})
    transformers.CLIPModel(transformers.CLIPConfig(**shape)).save_pretrained(clip)
    side = shape["vision_config"].get("image_size", 224)
    colours = {"size": side, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (clip / "preprocessor_config.json").write_text(json.dumps(colours))
    _tokenizer(sd / "tokenizer")
    _tokenizer(clip)
    plain, attending = ["DownBlock2D", "UpBlock2D"], ["AttnDownBlock2D", "AttnUpBlock2D"]
    down, up = zip(plain, attending, plain, plain, strict=True)
    shape = {"block_out_channels": (128, 256, 256, 256), "attention_head_dim": None}
    cifar = diffusers.UNet2DModel(32, down_block_types=down, up_block_types=up[::-1], **shape)
    cifar.save_pretrained(work / "cifar")
    diffusers.DDPMScheduler().save_pretrained(work / "cifar")


def _save_lora(prior, targets, rank, path):
    with torch.device("meta"):
        unet = UNet(PriorFiles(str(prior)).unet)
    lora.attach(unet, targets, rank, torch.Generator())
    source = torch.Generator().manual_seed(0)
    factors = {name: t for name, t in lora.state(unet).items() if t.ndim}
    save_file({k: 0.02 * torch.randn(t.shape, generator=source) for k, t in factors.items()}, path)


def make_models(work, formats, offline):
    """Returns the CIFAR prior's folder."""
    if not (work / "sd15/model_index.json").exists() or not (work / "cifar").exists():
        shutil.rmtree(work / "sd15", ignore_errors=True)
        maker = multiprocessing.get_context("spawn").Process(
            None, _save_models, None, (work, formats)
        )
        maker.start()  # in a process of its own, which gives its memory back
        maker.join()
    folder = work / "cifar" if offline else model_folder(CIFAR_PRIOR, ["*.json", "*.safetensors"])
    _save_lora(work / "sd15", "attention", 4, work / "sd15-lora.safetensors")
    _save_lora(folder, "wide", 16, work / "cifar-lora.safetensors")
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    np.savez(work / "train.npz", images=pixels, labels=np.arange(8) % 2, classes=["crab", "owl"])
    return str(Path(folder))


@contextmanager
def turn(work, kind):
    """A lock that is shared to prepare, and held alone to time. Gives its descriptor."""
    with open(work / "lock", "w") as file:
        fcntl.flock(file, kind)
        yield file.fileno()


@cache
def matrix_rate(work, device, dtype):
    side, times = 2048 if device.type == "cpu" else 8192, []
    with turn(work, fcntl.LOCK_EX):
        matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
        for _ in range(40):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def _count(network, shape, *others, backward=False):
    x = torch.empty(shape, device="meta", requires_grad=backward)
    with FlopCounterMode(display=False) as counter:
        y = network(x, *others)
        if backward:
            y.sum().backward()
    return counter.get_total_flops()


def arithmetic(work, flags):
    """What the prior's networks need for our side's work, once, with ordinary convolutions."""
    kind, size = work.get("ours", work["kind"]), work["size"]
    files = PriorFiles(flags.cifar if "cifar" in kind else str(flags.work / "sd15"))
    with torch.device("meta"):
        unet = UNet(files.unet).requires_grad_(False)
        if not files.vae:
            return _count(unet, (work["batch"], 3, size, size), 60, backward=kind == "cifar_step")
        vae, context = (
            VAE(files.vae).requires_grad_(False),
            torch.empty(1, 77, files.unet.context_width),
        )
    latent = (1, 4, *[size * files.unet.sample_size // files.native_size] * 2)
    passes = 1 if kind == "restore" else work["steps"] * (1 + bool(work["prompt"]))
    total = _count(vae.encode, (1, 3, size, size))
    total += passes * _count(unet, latent, 60, context, backward=kind in ("sft", "rl"))
    total += (1 + (kind == "restore")) * _count(vae.decode, latent, backward=kind == "sft")
    return work["batch"] * total
