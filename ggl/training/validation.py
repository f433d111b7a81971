"""Score the current glasses on held-out training images, and choose their policy."""

from typing import NamedTuple

import torch

from ggl.console import progress
from ggl.data.degrade import degrade_each
from ggl.diffusion.noise import Noise
from ggl.policy import Policy, choose_policy
from ggl.training.job import Job


class Validation(NamedTuple):
    figures: dict[str, float]
    policy: Policy


@torch.no_grad()
def _scores(job: Job, count: int, kinds: tuple[str, ...]) -> list[torch.Tensor]:
    """Logits before and after, labels and drift, for `count` images spread over the set."""
    total, size = len(job.validation.data), job.micro_batch
    indices, rows = [i * total // count for i in range(count)], []
    with progress("validating", count) as bar:
        for start in range(0, count, size):
            images, labels, ids, _ = job.validation(indices[start : start + size])
            images = degrade_each(images, kinds, 0, ids) if kinds else images
            edited = job.editor(images, Noise(0, ids))
            drift = (edited - images).abs().mean((1, 2, 3))
            rows.append((job.classifier(images), job.classifier(edited), labels, drift))
            bar.update(len(ids))
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def validate(job: Job) -> Validation:
    def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> float:
        return 100 * int((logits.argmax(1) == labels).sum()) / len(labels)

    options, count = job.options, len(job.validation.data)
    with torch.compiler.set_stance("force_eager"):  # too little work to repay graphs of its own
        before, after, labels, drift = _scores(job, count, options.degrade)
        figures = {
            "n": count,
            "original": accuracy(before, labels),
            "accuracy": accuracy(after, labels),
            "loss": float(torch.nn.functional.cross_entropy(after, labels)),
            "drift": float(drift.mean()),
        }
        if options.degrade and options.policy != "always":  # clean images get a third of the say
            clean = _scores(job, (count + 1) // 2, ())
            figures["clean_original"] = accuracy(clean[0], clean[2])
            figures["clean_accuracy"] = accuracy(clean[1], clean[2])
            before, after, labels = map(
                torch.cat, zip((before, after, labels), clean, strict=False)
            )
    return Validation(figures, choose_policy(before, after, labels, options.policy))
