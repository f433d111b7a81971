"""Our side: the editor, the trainers' updates and the optimiser, as the commands run them."""

from dataclasses import replace

import harness
import torch
from harness import device, dtype, folder, job

from ggl.config import RlConfig, SftConfig
from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.editors.building import load_editor
from ggl.editors.configs import DenoiseConfig, SDEditConfig
from ggl.editors.editor import Context
from ggl.priors import lora
from ggl.priors.loading import PriorFiles
from ggl.recipes import DENOISE_SAMPLER
from ggl.runtime import devices
from ggl.runtime.compiling import Compiler
from ggl.training.objective import Progress
from ggl.training.settings import resolve
from ggl.training.train import assemble

SD = str(folder / "sd15")


def adapter():
    factors = harness.lora_factors()
    ranks = {name[:-4]: len(t) for name, t in factors.items() if name.endswith(".down")}
    return factors | {f"{name}alpha": torch.tensor(rank) for name, rank in ranks.items()}


def trained(unet):
    return {name: p for name, p in unet.named_parameters() if p.requires_grad}


def edit():
    sampler = {"steps": job.grid, "strength": harness.strength(), "eta": job.eta}
    config = SDEditConfig(prior=SD, size=0, guidance=job.guidance, prompt=job.prompt, **sampler)
    config = DenoiseConfig(prior=SD, size=0, **DENOISE_SAMPLER) if hasattr(job, "ours") else config
    editor = load_editor(config, adapter(), {}, device, dtype)

    @torch.no_grad()
    def work(size):
        editor.config = replace(config, size=size)
        return editor.edit(harness.images(size), Context(Noise(0, range(job.batch))))

    return work, lambda: editor.compile_networks(Compiler("on", device))


def update(kind):
    flags = {"data": folder / "train.npz", "prior": SD, "classifier": f"clip:{folder / 'clip'}"}
    flags |= {"batch": job.batch, "device": job.device, "out": folder / "unused"}
    flags |= {"prompt": job.prompt, "guidance": job.guidance} if job.prompt else {}
    flags |= {"recipe": "paper", "steps": job.grid, "strength": harness.strength()}
    flags |= {"precision": "fp32" if dtype == torch.float32 else "bf16", "micro_batch": 1}
    flags |= {"recompute": "on"} if kind is SftConfig else {}  # as on the peers' side
    loop = assemble(
        resolve(kind, flags | {"compile": "on" if job.compiles else "off"}), flags["out"]
    )
    editor = loop.objective.editor
    factors = trained(editor.unet)
    for name, factor in harness.lora_factors().items():
        factors[name].data.copy_(factor)
    gradient = harness.watch_gradient(loop.optimiser.inner, factors)

    def work(size):
        editor.config = replace(editor.config, size=size)
        batch = Batch(harness.images(size), harness.labels(), list(range(job.batch)))
        loop.objective.update(batch, Progress(1, 0.0), loop.step)
        return gradient[0]

    return work, loop.compile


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

    return work, lambda: networks.append(Compiler("on", device)(unet))


if __name__ == "__main__":
    devices.keep_freed_memory()
    makers = {
        "edit": edit,
        "sft": lambda: update(SftConfig),
        "rl": lambda: update(RlConfig),
        "cifar_forward": lambda: cifar(training=False),
        "cifar_step": lambda: cifar(training=True),
    }
    harness.run(*makers[job.kind]())
