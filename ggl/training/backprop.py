"""Supervised fine-tuning: backpropagate through the sampler, the decoder and the classifier."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import SftOptions
from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.runtime import distributed
from ggl.training.job import Job, trains_on_crops
from ggl.training.losses import crop_losses
from ggl.training.task import Update


def backprop(job: Job, options: SftOptions) -> Update:
    editor, classifier = job.editor, job.classifier
    parameters = list(job.parameters().values())
    tracked_steps = min(len(editor.times) - 1, options.last_steps or len(editor.times))
    worth_it = tracked_steps > 1 and not editor.prior.codec.lossless
    editor.recomputes = options.recompute == "on" or (options.recompute == "auto" and worth_it)

    def losses(part: Batch) -> dict[str, Tensor]:
        noise, prompts = Noise(options.seed, part.ids), job.oracle(part.labels)
        edited = editor(part.images, noise, prompts, options.last_steps)
        features = classifier.features(edited)
        logits = classifier.head(features)
        cross_entropy = F.cross_entropy(logits, part.labels)
        loss = options.label_weight * cross_entropy
        if part.clean is not None and options.pixel_weight:
            loss = loss + options.pixel_weight * part.pixel_error(edited)
        if part.clean is not None and part.known is None and options.feature_weight:
            with torch.no_grad():
                target = classifier.features(part.clean)
            distance = 1 - F.cosine_similarity(features, target).mean()
            loss = loss + options.feature_weight * distance
        accuracy = 100 * (logits.argmax(1) == part.labels).float().mean()
        return {"loss": loss, "accuracy": accuracy, "cross_entropy": cross_entropy}

    measure = crop_losses(job, options) if trains_on_crops(options, editor.edit) else losses

    def update(batch: Batch, number: int, step: Callable[[], None]) -> dict[str, float]:
        totals: dict[str, Tensor] = {}
        for part in job.parts(batch):
            share, figures = len(part.ids) / len(batch.ids), measure(part)
            (share * figures["loss"]).backward(inputs=parameters)  # never a user's own weights
            totals = {k: totals.get(k, 0) + share * v.detach() for k, v in figures.items()}
        step()
        return distributed.summed({name: float(total) for name, total in totals.items()})

    return update
