"""Peak memory of each recipe on a card, computed with tensors that hold no data.

python benchmarks/memory.py FORMATS [--size PIXELS]

It runs the real networks and sampler on the meta device, and adds up the storages that are alive.
The allocator's gaps, library workspaces and the CUDA context are not counted.
"""

import argparse
import weakref
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ggl.editors.building import diffusion_editor
from ggl.editors.configs import DenoiseConfig, SDEditConfig
from ggl.editors.editor import Context
from ggl.nets.unet import UNet
from ggl.nets.vae import VAE
from ggl.priors import lora
from ggl.priors.codec import LatentCodec
from ggl.priors.loading import Prior, PriorFiles, vae_dtype
from ggl.recipes import DENOISE_SAMPLER, PAPER_RL_SAMPLER, PAPER_SFT_SAMPLER
from ggl.runtime.console import aligned

META = torch.device("meta")


class Tracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.bytes, self.peak = set(), 0, 0

    def forget(self, key, size):
        self.alive.remove(key)
        self.bytes -= size

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        known = {id(x.untyped_storage()) for x in tree_leaves(arguments) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in self.alive and id(storage) not in known:
                self.alive.add(id(storage))
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.bytes)
        return result


def fused_attention(q, k, v, *_, **__):
    """As on a card. The meta device would keep every attention weight."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]


def models(formats, dtype, targets, rank):
    files = PriorFiles(str(formats / "sd15"))
    vision = transformers.CLIPConfig.from_pretrained(
        formats / "clip-vit-base-patch16"
    ).vision_config
    with META:
        unet, vae = UNet(files.unet).to(dtype), VAE(files.vae).to(vae_dtype(dtype))
        clip = transformers.CLIPVisionModel(vision).to(dtype)
    for network in (unet, vae, clip):
        network.requires_grad_(False)
    lora.attach(unet, targets, rank, torch.Generator())

    def text(prompts, device):
        return torch.empty(1, 77, files.unet.context_width, device=META)

    return Prior(unet, files.schedule.to(META), LatentCodec(vae), text), clip


def backprop(editor, classify, images, context):
    classify(editor(images, context)).sum().backward()


@torch.no_grad()
def rollout(editor, classify, images, context):
    """One step stands for all, since each is differentiated before the next begins."""
    start = editor.start(images, context)
    with lora.per_image(editor.unet, len(images)):
        with torch.enable_grad():
            editor.eps_fn(len(images), context)(start.x, editor.times[0]).sum().backward()
        classify(editor.decode(start.x, start))


@torch.no_grad()
def edit(editor, classify, images, context):
    classify(editor(images, context))


PAPER, RESTORE = ("attention", 4), ("wide", 16)
RECIPES = {
    "paper RL": (SDEditConfig, PAPER_RL_SAMPLER, PAPER, rollout),
    "paper RL, guided": (SDEditConfig, PAPER_RL_SAMPLER | {"prompt": "a"}, PAPER, rollout),
    "paper SFT": (SDEditConfig, PAPER_SFT_SAMPLER, PAPER, backprop),
    "paper SFT, recomputed": (SDEditConfig, PAPER_SFT_SAMPLER, PAPER, backprop),
    "restore": (DenoiseConfig, DENOISE_SAMPLER, RESTORE, backprop),
    "editing": (SDEditConfig, PAPER_SFT_SAMPLER, PAPER, edit),
}


def peak_gib(name, formats, dtype, size):
    """With a micro-batch of one image."""
    kind, sampler, adapter, work = RECIPES[name]
    prior, clip = models(formats, dtype, *adapter)
    editor = diffusion_editor(kind(prior="", size=size, **sampler), prior, torch.Generator())
    editor.recomputes = "recomputed" in name

    def classify(images):
        return clip(F.interpolate(images, clip.config.image_size).to(dtype)).pooler_output

    with Tracker() as tracker, patch.object(F, "scaled_dot_product_attention", fused_attention):
        images = torch.empty(1, 3, size, size, device=META)
        work(editor, classify, images, Context(torch.empty_like))
    weights = [x for network in (prior.unet, prior.codec, clip) for x in network.parameters()]
    trained = sum(x.nbytes for x in weights if x.requires_grad)
    # AdamW's two moments, and the checkpoint's copy of them and of the weights.
    return (sum(x.nbytes for x in weights) + 5 * trained + tracker.peak) / 2**30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", type=Path, help="holds sd15/ and clip-vit-base-patch16/ configs")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    flags = parser.parse_args()
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    lines = [
        [name, *(f"{peak_gib(name, flags.formats, x, flags.size):.3g}" for x in dtypes.values())]
        for name in flags.only
    ]
    print(aligned([["GiB", *dtypes], *lines]))
