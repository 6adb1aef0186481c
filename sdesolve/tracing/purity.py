"""Is a function pure, and is it unchanged? Fusion, CUDA graphs and the adjoint all ask here.

A `Snapshot` holds the state of all that a function can reach. Compared after a call, it shows whether the call had a
side effect. Written back, it undoes the call, or lets the call be made again as it was made before.
"""

from __future__ import annotations

import contextlib
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .reach import ATOMS, LASTING, MAX_OBJECTS, OPAQUE, Names, Reach, slots_of

MAX_BYTES = 1 << 24
"""The contents of a larger array are not copied."""

_LARGEST_BUFFER = 1 << 14
"""A tensor with more elements is taken for data, which a function announces before it writes to them."""

_GLANCE = 1000
"""Objects that are looked at when code that has been looked at in full is called again."""

_ABSENT = object()
_familiar: set[tuple] = set()
"""The nearest code of each function that a full look has found pure."""


def _identical(now: Sequence[Any], before: Sequence[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(_interchangeable, now, before))


def _interchangeable(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and a == b)


class _Kind(NamedTuple):
    """How to read one kind of state, write it back, and compare two readings."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    same: Callable[[Any, Any], bool] = _identical


def _read_mapping(x: Any) -> list[Any]:
    return [*x, *x.values()] if x else []


def _saved_items(saved: list[Any]) -> dict[Any, Any]:
    half = len(saved) // 2
    return dict(zip(saved[:half], saved[half:], strict=True))


def _write_mapping(x: Any, saved: list[Any]) -> None:
    x.clear()
    for key, value in _saved_items(saved).items():
        x[key] = value


def _write_sequence(x: Any, saved: list[Any]) -> None:
    while x:
        x.pop()
    x.extend(saved)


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
    return _read_mapping({name: x.scope[name] for name in x.names if name in x.scope})


def _write_names(x: Names, saved: list[Any]) -> None:
    items = _saved_items(saved)
    for name in x.scope.keys() & x.names - items.keys():
        del x.scope[name]
    x.scope.update(items)


def _write_class(cls: type, saved: list[Any]) -> None:
    items = _saved_items(saved)
    for name in vars(cls).keys() - items.keys():
        delattr(cls, name)
    for name, value in items.items():
        if vars(cls).get(name, _ABSENT) is not value:
            setattr(cls, name, value)


def _read_slots(x: Any) -> list[Any]:
    return [getattr(x, name, _ABSENT) for name in slots_of(x)]


def _write_slots(x: Any, saved: list[Any]) -> None:
    for name, value in zip(slots_of(x), saved, strict=True):
        if value is not _ABSENT:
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


_TENSOR = _Kind(_read_tensor, lambda x, saved: None, operator.eq)
_CONTENTS = _Kind(lambda x: (x.data, x.data.clone()), _write_contents, _same_contents)
_GENERATOR = _Kind(_read_generator, _write_generator, operator.eq)
_KINDS = {
    "mapping": _Kind(_read_mapping, _write_mapping),
    "sequence": _Kind(list, _write_sequence),
    "set": _Kind(frozenset, _write_set, operator.eq),
    "cell": _Kind(_read_cell, _write_cell),
    "names": _Kind(_read_names, _write_names),
    "class": _Kind(lambda cls: _read_mapping(vars(cls)), _write_class),
    "slots": _Kind(_read_slots, _write_slots),
    "array": _Kind(_read_array, _write_array, operator.eq),
    "object array": _Kind(lambda x: x.ravel().tolist(), _write_objects),
    "generator": _GENERATOR,
    "tensor": _TENSOR,
}


class _Saved(NamedTuple):
    kind: _Kind
    objects: Sequence[Any]
    states: list[Any]

    def changed(self) -> list[tuple[Any, Any]]:
        """The objects that differ from their saved states, with those states."""
        same = list(map(self.kind.same, map(self.kind.read, self.objects), self.states))
        if all(same):
            return []
        return [(x, state) for x, state, kept in zip(self.objects, self.states, same, strict=True) if not kept]


class Snapshot:
    """The state of what `roots` can reach. With `glance`, only its nearest part, if the code is known to be pure.

    Tensors count by their versions, and torch's global generators not at all, until they are kept by name: another
    thread may be drawing from them.
    """

    def __init__(self, roots: Iterable[Any], glance: bool = False) -> None:
        self._reach = Reach(roots)
        self._kept: dict[int, _Saved] = {}
        self._sums: list[Tensor] = []
        self._code: tuple = ()
        self.whole = self._reach.walk(_GLANCE, thorough=False)
        if not self.whole:
            self._code = tuple([function.__code__ for function in self.objects("function")])
        if self.whole or (glance and self._code in _familiar):
            self._save()
        else:
            self.complete()

    def complete(self) -> None:
        """Turn a glance into a full look. Nothing may have changed since."""
        self.whole = True
        if not self._reach.walk(MAX_OBJECTS, thorough=True):
            self._reach.found["excess"].append(None)
        self._save()

    def _save(self) -> None:
        found = self._reach.found
        self._saved = [
            _Saved(kind, objects, list(map(kind.read, objects)))
            for name, kind in _KINDS.items()
            if (objects := found.get(name))
        ]
        self._empty_memos = [memo for memo in found.get("memo", ()) if not memo.cache_info().currsize]

    def found_pure(self) -> None:
        """Let later snapshots of the same code glance."""
        if self._code and self.whole:
            if len(_familiar) > 256:
                _familiar.clear()
            _familiar.add(self._code)

    @property
    def lasting(self) -> str | None:
        """Why a call might not be undone."""
        if self._reach.found.get("excess"):
            return f"it can reach more than {MAX_OBJECTS:,} Python objects"
        return self._reaches(LASTING)

    @property
    def opaque(self) -> str | None:
        """Why a call might depend on something that no snapshot or recording shows."""
        return self._reaches(OPAQUE)

    def _reaches(self, kinds: Iterable[str]) -> str | None:
        for kind in kinds:
            if objects := self._reach.found.get(kind):
                return f"it can reach {self._name_of(objects[0])} ({kind})"
        return None

    def objects(self, kind: str) -> Sequence[Any]:
        """Those of one kind, such as "tensor" or "array"."""
        return self._reach.found.get(kind, ())

    def holds(self, x: Any) -> bool:
        return id(x) in self._reach.seen

    def keep_contents(self, x: Tensor) -> None:
        """Save the values of a tensor that may be about to change."""
        overlapping = x.layout != torch.strided or (0 in x.stride() and x.numel() > 1)
        if id(x) not in self._kept and not overlapping and _read_tensor(x):
            self._kept[id(x)] = _Saved(_CONTENTS, [x], [_CONTENTS.read(x)])

    def keep_generators(self, device: torch.device) -> None:
        """Save torch's global generators, for the CPU and for a device."""
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        for generator in generators:
            if id(generator) not in self._kept:
                self._kept[id(generator)] = _Saved(_GENERATOR, [generator], [_read_generator(generator)])

    def keep_torch_state(self, device: torch.device) -> None:
        """Save what torch operations may change without a word: its generators, and buffers such as running means."""
        self.keep_generators(device)
        for x in self.objects("tensor"):
            if not x.requires_grad and x.numel() <= _LARGEST_BUFFER:
                self.keep_contents(x)
        for module in self.objects("TorchScript function"):
            for x in module.buffers() if isinstance(module, torch.nn.Module) else ():
                self.keep_contents(x)

    def change(self) -> str | None:
        """One thing that differs from when it was saved, in words that complete "because ..."."""
        for saved in (*self._kept.values(), *self._saved):
            for x, state in saved.changed():
                if saved.kind is _GENERATOR:
                    return "it draws random numbers"
                if saved.kind in (_TENSOR, _CONTENTS):
                    return f"it changes {self._name_of(x)} in place"
                return f"it changes {self._changed_name(saved.kind, x, state)} each time it is called"
        return None

    def keep_sums(self) -> None:
        """Save each parameter's sum, which shows a write through `.data` as its version does not."""
        self._sums = self._parameter_sums()

    def _parameter_sums(self) -> list[Tensor]:
        return [x.detach().sum() for x in self.objects("tensor") if x.requires_grad and x.is_leaf]

    def stale_tensors(self) -> bool:
        """Whether a tensor has been written to, and cannot be restored."""
        changed = [x for saved in self._saved if saved.kind is _TENSOR for x, _ in saved.changed()]
        if any(id(x) not in self._kept for x in changed):
            return True
        return not all(map(same_values, self._sums, self._parameter_sums()))

    def restore(self) -> bool:
        """Write back all that has changed. Returns whether this wrote to the memory of a tensor or an array."""
        overwritten = False
        for saved in (*reversed(self._kept.values()), *self._saved):
            unseen = saved.kind is _CONTENTS and not saved.objects[0].is_cpu
            for x, state in zip(saved.objects, saved.states, strict=True) if unseen else saved.changed():
                saved.kind.write(x, state)
                overwritten |= saved.kind in (_CONTENTS, _KINDS["array"])
        return overwritten

    def undo(self) -> None:
        """Leave things as if the calls since the snapshot had not been made."""
        self.restore()
        for memo in self._empty_memos:
            memo.cache_clear()

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[bool]:
        """Go back to the saved state for a while, and then return to the present one. Gives what `restore` does."""
        every = [saved for saved in (*self._kept.values(), *self._saved) if saved.kind is not _TENSOR]
        present = Snapshot(())
        present._saved = [_Saved(kind, objects, list(map(kind.read, objects))) for kind, objects, _ in every]
        present._kept = {n: saved for n, saved in enumerate(present._saved) if saved.kind is _CONTENTS}
        try:
            yield self.restore()
        finally:
            present.restore()

    def fingerprint(self) -> list[Any]:
        """Plain data that are equal only for the same code in the same Python state. Tensors' values do not count."""
        if not self.whole:
            self.complete()
        return self._reach.fingerprint()

    def _changed_name(self, kind: _Kind, x: Any, state: Any) -> str:
        if kind in (_KINDS["mapping"], _KINDS["names"], _KINDS["class"]):
            before, now = _saved_items(state), _saved_items(kind.read(x))
            for key in (*now, *before):
                if isinstance(key, str) and not _interchangeable(now.get(key, _ABSENT), before.get(key, _ABSENT)):
                    return repr(key)
        return self._name_of(x)

    def _name_of(self, x: Any) -> str:
        """The variable or attribute that holds an object."""
        found = self._reach.found
        scopes = [*found.get("mapping", ()), *(names.scope for names in found.get("names", ()))]
        for function in found.get("function", ()):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            scopes.append({name: cell if cell is x else next(iter(_read_cell(cell)), None) for name, cell in cells})
        for scope in scopes:
            for name, value in list(scope.items()):
                if value is x and isinstance(name, str):
                    return repr(name)
        return repr(x.__name__) if isinstance(getattr(x, "__name__", None), str) else f"a {type(x).__name__}"
