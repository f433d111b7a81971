"""Prepare batches ahead of their updates, so that an accelerator needn't wait for them."""

import os
import shutil
import signal
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ggl.data.dataset import Batch
from ggl.data.loader import OwnSizeLoader, ahead
from ggl.runtime import distributed
from ggl.runtime.devices import upload
from ggl.runtime.errors import UserError
from ggl.training.batches import Batches
from ggl.training.objective import UpdateBatch

_PICTURES = ("images", "targets", "known")
_MOST_WORKERS, _MOST_BYTES = 32, 2**31
_WAITING = 2  # batches a worker


def _pictures(batch: Batch) -> dict[str, Tensor]:
    return {name: x for name in _PICTURES if (x := getattr(batch, name)) is not None}


@dataclass
class _InBytes(Dataset[Batch | UserError]):
    """Made on the CPU, and a quarter of the size to send."""

    batches: Batches

    def __getitem__(self, update: int) -> Batch | UserError:
        try:
            batch = self.batches(update)
        except UserError as error:  # raised here, it would be wrapped in a traceback
            return error
        assert isinstance(batch, Batch)
        levels = {name: (255 * x).round_().byte() for name, x in _pictures(batch).items()}
        return batch._replace(**levels)  # type: ignore[arg-type]


def _leave_stopping_to_the_parent(worker: int) -> None:
    """A scheduler signals every process, and a worker's death would interrupt the checkpoint."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def worker_count(batches: Batches) -> int:
    """Degrading takes a core milliseconds an image. Workers are forked, which needs Linux."""
    loader = batches.loader
    is_heavy = bool(batches.damage.degrade) and not isinstance(loader, OwnSizeLoader)
    if not (is_heavy and loader.device.type == "cuda" and sys.platform == "linux"):
        return 0
    share = distributed.world_size()
    room = min(_MOST_BYTES, shutil.disk_usage("/dev/shm").free // 2) // share
    each = _WAITING * batches.size * 7 * (batches.frame or loader.size) ** 2
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // share - 1, room // each)


def _on_cpu(batches: Batches) -> Batches:
    return replace(batches, loader=replace(batches.loader, device=torch.device("cpu")))


def from_workers(batches: Batches, first: int, workers: int) -> Generator[Batch]:
    device = batches.loader.device
    loader = DataLoader(
        _InBytes(_on_cpu(batches)),
        batch_size=None,
        sampler=count(first),
        num_workers=workers,
        prefetch_factor=_WAITING,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
        worker_init_fn=_leave_stopping_to_the_parent,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the workers have the other cores
    try:
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            moved = {k: upload(x, device) / 255 for k, x in _pictures(batch).items()}
            yield batch._replace(labels=upload(batch.labels, device), **moved)
    finally:
        torch.set_num_threads(threads)


def _from_a_thread(batches: Batches, first: int) -> Iterator[Batch]:
    """Made on the CPU, since jitter and damage would wait for the device at every random draw."""
    device, on_cpu = batches.loader.device, _on_cpu(batches)

    def uploaded(update: int) -> Batch:
        batch = on_cpu(update)
        assert isinstance(batch, Batch)
        moved = {name: upload(x, device) for name, x in _pictures(batch).items()}
        return batch._replace(labels=upload(batch.labels, device), **moved)  # type: ignore[arg-type]

    return ahead(uploaded, count(first))


def feed(batches: Batches, first: int) -> Generator[UpdateBatch]:
    """The batch of each update from `first` on."""
    if (workers := worker_count(batches)) > 0:
        yield from from_workers(batches, first, workers)
    elif batches.loader.device.type == "cpu" or isinstance(batches.loader, OwnSizeLoader):
        yield from map(batches, count(first))  # no core to spare, or photos that decode lazily
    elif distributed.world_size() > 1 and not batches.damage.degrade:  # each has one CPU thread
        yield from ahead(batches, count(first))
    else:
        yield from _from_a_thread(batches, first)
