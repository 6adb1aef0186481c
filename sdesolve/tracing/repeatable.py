"""Makes sure that one recorded call speaks for every call. A kernel would freeze whatever differs between two."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .record import Recorder, Tape
from .symbols import Unfusable

Functions = Mapping[str, tuple[Callable[..., Sequence[Tensor]], Sequence[Tensor]]]

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_stance = threading.RLock()
_confirmed: dict[tuple, list[weakref.ref]] = {}
"""Recordings that a second one has matched, each with the outside tensors that it used."""


class Recording(NamedTuple):
    """`tapes` is hashable, and says all that the kernel's code depends on."""

    tapes: tuple[tuple[str, Tape], ...]
    tensors: list[Tensor]
    numbers: list[float]


def _attributes(owners: Sequence[Any]) -> list[tuple[str, Any, int]]:
    """A shallow picture of the Python state that functions can change: attributes, closures and globals."""
    found: list[tuple[str, Any]] = []
    for owner in owners:
        code = getattr(owner, "__code__", None)
        if code is None:
            found += [item for item in getattr(owner, "__dict__", {}).items() if item[0] not in _MODULE_FIELDS]
            continue
        with contextlib.suppress(ValueError):  # a cell that is not yet filled
            found += zip(code.co_freevars, [cell.cell_contents for cell in owner.__closure__ or ()], strict=True)
        scope = owner.__globals__
        found += [(name, scope[name]) for name in code.co_names if name in scope]
    return [(name, id(x), len(x) if type(x) in (list, dict, set) else 0) for name, x in found]


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Run the user's `torch.compile`d parts as plain torch. The switch is global, so threads take turns at it."""
    if "torch._dynamo" not in sys.modules or not _stance.acquire(timeout=1):
        yield
        return
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _stance.release()


def _run(functions: Functions) -> tuple[Recorder, Recording]:
    recorder = Recorder()
    with _uncompiled():
        tapes = tuple([(name, recorder.record(*call)) for name, call in functions.items()])
    recorder.release()
    return recorder, Recording(tapes, recorder.tensors, recorder.numbers)


def _compare(first: Recorder, recording: Recording, functions: Functions) -> None:
    second, again = _run(functions)
    places = [[(x.data_ptr(), x.shape) for x in recorder.outside.values()] for recorder in (first, second)]
    if places[0] != places[1]:
        raise Unfusable("it makes a tensor out of the tracer's sight (in TorchScript, NumPy or compiled code)")
    same_numbers = repr(recording.numbers) == repr(again.numbers)
    if recording.tapes != again.tapes or not same_numbers or not all(map(_same, recording.tensors, again.tensors)):
        raise Unfusable("two calls with the same arguments did different things")


def record(functions: Functions, owners: Sequence[Any]) -> Recording:
    """Record each function on its arguments, and again unless it did exactly what it was seen to repeat before.

    `owners` are the objects and functions whose attributes the calls must leave alone.
    """
    before = _attributes(owners)
    recorder, recording = _run(functions)
    if (after := _attributes(owners)) != before:
        raise Unfusable(f"it changes {min(set(after) ^ set(before))[0]!r} each time it is called")
    key = (recording.tapes, tuple(recorder.outside), *[x for x in recorder.plain if type(x) is not slice])
    try:
        known = _confirmed.get(key)
    except TypeError:  # an array, whose contents may change
        hash(recording.tapes)
        _compare(recorder, recording, functions)
        return recording
    if known is None or any(reference() is None for reference in known):
        _compare(recorder, recording, functions)
        if len(_confirmed) > 256:
            _confirmed.clear()
        _confirmed[key] = [weakref.ref(x) for x in recorder.outside.values()]
    return recording
