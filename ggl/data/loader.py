"""Read a checked data set from disk, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ggl.data.dataset import THREADS_PAY_ABOVE, WORKERS, Batch, Dataset, as_tensor
from ggl.data.images import decode, decode_clean, open_mask, squashed
from ggl.data.listing import Item
from ggl.runtime.devices import upload

_KEPT_BYTES = 2**28  # of shrunk photos a loader, so that the next row or epoch needn't decode them
_JOINED_PIXELS = 2**22  # photos at their own size are batched up to this


def ahead[A, B](function: Callable[[A], B], arguments: Iterable[A], count: int = 1) -> Iterator[B]:
    """`map`, with the next `count` results computed in threads while the caller uses this one."""
    with ThreadPoolExecutor(count) as threads:
        waiting = []
        for argument in arguments:
            waiting.append(threads.submit(function, argument))
            if len(waiting) > count:
                yield waiting.pop(0).result()
        yield from (last.result() for last in waiting)


def joined(singles: Iterable[Batch]) -> Iterator[Batch]:
    """Neighbours of one shape, as one batch."""

    def together(run: list[Batch]) -> Batch:
        images, labels, ids, targets, *_ = zip(*run, strict=True)
        clean = None if targets[0] is None else torch.cat(targets)
        return Batch(torch.cat(images), torch.cat(labels), [each[0] for each in ids], clean)

    run: list[Batch] = []
    for single in singles:
        is_full = len(run) * single.images[0, 0].numel() >= _JOINED_PIXELS
        if run and (is_full or single.images.shape != run[0].images.shape):
            yield together(run)
            run = []
        run.append(single)
    yield from [together(run)] if run else []


@dataclass
class Loader:
    """Squashes every image to a square, as in the paper."""

    data: Dataset
    size: int
    positions: Mapping[str, int]  # each class id's place among the classifier's outputs
    device: torch.device
    _kept: dict[Item, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __str__(self) -> str:
        return f"squashed to {self.size} px, bilinear"

    def _fitted(self, picture: Image.Image) -> Image.Image:
        return squashed(picture, self.size)

    def _pixels(self, item: Item) -> np.ndarray:
        """uint8 [1, H, W, 3], or [2, H, W, 3] with its good picture."""
        if item in self._kept:
            return self._kept[item]
        image = decode(item)
        pictures = [image, decode_clean(item, image.size)] if item.clean else [image]
        pixels = np.stack([np.asarray(self._fitted(picture)) for picture in pictures])
        shrunk = image.width * image.height > pixels[0, ..., 0].size
        if shrunk and item.array is None and len(self._kept) * pixels.nbytes < _KEPT_BYTES:
            self._kept[item] = pixels
        return pixels

    def _stack(self, indices: Sequence[int]) -> np.ndarray:
        with ThreadPoolExecutor(WORKERS) as pool:
            mapper = pool.map if self.data.side > THREADS_PAY_ABOVE and indices[1:] else map
            return np.stack(list(mapper(self._pixels, [self.data.items[i] for i in indices])), 1)

    def _batch(self, indices: Sequence[int], pixels: np.ndarray) -> Batch:
        labels = [self.positions[self.data.items[index].label] for index in indices]
        ids = [self.data.ids[index] for index in indices]
        images, *clean = (as_tensor(each, self.device) for each in pixels)
        return Batch(images, upload(torch.tensor(labels), self.device), ids, *clean)

    def __call__(self, indices: Iterable[int]) -> Batch:
        chosen = list(indices)
        return self._batch(chosen, self._stack(chosen))

    def masks(self, indices: Sequence[int]) -> Tensor | None:
        """[B, 1, H, W], and all zero for an image that has none."""
        paths = [self.data.items[index].mask for index in indices]
        if not any(paths):
            return None
        found = [open_mask(path) if path else np.zeros((1, 1), bool) for path in paths]
        pictures = [squashed(Image.fromarray(mask).convert("L"), self.size) for mask in found]
        return as_tensor(np.stack([np.asarray(p)[..., None] for p in pictures]), self.device)

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """A batch for each group of indices. The next is decoded while the caller works."""
        read = ahead if self.data.side > THREADS_PAY_ABOVE else map
        return map(self._batch, groups, read(self._stack, groups), strict=True)

    def spans(self, batch: int) -> list[range]:
        count = len(self.data)
        return [range(start, min(start + batch, count)) for start in range(0, count, batch)]


class OwnSizeLoader(Loader):
    """Gives each image at its own size, at which glasses are used. `size` is a typical side."""

    def __str__(self) -> str:
        return "edited at its own size"

    def _fitted(self, picture: Image.Image) -> Image.Image:
        return picture

    def singles(self, indices: Iterable[int]) -> Iterator[Batch]:
        groups = [[index] for index in indices]
        if self.data.side <= THREADS_PAY_ABOVE:
            return map(self, groups)
        return map(self._batch, groups, ahead(self._stack, groups, WORKERS), strict=True)

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """A group of mixed shapes comes as several batches."""
        singles = self.singles(index for group in groups for index in group)
        for group in groups:
            yield from joined(islice(singles, len(group)))


def make_loader(
    data: Dataset, size: int | None, positions: Mapping[str, int], device: torch.device
) -> Loader:
    """Without a `size`, each image keeps its own."""
    return (Loader if size else OwnSizeLoader)(data, size or data.side, positions, device)
