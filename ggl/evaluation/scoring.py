"""Run each candidate over a test set, keeping finished chunks on disk."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ggl.config import DamageOptions
from ggl.data.dataset import Batch, as_pixels
from ggl.data.degrade import damaged, undamaged
from ggl.data.filters import resized
from ggl.data.loader import Loader
from ggl.glasses.gate import Gate
from ggl.runtime import devices, distributed
from ggl.runtime.archive import read_archive, write_archive
from ggl.runtime.compiling import Compiler
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

_CHUNK_PIXELS = 2**19
EXAMPLES = 6  # of images fixed, and of images broken
_THUMBNAIL = 160

Score = Callable[[Batch], tuple[Tensor, Tensor]]  # to the images that were classified, and logits


class Candidate(NamedTuple):
    """A row of the table."""

    name: str
    key: int  # identifies its results on disk. 0 is the classifier alone, which is scored first
    load: Callable[[], Score]  # called only if there is work left
    gate: Gate


class Outcome(NamedTuple):
    ranks: Tensor  # of the true class; 0 is right
    predictions: Tensor
    milliseconds: float  # an image
    edited: float  # the percentage of images that need the editor


@dataclass
class Scorer:
    loader: Loader
    micro_batch: int | None
    damage: DamageOptions
    seed: int
    folder: Path
    key: int  # of everything that all rows' logits depend on
    compiler: Compiler
    clean: bool = False  # score the good pictures in place of the images

    @property
    def _fitting(self) -> int:
        return devices.micro_batch_for(self.loader.device, self.loader.size, training=False)

    @property
    def chunk(self) -> int:
        """Images a file: whole batches of the default size. --micro-batch doesn't change it."""
        batches = -(-max(8, _CHUNK_PIXELS // self.loader.size**2) // self._fitting)
        return batches * self._fitting * distributed.world_size()

    @property
    def batch(self) -> int:
        each = -(-min(self.chunk, len(self.loader.data)) // distributed.world_size())
        return min(self.micro_batch or self._fitting, each)

    def _path(self, key: int, span: range) -> Path:
        return self.folder / f"{digest(self.key, self.clean, key, span.start, span.stop):x}"

    def _logits(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        batch = undamaged(batch) if self.clean else damaged(batch, self.damage, self.seed)
        started = time.perf_counter() - self.compiler.seconds
        # A short batch runs eagerly, which costs less than padding it or compiling for its size.
        is_short = len(batch.ids) < self.batch and self.compiler.has_compiled
        with torch.compiler.set_stance("force_eager") if is_short else nullcontext():
            edited, logits = score(batch)
        logits = logits.cpu()
        seconds = (time.perf_counter() - self.compiler.seconds - started) / len(batch.ids)
        if not logits.isfinite().all():
            raise UserError("the classifier's scores are not numbers; try --precision fp32")
        side = [min(self.loader.size, _THUMBNAIL)] * 2
        pairs = as_pixels(torch.stack([resized(x, side) for x in (batch.images, edited)], 1))
        return {"logits": logits, "seconds": torch.tensor([seconds]), "pairs": torch.tensor(pairs)}

    def _score(self, score: Score, span: range, done: Callable[[int], object]) -> dict[str, Tensor]:
        """Each process takes its share, and all get the whole."""
        own, results = distributed.share(span), []
        groups = [own[start : start + self.batch] for start in range(0, len(own), self.batch)]
        for batch in self.loader.batches(groups):
            results.append(self._logits(score, batch))
            done(len(batch.ids) * distributed.world_size())
        results = [result for part in distributed.gathered(results) for result in part]
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    def _labels(self, span: range) -> Tensor:
        return torch.tensor([self.loader.positions[self.loader.data.items[i].label] for i in span])

    def _examples(self, span: range, gate: Gate, logits: Tensor) -> Tensor:
        """The places in a chunk of a few images fixed and a few broken."""
        before, truth = self._read(0, span)["logits"], self._labels(span)
        was, now = (x.argmax(1) == truth for x in (before, gate.combine(before, logits)))
        found = [changed.nonzero()[:, 0].tolist() for changed in (now & ~was, was & ~now)]
        return torch.tensor([place for each in found for place in spread(each)], dtype=torch.long)

    @torch.no_grad()
    def run(self, candidate: Candidate) -> None:
        """Score what isn't on disk yet."""
        name, key, load, gate = candidate
        spans, load = self.loader.spans(self.chunk), cache(load)
        left = distributed.gathered([s for s in spans if not self._path(key, s).exists()])[0]
        if finished := len(self.loader.data) - sum(map(len, left)):
            say(f"{name}: resuming after {finished:,} images")
        with progress(name, len(self.loader.data), initial=finished) as bar:
            for span in left:
                tensors = self._score(load(), span, bar.update)
                if distributed.is_main():
                    shown = torch.zeros(0, dtype=torch.long)
                    if key:
                        shown = self._examples(span, gate, tensors["logits"])
                    tensors |= {"pairs": tensors["pairs"][shown], "shown": shown + span.start}
                    self.folder.mkdir(exist_ok=True)
                    write_archive(self._path(key, span), {"": tensors}, {})

    def _read(self, key: int, span: range) -> dict[str, Tensor]:
        return read_archive(self._path(key, span))[0][""]

    def _chunks(self, key: int) -> Iterator[dict[str, Tensor]]:
        return (self._read(key, span) for span in self.loader.spans(self.chunk))

    def examples(self, key: int, ranks: Tensor) -> dict[int, Tensor]:
        """Images before and after, as uint8 [2, H, W, 3], by their place in the set."""
        shown = [index for chunk in self._chunks(key) for index in chunk["shown"].tolist()]
        kinds = [[i for i in shown if (ranks[i] == 0) == fixed] for fixed in (True, False)]
        chosen = {index for kind in kinds for index in spread(kind)}
        return {
            index: pair.clone()
            for chunk in self._chunks(key)
            for index, pair in zip(chunk["shown"].tolist(), chunk["pairs"], strict=True)
            if index in chosen
        }

    def outcome(self, key: int, gate: Gate) -> Outcome:
        ranks, predictions, wanted, times = [], [], 0, []
        passes = self.loader.spans(self.chunk), self._chunks(0), self._chunks(key)
        for span, before, after in zip(*passes, strict=True):
            logits = gate.combine(before["logits"], after["logits"])
            order = logits.argsort(dim=1, descending=True, stable=True)
            ranks.append((order == self._labels(span)[:, None]).int().argmax(1))
            predictions.append(order[:, 0].clone())
            wanted += int(gate.wants_edit(before["logits"]).sum())
            times.append((before["seconds"], after["seconds"]))
        # The median leaves out warming up.
        alone, edited = (float(torch.cat(each).median()) for each in zip(*times, strict=True))
        share = wanted / len(self.loader.data)
        seconds = share * edited + (gate.kind != "always") * alone
        return Outcome(torch.cat(ranks), torch.cat(predictions), 1000 * seconds, 100 * share)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def spread(places: list[int]) -> list[int]:
    """A few, evenly from first to last."""
    count = min(EXAMPLES, len(places))
    return [places[i * len(places) // count] for i in range(count)]
