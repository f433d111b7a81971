"""Three ways back from a noisy image, side by side."""

from pathlib import Path

import torch
from torch import Tensor

from ggl.data.filters import blurred, resized
from ggl.diffusion.noise import Noise
from ggl.diffusion.schedule import CLEAN
from ggl.lab.sampling import Lab
from ggl.runtime.files import replacing

SHARES = (0.25, 0.5, 0.75)  # of the schedule: t = 250, 500 and 750 of the usual 1,000
BLURS = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6)  # in pixels

Comparison = dict[int, dict[str, tuple[Tensor, float]]]  # by timestep and method: image and PSNR


def psnr(images: Tensor, clean: Tensor) -> float:
    """In decibels, from the squared error of all the images together."""
    return float(-10 * (images.clamp(0, 1) - clean).square().mean().log10())


def best_blur(noisy: Tensor, clean: Tensor) -> Tensor:
    """The classical denoiser at its best: its width is chosen by looking at the answer."""
    return max((blurred(noisy, sigma) for sigma in BLURS), key=lambda x: psnr(x, clean))


@torch.no_grad()
def compare_denoising(lab: Lab, image: Tensor, prompt: str = "") -> Comparison:
    schedule, decode = lab.prior.schedule, lab.prior.codec.decode
    x0, eps_fn = lab.encode(image), lab.eps_fn(prompt, range(1))
    clean = resized(image[None], [lab.prior.size] * 2).to(x0)
    clean = decode(x0) if lab.prior.codec.lossless else clean  # a grey prior sees no colour
    grid, rows = schedule.times(lab.steps, 1.0), {}
    for share in SHARES:
        noise, t = Noise(lab.seed, [0]), grid.new_tensor([round(share * schedule.length)])
        x = schedule.noised(x0, t).sample(noise(x0))
        images = {
            "noisy": decode(x),
            "Gaussian blur": best_blur(decode(x / schedule.alpha_bar(t).sqrt()), clean),
            "one step": lab.denoise(eps_fn, x, torch.cat([t, t.new_tensor([CLEAN])]), noise),
            "iterative": lab.denoise(eps_fn, x, torch.cat([t, grid[grid < t]]), noise),
        }
        rows[int(t)] = {k: (v[0].clamp(0, 1).cpu(), psnr(v, clean)) for k, v in images.items()}
    return rows


def save_comparison(path: Path, rows: Comparison) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.2, 2 * len(rows)), layout="constrained")
    for line, (t, row) in zip(figure.subplots(len(rows), 4), rows.items(), strict=True):
        line[0].set_ylabel(f"t = {t}")
        for axes, (method, (image, decibels)) in zip(line, row.items(), strict=True):
            axes.imshow(image.permute(1, 2, 0).numpy(), interpolation="nearest")
            axes.set_title(f"{method}, {decibels:.1f} dB", fontsize=9)
            axes.set(xticks=[], yticks=[])
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)
