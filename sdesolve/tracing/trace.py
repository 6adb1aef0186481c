"""Records a function, and makes sure that this one call speaks for every call: a kernel freezes all else."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .purity import Snapshot
from .record import record
from .states import same_values
from .symbols import Unfusable
from .tape import Recording, Tape

Function = Callable[..., Sequence[Tensor]]

_stance = threading.RLock()
_confirmed: weakref.WeakSet[Tape] = weakref.WeakSet()
"""Tapes that a second recording, at another point, has matched."""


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


def snapshot_for_trial(roots: Sequence[Any], device: torch.device) -> Snapshot:
    """A snapshot that can undo calls which are not the solve's own. Raises `Unfusable` if there is none."""
    snapshot = Snapshot(roots, glance=True)
    if snapshot.lasting:
        raise Unfusable(snapshot.lasting)
    if snapshot.opaque:  # what such code does is not announced to the recorder
        snapshot.keep_torch_state(device)
    return snapshot


def trial(function: Function, arguments: Sequence[Tensor], snapshot: Snapshot, locate: bool = False) -> Recording:
    """Record a call, and leave no trace of it. A side effect is an obstacle. Raises `Unfusable` if the call raises."""
    try:
        with _uncompiled():
            recording = record(function, arguments, snapshot, locate)
    except BaseException as error:
        snapshot.undo()
        if not isinstance(error, Exception):
            raise
        # If the fault is the function's own, the next tier meets it again and lets it through.
        raise Unfusable(f"recording it raised {type(error).__name__}: {error}") from error
    if change := snapshot.change():
        recording.obstacles.append(change)
    if recording.obstacles:
        snapshot.undo()
    return recording


def scattered(y: Tensor) -> Tensor:
    """Numbers in [0, 1) with y's shape, spread evenly by the golden ratio, so that no generator is needed."""
    return (torch.arange(y.numel(), device=y.device).view(y.shape) * 0.6180339887).frac()


def moved(y: Tensor) -> Tensor:
    """Another state, different in every element. It keeps each sign, and so the domain of most functions."""
    shift = (scattered(y) * 0.04 + 0.01).to(y.dtype)
    return torch.where(y == 0, shift, y.detach() * (1 - shift))


def reads_values(recording: Recording) -> bool:
    """Whether its Python code sees values of t or y, and so may do something else at others."""
    return any(not call.results for call in recording.tape.calls)


def _difference(first: Recording, second: Recording) -> str | None:
    """Why two recordings, at different arguments, are not of one function of those arguments."""
    memory = [[(x.data_ptr(), x.shape) for x in recording.outside] for recording in (first, second)]
    if memory[0] != memory[1]:
        return (
            "it makes a tensor out of the tracer's sight, as Variable, torch.Tensor, as_subclass and NumPy do; "
            "use the tensor itself, or torch.tensor"
        )
    same_numbers = repr(first.numbers) == repr(second.numbers)
    if first.tape is second.tape and same_numbers and all(map(same_values, first.tensors, second.tensors)):
        return None
    return "two calls did different things"


def _is_confirmed(recording: Recording, snapshot: Snapshot) -> bool:
    """Whether an earlier second recording speaks for this one."""
    if recording.tape not in _confirmed or not all(map(snapshot.holds, recording.outside)):
        return False
    # A memo that is keyed by a value of t makes its tensor in one call only, and would keep what `follow` hands it.
    return not (snapshot.objects("memo") and reads_values(recording))


def trace(
    function: Function,
    arguments: Sequence[Tensor],
    snapshot: Snapshot,
    later: Callable[[], Tensor],
    locate: bool = False,
) -> Recording:
    """A recording of `function(t, y, ...)`, whose obstacles are empty only if it is shown to be pure.

    A new tape is recorded again, at the time that `later` gives and another state. So is one that uses a tensor which
    the function cannot reach, which may be made from t or y in some hidden way. Raises `Unfusable` as `trial` does.
    """
    recording = trial(function, arguments, snapshot, locate)
    if snapshot.opaque:
        recording.obstacles.append(snapshot.opaque)
    if recording.obstacles or _is_confirmed(recording, snapshot):
        return recording
    if torch._C._are_functorch_transforms_active():  # values cannot be compared, and nothing is fused
        return recording
    if not snapshot.whole:
        snapshot.complete()
    _, y, *rest = arguments
    if reads_values(recording):
        elsewhere = [x.clone() for x in arguments]
    else:
        elsewhere = [later(), moved(y), *(x.clone() for x in rest)]
    try:
        second = trial(function, elsewhere, snapshot)
    except Unfusable as reason:
        recording.obstacles.append(str(reason))
        return recording
    recording.obstacles += second.obstacles
    if difference := _difference(recording, second):
        recording.obstacles.append(difference)
    if not recording.obstacles:
        _confirmed.add(recording.tape)
        snapshot.found_pure()
    return recording
