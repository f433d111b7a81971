"""The paper's own RL trainer, imageddpo, with the paper's settings and otherwise its defaults."""

from itertools import cycle

import harness
import torch
from harness import dtype, folder, job
from imageddpo import I2IDDPOStableDiffusionPipeline, ImageDDPOTrainer
from libraries import clip_logits, copy_lora
from trl import DDPOConfig

config = DDPOConfig(
    mixed_precision="no" if dtype == torch.float32 else "bf16",
    accelerator_kwargs={"cpu": job.device == "cpu"},
    sample_num_steps=job.grid,
    sample_guidance_scale=job.guidance,
    sample_batch_size=1,
    sample_num_batches_per_epoch=job.batch,
    train_batch_size=1,
    train_gradient_accumulation_steps=job.batch,
    train_timestep_fraction=(job.steps + 0.25) / job.grid,
    train_learning_rate=1e-4,
)
logits, turns, batch = clip_logits(), cycle(range(job.batch)), {}


def next_image():
    index = next(turns)
    torch.manual_seed(job.seeds[index])
    return job.prompt, batch["images"][index], index


@torch.no_grad()
def reward(edited, prompts, indices):
    originals, label = batch["images"][list(indices)], harness.labels()[indices[0]]
    return (logits(edited) - logits(originals))[:, label], {}


def check_precision(layer, inputs, output):
    assert output.dtype == dtype, f"imageddpo ran in {output.dtype}, not {dtype}"


pipeline = I2IDDPOStableDiffusionPipeline(str(folder / "sd15"))
trainer = ImageDDPOTrainer(config, reward, next_image, pipeline, noise_strength=harness.strength())
pipeline.set_progress_bar_config(disable=True)
gradient = harness.watch_gradient(trainer.optimizer.optimizer, copy_lora(pipeline.unet))
for network in (pipeline.unet, pipeline.vae.decoder):
    network.conv_in.register_forward_hook(check_precision)


def work(size):
    batch["images"] = harness.images(size)
    trainer.step(0, 0)
    return gradient[0]


harness.run(work)
