"""The processes that `torchrun` starts. A plain run is one process, of rank 0."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

T = TypeVar("T")
PATIENCE = timedelta(hours=24)  # One process may finish its share of a long job well before another.


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes for the length of a command, if `torchrun` started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def share(total: int) -> range:
    """This process's part of `total` items. The parts are consecutive, and differ in length by one at most."""
    return range(total * rank() // count(), total * (rank() + 1) // count())


def gathered(value: T) -> list[T]:
    """Every process's `value`, in the order of the ranks. It returns once all have called it."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def on_all(task: Callable[[], T]) -> list[T]:
    """Every process's result of `task`. An error in one is raised in all, so that none is left waiting."""
    try:
        result = task()
    except Exception as error:
        gathered((None, error))
        raise
    results, errors = zip(*gathered((result, None)), strict=True)
    for other in errors:
        if other is not None:
            raise other
    return list(results)


def on_first(task: Callable[[], T]) -> T:
    """Run `task` in the first process alone. Every process gets its result, or raises its error."""
    return cast(T, on_all(task if rank() == 0 else lambda: None)[0])


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if count() > 1:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
