"""A step and its gradient as a list of torch's lowest operations, which runs without the Python that made it.

As in a CUDA graph, an argument is a place in memory, so views are no operations. A script refers to none of the user's
objects, and equal scripts compute the same function of their inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Memory = dict[int, Tensor]
"""A tensor on each storage of a script, by the storage's number."""


class View(NamedTuple):
    """A tensor, as a window on a storage."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugate: bool
    negative: bool

    @classmethod
    def of(cls, x: Tensor, storage: int) -> View:
        return cls(storage, x.dtype, x.shape, x.stride(), int(x.storage_offset()), x.is_conj(), x.is_neg())

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def read(self, memory: Memory) -> Tensor:
        x = memory[self.storage]
        if x.dtype != self.dtype:
            x = x.new_empty(0, dtype=self.dtype).set_(x.untyped_storage())
        x = x.as_strided(self.shape, self.stride, self.offset)
        if self.conjugate:
            x = x.conj()
        return x._neg_view() if self.negative else x


@dataclass(frozen=True, slots=True)
class Number:
    """Compared as text, since 1 equals 1.0, 0.0 equals -0.0, and NaN equals nothing."""

    text: str
    value: Any = field(compare=False)


class Operation(NamedTuple):
    """`results` has an entry for each tensor that the operation returns: None if that has no new storage."""

    func: torch._ops.OpOverload
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]


class Script(NamedTuple):
    """`forward` takes the inputs to `results`. After it, `backward` takes `cotangents` to `gradients`.

    The inputs are `given` (the clock and the noise), `state`, and `constants` (weights and all else from outside).
    `gradients` are for the state and then the constants. If any of `strayed` is true, the Python would have done
    something else, and the results are void. `storages` has a flat view of the whole of each storage.
    """

    device: torch.device
    given: tuple[View, ...]
    state: tuple[View, ...]
    constants: tuple[View, ...]
    forward: tuple[Operation, ...]
    results: tuple[View, ...]
    strayed: tuple[View, ...]
    cotangents: tuple[View, ...]
    backward: tuple[Operation, ...]
    gradients: tuple[View | None, ...]
    storages: tuple[View, ...]

    def saved(self) -> list[View]:
        """The storages that `backward` needs from each step's `forward`."""
        at_hand = {view.storage for view in (*self.constants, *self.cotangents)}
        at_hand |= {view.storage for operation in self.backward for view in operation.results if view}
        needed = {view.storage for view in _views((self.backward, self.gradients))}
        return [self.storages[number] for number in sorted(needed - at_hand)]

    def forgetful(self) -> Script:
        """The same script, which saves only a step's inputs, and takes the step again for its gradient."""
        return self._replace(backward=self.forward + self.backward)


def _views(x: Any) -> list[View]:
    if type(x) is View:
        return [x]
    return [view for item in x for view in _views(item)] if isinstance(x, tuple) else []


def bytes_of(views: Iterable[View]) -> int:
    return sum(math.prod(view.shape) * view.dtype.itemsize for view in views)


def tensors_in(result: Any) -> list[Tensor]:
    """Those that an operation has returned."""
    if isinstance(result, tuple | list):
        return [x for item in result for x in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


def _decoded(x: Any, memory: Memory) -> Any:
    if type(x) is View:
        return x.read(memory)
    if type(x) is tuple:
        return [_decoded(item, memory) for item in x]
    return x.value if type(x) is Number else x


def run(operations: Iterable[Operation], memory: Memory) -> None:
    """Adds the storages that the operations make. Autograd and autocast must be off."""
    for func, args, kwargs, results in operations:
        result = func(*_decoded(args, memory), **{name: _decoded(x, memory) for name, x in kwargs})
        for view, x in zip(results, tensors_in(result), strict=True):
            if view is not None:
                laid_out = x.stride() == view.stride
                memory[view.storage] = x if laid_out else view.empty(x.device).copy_(x)
