"""Run an editor and the classifier over a test set, keeping finished chunks on disk."""

import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ggl import hardware
from ggl.archive import read_archive, write_archive
from ggl.classifiers.classifier import Classifier
from ggl.console import progress, say
from ggl.data.dataset import Batch, Loader
from ggl.data.degrade import degrade_each
from ggl.digest import digest
from ggl.errors import UserError
from ggl.policy import Policy

EditFn = Callable[[Batch], Tensor]
_CHUNK_PIXELS = 2**19


class Outcome(NamedTuple):
    ranks: Tensor  # of the true class; 0 is right
    predictions: Tensor
    milliseconds: float  # an image
    edited: float  # the percentage of images that need the editor


class Pass(NamedTuple):
    """One editor's logits for the whole set."""

    key: int
    seconds: float


@dataclass
class Scorer:
    loader: Loader
    classifier: Classifier
    batch: int
    degrade: tuple[str, ...]
    seed: int
    folder: Path
    key: int  # everything besides the editor on which logits depend
    pads: bool = False  # compiled graphs want every batch to be the same size

    @property
    def chunk(self) -> int:
        """Images a file. It ignores the batch size, so that lowering that keeps the progress."""
        return max(8, _CHUNK_PIXELS // self.loader.size**2)

    def _chunks(self, key: int) -> list[tuple[range, Path]]:
        spans = self.loader.spans(self.chunk)
        return [(s, self.folder / f"{digest(self.key, key, s.start, s.stop):x}") for s in spans]

    def _logits(self, edit: EditFn, indices: range) -> tuple[Tensor, float]:
        padding = [indices[-1]] * (self.batch - len(indices)) if self.pads else []
        batch = self.loader([*indices, *padding])
        if self.degrade:
            images = degrade_each(batch.images, self.degrade, self.seed, batch.ids)
            batch = batch._replace(images=images)
        started = time.perf_counter()
        logits = self.classifier(edit(batch))[: len(indices)].cpu()
        if not logits.isfinite().all():
            raise UserError("the classifier's scores are not numbers; try --precision fp32")
        return logits, (time.perf_counter() - started) / len(batch.ids)

    @torch.no_grad()
    def run(self, name: str, key: int, load_edit: Callable[[], EditFn]) -> Pass:
        """Score what isn't on disk yet. `key` must identify the editor."""
        self.folder.mkdir(exist_ok=True)
        chunks, load_edit = self._chunks(key), cache(load_edit)
        if finished := sum(len(span) for span, path in chunks if path.exists()):
            say(f"{name}: resuming after {finished:,} images")
        with progress(name, len(self.loader.data), initial=finished) as bar:
            for span, path in (chunk for chunk in chunks if not chunk[1].exists()):
                results = []
                for start in range(0, len(span), self.batch):
                    results.append(self._logits(load_edit(), span[start : start + self.batch]))
                    bar.update(len(results[-1][0]))
                logits, seconds = zip(*results, strict=True)
                tensors = {"logits": torch.cat(logits), "seconds": torch.tensor(seconds)}
                write_archive(path, {"": tensors}, {})
        # The median leaves out warming up and compiling.
        return Pass(key, float(torch.cat(list(self._read(key, "seconds"))).median()))

    def _read(self, key: int, name: str) -> Iterator[Tensor]:
        return (read_archive(path)[0][""][name] for _, path in self._chunks(key))

    def outcome(self, original: Pass, edited: Pass, policy: Policy) -> Outcome:
        labels = torch.tensor([self.loader.positions[i.label] for i in self.loader.data.items])
        ranks, predictions, wanted = [], [], 0
        for before, after, truth in zip(
            self._read(original.key, "logits"),
            self._read(edited.key, "logits"),
            labels.split(self.chunk),
            strict=True,
        ):
            order = policy.combine(before, after).argsort(dim=1, descending=True, stable=True)
            ranks.append((order == truth[:, None]).int().argmax(1))
            predictions.append(order[:, 0].clone())
            wanted += int(policy.wants_edit(before).sum())
        share = wanted / len(labels)
        seconds = share * edited.seconds + (policy.kind != "always") * original.seconds
        return Outcome(torch.cat(ranks), torch.cat(predictions), 1000 * seconds, 100 * share)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def batch_for(loader: Loader, micro_batch: int | None) -> int:
    fitting = micro_batch or hardware.micro_batch_for(loader.device, loader.size, training=False)
    return min(fitting, len(loader.data))
