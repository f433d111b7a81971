"""Score the current glasses on held-out training images, and choose their gate."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.config import DamageOptions
from ggl.data.degrade import damaged, undamaged
from ggl.data.filters import resized
from ggl.data.loader import Loader
from ggl.data.pictures import save_sheet
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context, Editor
from ggl.glasses.gate import Gate, choose_gate
from ggl.runtime import distributed, runs
from ggl.runtime.console import tracked
from ggl.training.objective import Metrics

_PICTURED, _PICTURED_SIDE = 8, 256


class Scores(NamedTuple):
    before: Tensor  # logits
    after: Tensor
    labels: Tensor
    drift: Tensor
    reward: Tensor  # the user's own, if there is one


def _joined(parts: list[Scores]) -> Scores:
    return Scores(*map(torch.cat, zip(*parts, strict=True)))


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * int((logits.argmax(1) == labels).sum()) / len(labels)


@dataclass
class Validator:
    editor: Editor
    classifier: Callable[[Tensor], Tensor]
    reward: Callable[..., Tensor] | None  # the user's own function
    loader: Loader
    damage: DamageOptions
    policy: str  # the kind of gate, or auto
    micro_batch: int
    folder: Path
    measure: str = "top-1"  # or, without labels, agreement
    draws: int = 1  # how many times each image is degraded

    @property
    def clean_count(self) -> int:
        """Where there are clean pictures, they are a third of the images that choose the gate."""
        wanted = self.damage.has_good and self.policy != "always"
        return (len(self.loader.data) + 1) // 2 if wanted else 0

    @property
    def queries_needed(self) -> int:
        images = self.draws * len(self.loader.data) + self.clean_count
        return (2 + (self.reward is not None)) * images

    def __call__(self) -> tuple[Metrics, Gate]:
        count = len(self.loader.data)
        with torch.compiler.set_stance("force_eager"):  # too little work to repay graphs of its own
            scores = _joined([self._scores(count, draw) for draw in range(self.draws)])
            clean = self._scores(self.clean_count, None) if self.clean_count else None
        metrics = {
            "n": len(scores.labels),
            "original": _accuracy(scores.before, scores.labels),
            "accuracy": _accuracy(scores.after, scores.labels),
            "loss": float(F.cross_entropy(scores.after, scores.labels)),
            "drift": float(scores.drift.mean()),
        }
        if self.reward:
            metrics["reward"] = float(scores.reward.mean())
        if clean:
            metrics["clean_original"] = _accuracy(clean.before, clean.labels)
            metrics["clean_accuracy"] = _accuracy(clean.after, clean.labels)
            scores = _joined([scores, *[clean] * self.draws])
        return metrics, choose_gate(scores.before, scores.after, scores.labels, self.policy)

    @torch.no_grad()
    def _scores(self, count: int, draw: int | None) -> Scores:
        """For `count` images spread over the set: a draw of their damage, or else clean."""
        total, size = len(self.loader.data), self.micro_batch
        indices = distributed.share([i * total // count for i in range(count)])
        groups = [indices[start : start + size] for start in range(0, len(indices), size)]
        rows, pairs = [], list[Tensor]()
        for batch in tracked("validating", self.loader.batches(groups)):
            batch = undamaged(batch) if draw is None else damaged(batch, self.damage, draw)
            images, labels, ids = batch.images, batch.labels, batch.ids
            edited = self.editor.edit(images, Context(Noise(0, ids)))
            drift = (edited - images).abs().mean((1, 2, 3))
            reward = self.reward(edited, images, labels) if self.reward else torch.zeros(len(ids))
            scores = (self.classifier(images), self.classifier(edited), labels, drift, reward)
            rows.append(Scores(*(column.cpu() for column in scores)))
            if room := _PICTURED - len(pairs):
                side = [min(self.loader.size, _PICTURED_SIDE)] * 2
                pairs.extend(torch.stack([resized(x[:room], side) for x in (images, edited)], 1))
        if distributed.is_main() and draw is not None:
            save_sheet(self.folder / runs.SHEET, pairs)
        return _joined([row for part in distributed.gathered(rows) for row in part])
