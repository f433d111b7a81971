"""Change one thing in the restore recipe at a time, and score it on validation images.

python benchmarks/ablations.py TRAIN_DATA [VARIANT ...] [--classifier C]
"""

import argparse
import tempfile

import torch

from ggl.config import SAMPLE_CLASSIFIER, SftOptions
from ggl.diffusion.schedule import CLEAN
from ggl.training.backprop import backprop
from ggl.training.launch import open_job, read_options
from ggl.training.loop import Loop
from ggl.training.validation import validate

REFERENCE = (
    "--degrade all --epochs 0.15 --batch 16 --lr 2e-3 --rank 16 --label-weight 0.1 "
    "--pixel-weight 5 --feature-weight 1 --validation-size 1000 --validations 1 --policy always"
)
VARIANTS = {
    "reference": "",
    "no-feature-loss": "--feature-weight 0",
    "more-feature-loss": "--feature-weight 4",
    "no-tone": "--no-tone",
    "rank-4": "--rank 4",
    "attention-only": "--targets attention",
    "batch-8": "--batch 8",
    "timestep-per-image": "",
}
AVERAGE_DECAY = 0.95


def use_timestep_per_image(editor):
    """Start each image at the timestep whose noise matches its finest diagonal detail."""
    usual_start, alpha_bars = editor.start, editor.prior.schedule.alpha_bars[:CLEAN]
    sigmas = ((1 - alpha_bars) / alpha_bars).sqrt()

    def start(images, noise):
        sigma = images.diff(dim=2).diff(dim=3).abs().flatten(1).median(1).values / 0.6745
        t = torch.searchsorted(sigmas, sigma).clamp(30, 200)
        editor.times = torch.stack([t, torch.full_like(t, CLEAN)])
        return usual_start(images, noise)

    editor.start = start


def run(name, arguments):
    with tempfile.TemporaryDirectory() as folder:
        flags = [*REFERENCE.split(), *VARIANTS[name].split(), "--out", folder]
        flags += ["--data", arguments.data, "--classifier", arguments.classifier]
        options = read_options(SftOptions, flags)
        with open_job(options) as job:
            if name == "timestep-per-image":
                use_timestep_per_image(job.editor)
            weights, train = list(job.parameters().values()), backprop(job, options)
            averages = [weight.detach().clone() for weight in weights]

            def update(*step):
                figures = train(*step)
                for average, weight in zip(averages, weights, strict=True):
                    average.lerp_(weight.detach(), 1 - AVERAGE_DECAY)
                return figures

            Loop(job).run(update)
            print("RESULT", name, (job.folder / "metrics.jsonl").read_text().splitlines()[-1])
            if name == "reference":
                for average, weight in zip(averages, weights, strict=True):
                    weight.data.copy_(average)
                print("RESULT averaged-weights", validate(job).figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--classifier", default=SAMPLE_CLASSIFIER)
    arguments = parser.parse_args()
    for variant in arguments.variants:
        run(variant, arguments)
