"""Makes one recorded operation again, at many times at once."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch

from ..symbols import Unfusable
from ..tape import Operation

_LARGE = 1 << 16
"""Numbers in a column from which it pays to hold each distinct row only once."""


class Column(NamedTuple):
    """A tensor's value at each of some times. Time n has `values[rows[n]]`, so times may share a row."""

    values: Tensor
    rows: np.ndarray

    def at(self, times: np.ndarray) -> Column:
        """At some of its times. Rows that only the others had are dropped: they may not be valid any further."""
        kept, rows = np.unique(self.rows[times], return_inverse=True)
        return Column(self.values if len(kept) == len(self.values) else _take(self.values, kept), rows)


def _take(values: Tensor, rows: np.ndarray) -> Tensor:
    return values[torch.from_numpy(rows).to(values.device, non_blocking=True)]


def leaves(x: Any) -> Iterator[Any]:
    """The arguments inside some tuples and lists."""
    if isinstance(x, tuple | list):
        for item in x:
            yield from leaves(item)
    else:
        yield x


def arguments(operation: Operation) -> list[Any]:
    return list(leaves((operation.args, *operation.kwargs.values())))


def results(result: Any) -> list[Tensor]:
    return [x for x in leaves(result) if isinstance(x, Tensor)]


def _refilled(x: Any, values: Iterator[Any]) -> Any:
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else tuple)([_refilled(item, values) for item in x])
    return next(values)


def call_with(operation: Operation, values: Sequence[Any]) -> Any:
    """An operation's result with other `arguments`."""
    given = iter(values)
    args = _refilled(operation.args, given)
    return operation.func(*args, **{key: _refilled(x, given) for key, x in operation.kwargs.items()})


def distinct(keys: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first time that has each combination of keys, and which combination each time has. Times are axis 0."""
    if len(keys) == 1 and keys[0].size == len(keys[0]):
        _, firsts, rows = np.unique(keys[0].ravel(), return_index=True, return_inverse=True)
    else:
        table = np.concatenate([key.reshape(len(key), -1) for key in keys], 1)
        _, firsts, rows = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return firsts, rows.ravel()


def on_host(column: Column) -> np.ndarray:
    """Its value at each time."""
    return column.values.detach().cpu().double().numpy()[column.rows]


def _aligned(columns: Sequence[Column], result_size: int) -> tuple[list[Tensor], np.ndarray]:
    """The columns' values with rows in common. A large result of a lookup has one row for each index."""
    rows = columns[0].rows
    indices = all(x.values.dim() == 1 and not x.values.is_floating_point() for x in columns)
    if indices and result_size * len(rows) > _LARGE:
        firsts, rows = distinct([on_host(x) for x in columns])
    elif all(x.rows is rows for x in columns):
        return [x.values for x in columns], rows
    else:
        firsts, rows = distinct([x.rows for x in columns])
    return [_take(x.values, x.rows[firsts]) for x in columns], rows


def _in_place_of(recorded: Any, x: Any) -> Any:
    """A column's value, of the class that the recorded one had. A float64 time has one of its own."""
    return x.as_subclass(type(recorded)) if isinstance(x, Tensor) and type(recorded) is not Tensor else x


def _batched(operation: Operation, values: list[Any], stacks: Mapping[int, Tensor], count: int) -> list[Tensor]:
    """As `torch.vmap` would, which costs ten times as much to enter."""
    index = operation.args[1] if operation.func is Tensor.__getitem__ else None
    by_scalars = index is not None and all(not isinstance(x, Tensor) or not x.dim() for x in leaves(index))
    by_scalars = by_scalars and not any(isinstance(x, list) for x in (index if isinstance(index, tuple) else [index]))
    level = _functorch._vmap_increment_nesting(count, "error")
    try:
        for place, stack in stacks.items():
            # torch reads an index with no axes on the host. One of length 1 finds the same elements.
            as_array = by_scalars and place > 0 and stack.dtype != torch.bool
            batched = _functorch._add_batch_dim(stack[:, None] if as_array else stack, 0, level)
            values[place] = _in_place_of(values[place], batched)
        with warnings.catch_warnings(action="ignore"):  # that an operation has no batching rule, and loops
            found = [_functorch._remove_batch_dim(x, level, count, 0) for x in results(call_with(operation, values))]
    finally:
        _functorch._vmap_decrement_nesting()
    return [found[0].reshape(count, *operation.result.shape)] if by_scalars else found


def _looped(operation: Operation, values: list[Any], stacks: Mapping[int, Sequence[Any]], count: int) -> list[Tensor]:
    found = []
    items = {place: stack.unbind() if isinstance(stack, Tensor) else stack for place, stack in stacks.items()}
    for row in range(count):
        for place, column in items.items():
            values[place] = _in_place_of(values[place], column[row])
        found.append(results(call_with(operation, values)))
    return [torch.stack(column) for column in zip(*found, strict=True)]


def replay(
    operation: Operation, tensors: Mapping[int, Column], others: Mapping[int, Sequence[Any]], rows: np.ndarray
) -> list[Column]:
    """The columns of an operation's results. `tensors` and `others` are the arguments that vary, by their places.

    Time n has item `rows[n]` of each of the `others`. Raises `Unfusable` if the results change their shapes.
    """
    expected = results(operation.result)
    values = arguments(operation)
    with torch.set_grad_enabled(any(x.requires_grad for x in expected)):
        if others:
            firsts, common = distinct([rows, *(x.rows for x in tensors.values())])
            stacks: dict[int, Any] = {place: _take(x.values, x.rows[firsts]) for place, x in tensors.items()}
            stacks |= {place: [items[row] for row in rows[firsts]] for place, items in others.items()}
            found = _looped(operation, values, stacks, len(firsts))
        elif tensors:
            aligned, common = _aligned(list(tensors.values()), sum(x.numel() for x in expected))
            stacks = dict(zip(tensors, aligned, strict=True))
            try:
                found = _batched(operation, values, stacks, len(aligned[0]))
            except RuntimeError:  # it reads a value on the host. If the fault is in a value, the loop meets it too
                found = _looped(operation, values, stacks, len(aligned[0]))
        else:
            found, common = [x[None] for x in results(call_with(operation, values))], np.zeros_like(rows)
    if [(x.shape[1:], x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise Unfusable("the shapes of its tensors change with t")
    return [Column(x if type(x) is Tensor else x.as_subclass(Tensor), common) for x in found]
