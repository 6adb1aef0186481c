"""The processes that `torchrun` starts. A plain run is one process, of rank 0."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed

PATIENCE = timedelta(hours=24)  # One process may finish its share of a long job well before another.

_cards: Any = None  # the group that adds up tensors on GPUs; None is torch's default group


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes for the length of a command, if `torchrun` started any.

    They talk through Gloo. Tensors on GPUs go through NCCL if torch has it and every process has a card of its own.
    """
    global _cards
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _is_joined():
        yield
        return
    if not distributed.is_available():
        raise ValueError("This build of torch has no torch.distributed. Run one process, without torchrun.")
    own_card = False
    if torch.cuda.is_available():
        local_rank, cards = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        torch.cuda.set_device(local_rank % cards)
        own_card = local_rank < cards
    distributed.init_process_group("gloo", timeout=PATIENCE)
    try:
        if all(gathered(own_card and distributed.is_nccl_available())):
            _cards = distributed.new_group(backend="nccl", timeout=PATIENCE)
        yield
    finally:
        _cards = None
        distributed.destroy_process_group()


def _is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if _is_joined() else 0


def count() -> int:
    return distributed.get_world_size() if _is_joined() else 1


def share(total: int) -> range:
    """This process's part of `total` items. The parts are consecutive, and differ in length by one at most."""
    return range(total * rank() // count(), total * (rank() + 1) // count())


@contextmanager
def _exchange() -> Iterator[None]:
    """torch raises a RuntimeError in every process that waits for one that has gone."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        message = "Another process of this job has stopped, or cannot be reached. See its message."
        raise ConnectionError(message) from error


def gathered[T](value: T) -> list[T]:
    """Every process's `value`, in the order of the ranks. It returns once all have called it."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    with _exchange():
        distributed.all_gather_object(values, value)
    return values


def on_all[T](task: Callable[[], T]) -> list[T]:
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


def on_first[T](task: Callable[[], T]) -> T:
    """Run `task` in the first process alone. Every process gets its result, or raises its error."""
    return cast(T, on_all(task if rank() == 0 else lambda: None)[0])


@contextmanager
def held_by_first[T](context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter `context`, such as the claim on an output, in the first process on behalf of all."""
    with ExitStack() as stack:
        yield on_first(lambda: stack.enter_context(context))


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if count() == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    if not flat.is_cuda:
        flat = flat.cpu()  # Gloo knows no other device.
    with _exchange():
        distributed.all_reduce(flat, group=_cards if flat.is_cuda else None)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))
