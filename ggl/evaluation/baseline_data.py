"""What a baseline learns from and is tuned on: the run's own images, with their damage."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import DamageOptions
from ggl.data.dataset import Batch
from ggl.data.degrade import damaged
from ggl.data.loader import Loader
from ggl.data.splits import batch_indices

_BATCH = 16

Fit = tuple[int, float]  # right answers and, to break a tie, the log-likelihood


def fit_of(logits: Tensor, labels: Tensor) -> Fit:
    likelihood = -F.cross_entropy(logits, labels).nan_to_num(torch.inf)
    return int((logits.argmax(1) == labels).sum()), float(likelihood)


@torch.no_grad()
def logits_and_labels(
    classify: Callable[[Tensor], Tensor], batches: Iterable[Batch]
) -> tuple[Tensor, Tensor]:
    pairs = [(classify(batch.images).cpu(), batch.labels.cpu()) for batch in batches]
    logits, labels = map(torch.cat, zip(*pairs, strict=True))
    return logits, labels


@dataclass
class BaselineData:
    train: Loader
    held_out: Loader
    damage: DamageOptions
    seed: int

    def training(self, most: int | None = None) -> Iterator[Batch]:
        """Shuffled. Up to `most` images of one pass, or else passes without end."""
        total = len(self.train.data)
        for start in range(0, min(most, total), _BATCH) if most else count(0, _BATCH):
            draws = range(start, min(start + _BATCH, total) if most else start + _BATCH)
            batch = self.train(batch_indices(self.seed, draws, total))
            yield damaged(batch, self.damage, start + 1)

    def validation(self) -> Iterator[Batch]:
        batches = self.held_out.batches(self.held_out.spans(_BATCH))
        return (damaged(batch, self.damage, 0) for batch in batches)

    def score(self, classify: Callable[[Tensor], Tensor]) -> Fit:
        """On the validation images. Higher is better."""
        return fit_of(*logits_and_labels(classify, self.validation()))
