"""Several processes under torchrun. With one, every function here is a no-op."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other process, so that a failure leaves none of them waiting."""
    with _is_alone.set(True):
        yield


def world_size() -> int:
    # Schedulers set WORLD_SIZE for jobs that were never meant to join up; torchrun sets both.
    has_others = "LOCAL_RANK" in os.environ and not _is_alone.get()
    return int(os.environ.get("WORLD_SIZE", 1)) if has_others else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if world_size() > 1 else 0


def is_main() -> bool:
    """Whether this is the process that speaks and writes files."""
    return rank() == 0


def share[T](work: Sequence[T]) -> Sequence[T]:
    """This process's stretch of the work. The stretches, in order of rank, make the whole."""
    each = -(-len(work) // world_size())
    return work[rank() * each : (rank() + 1) * each]


def gathered[T](value: T) -> list[T]:
    """Every process's value, in order of rank. Tensors in it should be on the CPU."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def summed(metrics: dict[str, float]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for part in gathered(metrics):
        totals |= {name: totals.get(name, 0) + value for name, value in part.items()}
    return totals


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    if world_size() == 1:
        return
    import torch
    import torch.distributed as dist

    flat = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    )
    dist.all_reduce(flat)
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)


@contextmanager
def joined() -> Iterator[None]:
    if world_size() == 1:
        yield
        return
    import torch
    import torch.distributed as dist

    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
