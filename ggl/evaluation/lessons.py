"""What a baseline learns from and is tuned on: the run's own images, with their damage."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import DamageOptions
from ggl.data.dataset import Batch
from ggl.data.degrade import degrade_each
from ggl.data.loader import Loader
from ggl.data.splits import batch_indices

_BATCH = 16

Merit = tuple[int, float]  # right answers and, to break a tie, the log-likelihood


def merit(logits: Tensor, labels: Tensor) -> Merit:
    likelihood = -F.cross_entropy(logits, labels).nan_to_num(torch.inf)
    return int((logits.argmax(1) == labels).sum()), float(likelihood)


@torch.no_grad()
def scored(classify: Callable[[Tensor], Tensor], batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """Logits and labels."""
    pairs = [(classify(batch.images).cpu(), batch.labels.cpu()) for batch in batches]
    logits, labels = map(torch.cat, zip(*pairs, strict=True))
    return logits, labels


@dataclass
class Lessons:
    train: Loader
    held_out: Loader
    damage: DamageOptions
    seed: int

    def _damaged(self, batch: Batch, draw: int) -> Batch:
        if not (kinds := self.damage.degrade):
            return batch
        images = degrade_each(batch.images, kinds, draw, batch.ids, self.damage.task_difficulty)
        return batch._replace(images=images)

    def training(self, most: int | None = None) -> Iterator[Batch]:
        """Shuffled. Up to `most` images of one pass, or else passes without end."""
        total = len(self.train.data)
        for start in range(0, min(most, total), _BATCH) if most else count(0, _BATCH):
            draws = range(start, min(start + _BATCH, total) if most else start + _BATCH)
            yield self._damaged(self.train(batch_indices(self.seed, draws, total)), start + 1)

    def validation(self) -> Iterator[Batch]:
        batches = self.held_out.batches(self.held_out.spans(_BATCH))
        return (self._damaged(batch, 0) for batch in batches)

    def merit(self, classify: Callable[[Tensor], Tensor]) -> Merit:
        return merit(*scored(classify, self.validation()))
