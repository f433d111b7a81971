"""Our side: the editor, the trainers' updates and the optimiser, as the commands run them."""

from dataclasses import replace

import harness
import torch
from harness import device, dtype, folder, job

from ggl.config import RlOptions, SftOptions
from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Editor
from ggl.priors import lora
from ggl.priors.loading import PriorFiles
from ggl.recipes import Edit, default_edit
from ggl.runtime import devices
from ggl.training.backprop import backprop
from ggl.training.launch import read_options
from ggl.training.loop import Loop
from ggl.training.ppo import ppo
from ggl.training.prepare import prepare

SD = str(folder / "sd15")


def adapter():
    factors = harness.lora_factors()
    ranks = {name[:-4]: len(t) for name, t in factors.items() if name.endswith(".down")}
    return factors | {f"{name}alpha": torch.tensor(rank) for name, rank in ranks.items()}


def trained(unet):
    return {name: p for name, p in unet.named_parameters() if p.requires_grad}


def edit():
    settings = Edit(SD, "paper", 0, job.grid, harness.strength(), job.eta, job.guidance, job.prompt)
    settings = default_edit(SD, 0, "restore") if hasattr(job, "ours") else settings
    editor = Editor(PriorFiles(SD).load(device, dtype, adapter()), settings)

    @torch.no_grad()
    def work(size):
        editor.edit = replace(settings, size=size)
        return editor(harness.images(size), Noise(0, range(job.batch)))

    return work, editor.compile


def update(kind, method):
    flags = {"data": folder / "train.npz", "prior": SD, "classifier": f"clip:{folder / 'clip'}"}
    flags |= {name: getattr(job, name) for name in ("batch", "prompt", "guidance", "device")}
    flags |= {"recipe": "paper", "steps": job.grid, "strength": harness.strength()}
    flags |= {"precision": "fp32" if dtype == torch.float32 else "bf16", "micro-batch": 1}
    options = read_options(kind, [str(w) for k, v in flags.items() for w in (f"--{k}", v)])
    task = prepare(options, folder / "unused")
    factors = trained(task.editor.prior.unet)
    for name, factor in harness.lora_factors().items():
        factors[name].data.copy_(factor)
    loop, compute = Loop(task), method(task, options)
    gradient = harness.watch_gradient(loop.optimiser, factors)

    def work(size):
        task.editor.edit = replace(task.editor.edit, size=size)
        compute(Batch(harness.images(size), harness.labels(), list(range(job.batch))), 1, loop.step)
        return gradient[0]

    return work, task.compile


def cifar(training):
    unet = PriorFiles(job.cifar).load(device, dtype, None if training else adapter()).unet
    networks, t = [unet], torch.tensor(60, device=device)
    if training:
        lora.load(unet, adapter())
        optimiser = torch.optim.AdamW(trained(unet).values(), 1e-4, foreach=True)
        gradient = harness.watch_gradient(optimiser, trained(unet))

    @torch.set_grad_enabled(training)
    def work(size):
        noise = networks[-1](harness.images(size), t)
        if not training:
            return noise
        noise.square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        return gradient[0]

    return work, lambda: networks.append(devices.compiled(unet))


if __name__ == "__main__":
    devices.keep_freed_memory()
    makers = {
        "edit": edit,
        "sft": lambda: update(SftOptions, backprop),
        "rl": lambda: update(RlOptions, ppo),
        "cifar_forward": lambda: cifar(training=False),
        "cifar_step": lambda: cifar(training=True),
    }
    harness.run(*makers[job.kind]())
