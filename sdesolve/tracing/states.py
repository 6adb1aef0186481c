"""How each kind of Python state is read, compared and written back."""

from __future__ import annotations

import operator
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .reach import ATOMS, Names, slots_of

MAX_BYTES = 1 << 24
"""The contents of a larger array are not copied."""

ABSENT = object()


def identical(now: Sequence[Any], before: Sequence[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(interchangeable, now, before))


def interchangeable(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and a == b)


class Kind(NamedTuple):
    """How to read one kind of state, write it back, and compare two readings."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    same: Callable[[Any, Any], bool] = identical


def _read_mapping(x: Any) -> list[Any]:
    return [*x, *x.values()] if x else []


def saved_items(saved: list[Any]) -> dict[Any, Any]:
    half = len(saved) // 2
    return dict(zip(saved[:half], saved[half:], strict=True))


def _write_mapping(x: Any, saved: list[Any]) -> None:
    x.clear()
    for key, value in saved_items(saved).items():
        x[key] = value


def _write_sequence(x: Any, saved: list[Any]) -> None:
    while x:
        x.pop()
    x.extend(saved)


def _write_length(x: list | dict, saved: int) -> None:
    """Takes off what has been added."""
    while len(x) > saved:
        if isinstance(x, dict):
            x.popitem()
        else:
            x.pop()


def _write_set(x: set, saved: frozenset) -> None:
    x.clear()
    x.update(saved)


def _read_cell(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # not yet filled
        return []


def _write_cell(cell: Any, saved: list[Any]) -> None:
    if saved:
        cell.cell_contents = saved[0]
    else:
        del cell.cell_contents


def _read_names(x: Names) -> list[Any]:
    scope = x.scope
    names = [name for name in x.names if name in scope]
    return [*names, *map(scope.get, names)]


def _write_names(x: Names, saved: list[Any]) -> None:
    items = saved_items(saved)
    for name in x.scope.keys() & x.names - items.keys():
        del x.scope[name]
    x.scope.update(items)


def _write_class(cls: type, saved: list[Any]) -> None:
    items = saved_items(saved)
    for name in vars(cls).keys() - items.keys():
        delattr(cls, name)
    for name, value in items.items():
        if vars(cls).get(name, ABSENT) is not value:
            setattr(cls, name, value)


def _read_slots(x: Any) -> list[Any]:
    return [getattr(x, name, ABSENT) for name in slots_of(x)]


def _write_slots(x: Any, saved: list[Any]) -> None:
    for name, value in zip(slots_of(x), saved, strict=True):
        if value is not ABSENT:
            object.__setattr__(x, name, value)
        elif hasattr(x, name):
            object.__delattr__(x, name)


def _read_array(x: np.ndarray) -> bytes | None:
    return np.asarray(x).tobytes() if x.nbytes <= MAX_BYTES else None


def _write_array(x: np.ndarray, saved: bytes) -> None:
    if x.flags.writeable:
        np.asarray(x)[...] = np.frombuffer(saved, x.dtype).reshape(x.shape)


def _write_objects(x: np.ndarray, saved: list[Any]) -> None:
    for n, item in enumerate(saved):
        x.flat[n] = item


def _read_generator(x: Any) -> Any:
    if isinstance(x, torch.Generator):
        return x.get_state().numpy().tobytes()
    if isinstance(x, random.Random):
        return x.getstate()
    return pickle.dumps(x.get_state(legacy=False) if isinstance(x, np.random.RandomState) else x.state)


def _write_generator(x: Any, saved: Any) -> None:
    if isinstance(x, torch.Generator):
        x.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
    elif isinstance(x, random.Random):
        x.setstate(saved)
    elif isinstance(x, np.random.RandomState):
        x.set_state(pickle.loads(saved))
    else:
        x.state = pickle.loads(saved)


def _read_tensor(x: Tensor) -> tuple:
    """What shows that a tensor was written to, without looking at its contents."""
    try:
        return x.data_ptr(), x.shape, x.requires_grad, 0 if x.is_inference() else x._version
    except RuntimeError:  # it has no memory of its own: it is sparse, or wrapped by torch.func
        return ()


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equal, with NaN in the same places."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a is b or torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _write_contents(x: Tensor, saved: tuple[Tensor, Tensor]) -> None:
    memory, values = saved
    x.data = memory
    memory.copy_(values)


def _same_contents(now: tuple[Tensor, Tensor], before: tuple[Tensor, Tensor]) -> bool:
    """Looking at a device's memory would wait for it, so there only a tensor's version shows a change."""
    return not now[0].is_cpu or same_values(now[1], before[1])


def _read_history(x: Tensor) -> tuple[Any, Tensor | None]:
    """A tensor's place in autograd's graph, and a copy that leads there."""
    with torch.enable_grad():
        return x.grad_fn, None if x.grad_fn is None else x.clone()


def _write_history(x: Tensor, saved: tuple[Any, Tensor | None]) -> None:
    _, before = saved
    with torch.enable_grad():
        if before is None:
            x.detach_()
        else:
            x.copy_(before)


TENSOR = Kind(_read_tensor, lambda x, saved: None, operator.eq)
CONTENTS = Kind(lambda x: (x.data, x.data.clone()), _write_contents, _same_contents)
HISTORY = Kind(_read_history, _write_history, lambda now, before: now[0] is before[0])
TRAINABLE = Kind(lambda x: x.is_leaf and x.requires_grad, Tensor.requires_grad_, operator.eq)
LENGTH = Kind(len, _write_length, operator.eq)
GENERATOR = Kind(_read_generator, _write_generator, operator.eq)
KINDS = {
    "mapping": Kind(_read_mapping, _write_mapping),
    "sequence": Kind(list, _write_sequence),
    "set": Kind(frozenset, _write_set, operator.eq),
    "cell": Kind(_read_cell, _write_cell),
    "names": Kind(_read_names, _write_names),
    "class": Kind(lambda cls: _read_mapping(vars(cls)), _write_class),
    "slots": Kind(_read_slots, _write_slots),
    "array": Kind(_read_array, _write_array, operator.eq),
    "object array": Kind(lambda x: x.ravel().tolist(), _write_objects),
    "generator": GENERATOR,
    "tensor": TENSOR,
}
HOLDERS = KINDS["mapping"], KINDS["cell"], KINDS["class"]


class Saved(NamedTuple):
    """Some objects of one kind, and their states."""

    kind: Kind
    objects: Sequence[Any]
    states: list[Any]

    def changed(self) -> list[tuple[Any, Any]]:
        """The objects that differ from their saved states, with those states."""
        same = list(map(self.kind.same, map(self.kind.read, self.objects), self.states))
        if all(same):
            return []
        return [(x, state) for x, state, kept in zip(self.objects, self.states, same, strict=True) if not kept]
