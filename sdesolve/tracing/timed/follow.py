"""What Python makes of a value that it has read from t, as in `math.sin(t)` or `table[int(10 * t)]`.

The function is called again for each such value, but none of its torch operations runs: each gets its recorded result.
What is left is a list of the Python values that it passes to them. That list depends on no tensor, so it is kept for
later solves, for as long as the Python state that the function reaches stays the same.
"""

from __future__ import annotations

import collections
import hashlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..operations import METADATA, describe
from ..purity import Snapshot
from ..record import Recorder
from ..symbols import Unfusable
from ..tape import Recording
from ..trace import Function
from .columns import arguments, leaves, results

_KEPT_VALUES = 1 << 22
"""The most Python values that are kept for later solves."""


class Followed(NamedTuple):
    """`same_course[n]` says whether call n made the recorded operations. `varying[k][place][n]` is what it passed."""

    same_course: np.ndarray
    varying: dict[int, dict[int, list[Any]]]

    @property
    def size(self) -> int:
        return len(self.same_course) * (1 + sum(map(len, self.varying.values())))


_kept: collections.OrderedDict[tuple, Followed] = collections.OrderedDict()


class _Follower(TorchFunctionMode):
    """`answers[k]` is what the recording's operation k, a read of t, gives in the present call."""

    def __init__(self, recording: Recording, snapshot: Snapshot) -> None:
        super().__init__()
        self._recording, self._snapshot = recording, snapshot
        self.expected = [arguments(operation) for operation in recording.operations]
        self.start({})

    def start(self, answers: Mapping[int, Any]) -> None:
        self._answers = answers
        self.passed: list[list[Any]] = []
        self.astray: Recorder | None = None  # which runs the rest of a call that has left the recorded course

    def _is_next(self, func: Any, values: list[Any], keywords: tuple[str, ...]) -> bool:
        k = len(self.passed)
        if self.astray or k == len(self.expected):
            return False
        operation = self._recording.operations[k]
        return (
            func == operation.func and keywords == tuple(operation.kwargs) and _same_tensors(values, self.expected[k])
        )

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = describe(func)[0], kwargs or {}
        if name in METADATA:
            return func(*args, **kwargs)
        if name == "along" and not self.astray:  # which is recorded after the operations of its function
            g, t, y, v = args
            with self:
                values = [g(t, y), y, v]
        else:
            values = list(leaves((args, *kwargs.values())))
        if self._is_next(func, values, tuple(kwargs)):
            k = len(self.passed)
            self.passed.append([x.copy() if isinstance(x, np.ndarray) else x for x in values])
            return self._answers.get(k, self._recording.operations[k].result)
        self.astray = self.astray or Recorder(self._recording.arguments, self._snapshot, locate=False)
        return self.astray.__torch_function__(func, types, args, kwargs)


def _same_tensors(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    if len(found) != len(expected):
        return False
    return all(a is b for a, b in zip(found, expected, strict=True) if isinstance(a, Tensor) or isinstance(b, Tensor))


def _differs(a: Any, b: Any) -> bool:
    if a is b:
        return False
    return type(a) is not type(b) or (not np.array_equal(a, b) if isinstance(a, np.ndarray) else repr(a) != repr(b))


def _follow(
    function: Function,
    recording: Recording,
    snapshot: Snapshot,
    answers: Mapping[int, list[Any]],
) -> Followed:
    follower = _Follower(recording, snapshot)
    expected = follower.expected
    calls, same_course = [], []
    try:
        for given in zip(*answers.values(), strict=True):
            follower.start(dict(zip(answers, given, strict=True)))
            try:
                with follower:
                    returned = function(*recording.arguments)
            except Exception:  # this time gets a recording of its own, which meets the error again
                returned = ()
            finished = follower.astray is None and len(follower.passed) == len(expected)
            same_course.append(finished and _same_tensors(returned, recording.results))
            calls.append(follower.passed if same_course[-1] else expected)
        change = snapshot.change()
    finally:
        snapshot.undo()
    if change:
        raise Unfusable(change)
    varying: dict[int, dict[int, list[Any]]] = {}
    for k, recorded in enumerate(expected):
        for place, column in enumerate(zip(*(call[k] for call in calls), strict=True)):
            if any(_differs(x, recorded[place]) for x in column):
                varying.setdefault(k, {})[place] = list(column)
    return Followed(np.array(same_course), varying)


def follow(
    function: Function,
    recording: Recording,
    snapshot: Snapshot,
    answers: Mapping[int, list[Any]],
) -> Followed:
    """Call a function once for each item of `answers[k]`, which stands for the result of operation k."""
    operations = recording.operations
    other_reads = [x.result for k, x in enumerate(operations) if k not in answers and not results(x.result)]
    passed = [[x for x in arguments(operation) if not isinstance(x, Tensor)] for operation in operations]
    shapes = [x.shape for operation in operations for x in results(operation.result)]
    try:
        seen = pickle.dumps((answers, other_reads, passed, shapes, snapshot.fingerprint()))
    except (pickle.PicklingError, TypeError, AttributeError):
        return _follow(function, recording, snapshot, answers)
    key = recording.tape, tuple([operation.func for operation in operations]), hashlib.blake2b(seen).digest()
    followed = _kept.pop(key, None) or _follow(function, recording, snapshot, answers)
    _kept[key] = followed
    while len(_kept) > 64 or sum(x.size for x in list(_kept.values())) > _KEPT_VALUES:
        _kept.popitem(last=False)
    return followed
