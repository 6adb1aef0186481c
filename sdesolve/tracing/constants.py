"""Makes a kernel's constant tensors again from the SDE's present ones, without calling its functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operations import written_to
from .reach import ATOMS
from .symbols import Unfusable
from .tape import Operation, Recording
from .timed.columns import arguments, call_with, leaves
from .wrappers import is_wrapped

_LARGEST_INDEX = 1 << 12
"""A tensor of integers may have shaped the kernel, so its values are compared. A larger one would take too long."""


class _Step(NamedTuple):
    """An operation without its tensors. `sources` gives each one's place among the arguments, and its number."""

    operation: Operation
    values: list[Any]
    sources: list[tuple[int, int]]
    differentiated: bool
    outcome: list[Any]


def _outcome(result: Any) -> list[Any]:
    """What a function's Python code may have seen of a result."""
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves(result)]


def _without_tensors(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else tuple)(map(_without_tensors, x))
    return None if isinstance(x, Tensor) else x


class Constants:
    """How the tensors `wanted` came from those that were `reached`. Raises `Unfusable` if that cannot be repeated."""

    def __init__(self, recordings: Sequence[Recording], reached: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
        tensors = list(reached)
        numbers = {id(x): n for n, x in enumerate(tensors)}
        outside = [x for recording in recordings for x in recording.outside]
        if any(id(x) not in numbers for x in outside):
            raise Unfusable("it uses a tensor that it does not hold")
        self._steps = []
        for operation in (x for recording in recordings for x in recording.operations if x.call is None):
            if operation.func is torch._C._set_grad_enabled:  # each step has its own mode, and the caller keeps theirs
                continue
            self._steps.append(self._step(operation, numbers))
            for x in leaves(operation.result):
                if isinstance(x, Tensor):
                    numbers[id(x)] = len(tensors)
                    tensors.append(x)
        if any(id(x) not in numbers for x in wanted):
            raise Unfusable("it writes to a tensor that it has used")
        self._wanted = [numbers[id(x)] for x in wanted]
        integers = [n for n, x in enumerate(tensors) if not x.is_floating_point()]
        if any(tensors[n].numel() > _LARGEST_INDEX or not tensors[n].is_cpu for n in integers):
            raise Unfusable("it has indices that are slow to compare")
        self._indices = [(n, tensors[n].clone()) for n in integers]

    @staticmethod
    def _step(operation: Operation, numbers: dict[int, int]) -> _Step:
        values, sources = arguments(operation), []
        literals = [x for x in (*values, *leaves(operation.result)) if not isinstance(x, Tensor | slice | type(...))]
        bounds = [bound for x in values if isinstance(x, slice) for bound in (x.start, x.stop, x.step)]
        if written_to(operation) is not None or any(type(x) not in ATOMS for x in (*literals, *bounds)):
            raise Unfusable("it writes to a constant, or mixes one with other objects")
        for place, x in enumerate(values):
            if not isinstance(x, Tensor):
                continue
            if id(x) in numbers:
                sources.append((place, numbers[id(x)]))
                values[place] = None
            elif is_wrapped(x):
                raise Unfusable("it applies torch.func to a constant")
            else:  # it is traced, and lends only its dtype and device, as y does in `y.new_ones(3)`
                values[place] = torch.empty(0, dtype=x.dtype, device=x.device)
        bare = Operation(
            operation.func,
            _without_tensors(operation.args),
            {key: _without_tensors(x) for key, x in operation.kwargs.items()},
            None,
            None,
        )
        differentiated = any(isinstance(x, Tensor) and x.requires_grad for x in leaves(operation.result))
        return _Step(bare, values, sources, differentiated, _outcome(operation.result))

    def __call__(self, reached: Sequence[Tensor]) -> list[Tensor] | None:
        """The tensors wanted, or None if the functions would have seen something else on the way."""
        tensors = list(reached)
        grad = torch.is_grad_enabled()
        for operation, values, sources, differentiated, outcome in self._steps:
            values = values.copy()
            for place, number in sources:
                values[place] = tensors[number]
            if grad == differentiated:
                result = call_with(operation, values)
            else:
                with torch.set_grad_enabled(differentiated):
                    result = call_with(operation, values)
            if _outcome(result) != outcome:
                return None
            tensors += [x for x in leaves(result) if isinstance(x, Tensor)]
        if not all(torch.equal(tensors[n], known) for n, known in self._indices):
            return None
        return [tensors[n] for n in self._wanted]
