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

from ggl.classifiers.classifier import Classifier
from ggl.config import Options
from ggl.data.dataset import Batch, Loader, as_pixels
from ggl.data.degrade import degrade_each
from ggl.data.filters import resized
from ggl.glasses.gate import Gate
from ggl.runtime import devices, distributed
from ggl.runtime.archive import read_archive, write_archive
from ggl.runtime.console import progress, say
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest

EditFn = Callable[[Batch], Tensor]
_CHUNK_PIXELS = 2**19
EXAMPLES = 6  # of images fixed, and of images broken
_THUMBNAIL = 160


class Outcome(NamedTuple):
    ranks: Tensor  # of the true class; 0 is right
    predictions: Tensor
    milliseconds: float  # an image
    edited: float  # the percentage of images that need the editor


@dataclass
class Scorer:
    """A pass over the set is known by a key, which must identify its editor and its policy."""

    loader: Loader
    classifier: Classifier
    batch: int
    options: Options  # for their degradations
    folder: Path
    key: int  # everything else on which logits depend
    pads: bool = False  # compiled graphs want every batch to be the same size

    @property
    def chunk(self) -> int:
        """Images a file. It ignores the batch size, so that lowering that keeps the progress."""
        return max(8, _CHUNK_PIXELS // self.loader.size**2) * distributed.world_size()

    def _path(self, key: int, span: range) -> Path:
        return self.folder / f"{digest(self.key, key, span.start, span.stop):x}"

    def _logits(self, edit: EditFn, batch: Batch, count: int) -> dict[str, Tensor]:
        """For the first `count` images; any others are padding."""
        if kinds := (options := self.options).degrade:
            images = degrade_each(
                batch.images, kinds, options.seed, batch.ids, options.task_difficulty
            )
            batch = batch._replace(images=images)
        started = time.perf_counter()
        edited = edit(batch)
        logits = self.classifier(edited)[:count].cpu()
        seconds = torch.tensor([(time.perf_counter() - started) / len(batch.ids)])
        if not logits.isfinite().all():
            raise UserError("the classifier's scores are not numbers; try --precision fp32")
        side = [min(self.loader.size, _THUMBNAIL)] * 2
        pairs = torch.stack([resized(x[:count], side) for x in (batch.images, edited)], 1)
        return {"logits": logits, "seconds": seconds, "pairs": torch.from_numpy(as_pixels(pairs))}

    def _score(self, edit: EditFn, span: range, done: Callable[[int], object]) -> dict[str, Tensor]:
        """Each process takes its share, and all get the whole."""
        own, results = distributed.share(span), []
        groups = [list(own[start : start + self.batch]) for start in range(0, len(own), self.batch)]
        padded = [group + group[-1:] * (self.batch - len(group)) * self.pads for group in groups]
        for group, batch in zip(groups, self.loader.batches(padded), strict=True):
            results.append(self._logits(edit, batch, len(group)))
            done(len(group) * distributed.world_size())
        results = [result for part in distributed.gathered(results) for result in part]
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    def _labels(self, span: range) -> Tensor:
        return torch.tensor([self.loader.positions[self.loader.data.items[i].label] for i in span])

    def _examples(self, span: range, policy: Gate, logits: Tensor) -> Tensor:
        """The places in a chunk of a few images fixed and a few broken."""
        before, truth = self._read(0, span)["logits"], self._labels(span)
        was, now = (x.argmax(1) == truth for x in (before, policy.combine(before, logits)))
        found = [changed.nonzero()[:, 0].tolist() for changed in (now & ~was, was & ~now)]
        return torch.tensor([place for each in found for place in spread(each)], dtype=torch.long)

    @torch.no_grad()
    def run(
        self, name: str, key: int, load_edit: Callable[[], EditFn], policy: Gate | None = None
    ) -> None:
        """Score what isn't on disk yet. Key 0 is the classifier alone, which must come first."""
        spans, load_edit = self.loader.spans(self.chunk), cache(load_edit)
        left = distributed.gathered([s for s in spans if not self._path(key, s).exists()])[0]
        if finished := len(self.loader.data) - sum(map(len, left)):
            say(f"{name}: resuming after {finished:,} images")
        with progress(name, len(self.loader.data), initial=finished) as bar:
            for span in left:
                tensors = self._score(load_edit(), span, bar.update)
                if distributed.is_main():
                    shown = torch.zeros(0, dtype=torch.long)
                    if policy:
                        shown = self._examples(span, policy, tensors["logits"])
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

    def outcome(self, key: int, policy: Gate) -> Outcome:
        ranks, predictions, wanted, times = [], [], 0, []
        passes = self.loader.spans(self.chunk), self._chunks(0), self._chunks(key)
        for span, before, after in zip(*passes, strict=True):
            logits = policy.combine(before["logits"], after["logits"])
            order = logits.argsort(dim=1, descending=True, stable=True)
            ranks.append((order == self._labels(span)[:, None]).int().argmax(1))
            predictions.append(order[:, 0].clone())
            wanted += int(policy.wants_edit(before["logits"]).sum())
            times.append((before["seconds"], after["seconds"]))
        # The median leaves out warming up and compiling.
        alone, edited = (float(torch.cat(each).median()) for each in zip(*times, strict=True))
        share = wanted / len(self.loader.data)
        seconds = share * edited + (policy.kind != "always") * alone
        return Outcome(torch.cat(ranks), torch.cat(predictions), 1000 * seconds, 100 * share)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def spread(places: list[int]) -> list[int]:
    """A few, evenly from first to last."""
    count = min(EXAMPLES, len(places))
    return [places[i * len(places) // count] for i in range(count)]


def batch_for(loader: Loader, micro_batch: int | None) -> int:
    fitting = micro_batch or devices.micro_batch_for(loader.device, loader.size, training=False)
    return min(fitting, len(loader.data))
