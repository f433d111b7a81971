"""Supervised fine-tuning: backpropagate a loss through the classifier and the editor.

For a diffusion editor that is the paper's SFT: through the decoder and each step of the sampler.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.amp import GradScaler

from ggl.classifiers.classifier import Classifier
from ggl.editors.editor import Editor
from ggl.runtime import distributed
from ggl.training.contexts import Contexts
from ggl.training.crops import Crops
from ggl.training.losses import Prediction, Term, cross_entropy
from ggl.training.objective import Metrics, Progress, UpdateBatch
from ggl.training.optimiser import UNSCALED


@dataclass
class Backprop:
    editor: Editor
    classifier: Classifier
    terms: list[Term]
    contexts: Contexts
    micro_batch: int
    crops: Crops | None = None
    scaler: GradScaler = UNSCALED

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        parameters = [p for p in self.editor.parameters() if p.requires_grad]
        totals: dict[str, Tensor] = {}
        for part in batch.own_parts(self.micro_batch):
            part = self.crops(part, progress.share) if self.crops else part

            # Edit, classify, and add up the weighted terms.
            output = self.editor(part.images, self.contexts(part, progress.share))
            prediction = Prediction(output, part, self.classifier)
            loss = torch.stack([w * term(prediction) for w, term in self.terms if w]).sum()

            # Each micro-batch counts by its size. A user's own classifier gets no gradient.
            share = len(part.ids) / len(batch.ids)
            self.scaler.scale(share * loss).backward(inputs=parameters)

            for name, value in {"loss": loss, **self._label_metrics(prediction)}.items():
                totals[name] = totals.get(name, 0) + share * value.detach()
        step()
        values = torch.stack(list(totals.values())).tolist() if totals else []  # one wait for all
        return distributed.summed(dict(zip(totals, values, strict=True)))

    @torch.no_grad()
    def _label_metrics(self, prediction: Prediction) -> dict[str, Tensor]:
        if self.crops:
            return {}
        is_right = prediction.logits.argmax(1) == prediction.batch.labels
        accuracy = 100 * is_right.float().mean()
        return {"accuracy": accuracy, "cross_entropy": cross_entropy(prediction)}
