"""A function at many times: the courses that it takes, and for each one the tensors and numbers that change with t."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..operations import storage_of, written_to
from ..purity import Snapshot
from ..symbols import Unfusable
from ..tape import UNTAPED, Operation, Recording, Ref
from ..trace import Function
from .columns import Column, arguments, call_with, distinct, leaves, on_host, replay, results
from .follow import follow
from .split import Split, remainder, split

MAX_CASES = 16
"""Courses that one function may take in a solve."""

Passed = Mapping[int, Mapping[int, list]]
"""For some operations, by their number, the Python values that vary among their arguments, by their places."""


class Case(NamedTuple):
    """One course through a function, which it takes at `times`: places in the list of times that was asked for.

    `recording` has none of the hoisted calls. `tensors` gives the column of each of its timed tensors, and `numbers`
    the value at each time of each of its numbers that varies.
    """

    times: np.ndarray
    recording: Recording
    tensors: dict[int, Column]
    numbers: dict[int, np.ndarray]


def _encodings(real: Any, encoded: Any) -> Iterator[Any]:
    """How the tape holds each of `leaves(real)`."""
    if isinstance(real, tuple | list) and type(encoded) is tuple:
        for pair in zip(real, encoded, strict=True):
            yield from _encodings(*pair)
    else:
        yield from (encoded for _ in leaves(real))


def _uses(recording: Recording, operation: Operation) -> list[tuple[Any, Ref | None]]:
    """Each of an operation's arguments, with the reference by which the tape holds it, if it does."""
    if operation.call in (None, UNTAPED):
        return [(x, None) for x in arguments(operation)]
    call = recording.tape.calls[operation.call]
    encoded = call.args, *map(dict(call.kwargs).get, operation.kwargs)
    encodings = _encodings((operation.args, *operation.kwargs.values()), encoded)
    return [(x, ref if isinstance(ref, Ref) else None) for x, ref in zip(arguments(operation), encodings, strict=True)]


class _Replay:
    """Makes some of a recording's operations again at `times`, and keeps to those times that pass its branches."""

    def __init__(self, recording: Recording, parted: Split, values: Tensor, times: np.ndarray) -> None:
        self.recording, self.parted, self.times = recording, parted, times
        t = values if len(times) == len(values) else values[torch.from_numpy(times)]
        self.values = {0: Column(t, np.arange(len(times)))}  # by their numbers on the tape
        self.constants: dict[int, Column] = {}  # made from a Python value of t, by the ids of the recorded ones
        self.read: dict[int, dict[int, Column]] = {}  # the arguments of each operation that reads more than a branch
        self._used: set[int] = set()  # the memory of the constants that have been used or made

    def run(self, calls: Collection[int], passed: Passed, rows: np.ndarray | None = None) -> None:
        """Make `calls`, and the constant operations that vary. Time n has item `rows[n]` of what is `passed`."""
        for k, operation in enumerate(self.recording.operations):
            if not len(self.times):
                return
            if operation.call in calls or (passed and operation.call is None):
                uses = _uses(self.recording, operation)
                tensors = {place: column for place, use in enumerate(uses) if (column := self._column(*use))}
                if operation.call in self.parted.reads:
                    self._read(k, operation, tensors)
                    continue
                if operation.call is not None or tensors or k in passed:
                    self._make(operation, uses, tensors, passed.get(k, {}), rows)
                    continue
            target = written_to(operation)
            if target is not None and operation.call != UNTAPED and storage_of(target) in self._used:
                raise Unfusable("it changes in place a tensor that it has used with t alone; make a new tensor")

    def _column(self, x: Any, ref: Ref | None) -> Column | None:
        return self.values.get(ref.key) if ref and ref.kind == "value" else self.constants.get(id(x))

    def _make(
        self,
        operation: Operation,
        uses: Sequence[tuple[Any, Ref | None]],
        tensors: Mapping[int, Column],
        others: Mapping[int, list],
        rows: np.ndarray | None,
    ) -> None:
        target = written_to(operation)
        if target is not None and operation.call is not None and 0 in tensors:
            operation = _on_a_copy(operation)
        elif target is not None or not results(operation.result):
            raise Unfusable("it writes a Python value of t into a tensor, or reads one back; use torch.stack")
        constants = [x for x, ref in uses if isinstance(x, Tensor) and not (ref and ref.kind == "value")]
        if operation.call in self.parted.before_reads and any(id(x) in self.constants for x in constants):
            raise Unfusable("it computes with a Python value of t, and then reads the result")
        found = replay(operation, tensors, others, np.arange(len(self.times)) if rows is None else rows)
        if operation.call is None:
            constants += results(operation.result)
            self.constants.update(zip(map(id, results(operation.result)), found, strict=True))
        else:
            self.values.update(enumerate(found, self.parted.first_values[operation.call]))
        self._used.update(map(storage_of, constants))

    def _read(self, k: int, operation: Operation, tensors: dict[int, Column]) -> None:
        if operation.func is not Tensor.__bool__:
            self.read |= {k: tensors} if tensors else {}
        elif tensors and not (agrees := (on_host(tensors[0]).ravel() != 0) == operation.result).all():
            places = np.flatnonzero(agrees)
            self.times = self.times[places]
            for columns in (self.values, *self.read.values()):
                columns.update({key: column.at(places) for key, column in columns.items()})

    def answers(self) -> tuple[dict[int, list[Any]], np.ndarray]:
        """What each read gives, for each distinct combination of all that is read, and which one each time has."""
        operations, keys = self.recording.operations, []
        for k, tensors in self.read.items():
            whole = operations[k].func is Tensor.__int__
            keys += [np.trunc(on_host(x)) if whole else on_host(x) for x in tensors.values()]
        firsts, rows = distinct(keys)
        return {k: _answers(operations[k], tensors, firsts) for k, tensors in self.read.items()}, rows


def _on_a_copy(operation: Operation) -> Operation:
    def write(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        target = target.clone()
        operation.func(target, *args, **kwargs)
        return target

    return operation._replace(func=write, result=operation.args[0])


def _answers(operation: Operation, tensors: Mapping[int, Column], times: np.ndarray) -> list[Any]:
    """What a read gives at some times."""
    stacks = {place: x.values.detach()[torch.from_numpy(x.rows[times])] for place, x in tensors.items()}
    if operation.func in (Tensor.item, Tensor.__float__) and type(operation.result) is float:
        return stacks[0].flatten().double().tolist()
    values, found = arguments(operation), []
    for n in range(len(times)):
        for place, stack in stacks.items():
            values[place] = stack[n]
        found.append(call_with(operation, values))
    return found


def _varying_inputs(
    replayed: _Replay, passed: Passed, rows: np.ndarray
) -> tuple[dict[int, Column], dict[int, np.ndarray]]:
    """The kernel's tensors and numbers that vary with a Python value of t. Nothing that shapes its code may."""
    recording = replayed.recording
    uses: list[tuple[Any, Ref | None, list | None]]
    uses = [(x, ref, None) for x, ref in zip(recording.results, recording.tape.outputs, strict=True)]
    for k, operation in enumerate(recording.operations):
        if operation.call is not None and operation.call not in replayed.parted.hoisted:
            varying = passed.get(k, {})
            uses += [(*use, varying.get(place)) for place, use in enumerate(_uses(recording, operation))]
    tensors, numbers = {}, {}
    for x, ref, values in uses:
        kind, key = ref or Ref("literal", None)
        if values is not None and kind == "number":
            numbers[key] = np.array(values, np.float64)[rows]
        elif id(x) in replayed.constants and kind == "tensor":
            tensors[key[0]] = _compacted(replayed.constants[id(x)])
        elif values is not None or id(x) in replayed.constants:
            raise Unfusable("it takes an index, an axis or an exponent for y from a Python value of t; use tensors")
    return tensors, numbers


def _compacted(column: Column) -> Column:
    """With repeats in place of copies along its first axis, as `torch.full((members, 1), float(t))` makes them."""
    x = column.values
    uniform = x.dim() > 1 and not x.requires_grad and torch.equal(x, x[:, :1].expand_as(x))
    return column._replace(values=x[:, :1].clone().expand_as(x)) if uniform else column


def without_hoisted(recording: Recording, columns: Mapping[int, Column] | None = None) -> Recording:
    """What the kernel does. `columns` are its timed tensors by their numbers, or else stand-ins are made."""
    parted = split(recording.tape, recording.arguments[1].dtype)
    count = len(recording.tensors)
    crossing = [columns[count + n].values if columns else torch.empty(0) for n in range(len(parted.crossing))]
    timed = [(n, tuple([stride == 0 for stride in x.values.stride()[1:]])) for n, x in (columns or {}).items()]
    return dataclasses.replace(
        recording,
        tape=remainder(parted, count, tuple(timed)),
        tensors=[*recording.tensors, *crossing],
        places=[place for n, place in enumerate(recording.places) if n not in parted.hoisted],
    )


def _case(function: Function, recording: Recording, snapshot: Snapshot, values: Tensor, times: np.ndarray) -> Case:
    """The case of a recording, at those of `times` that take its course."""
    parted = split(recording.tape, recording.arguments[1].dtype)
    replayed = _Replay(recording, parted, values, times)
    replayed.run(parted.before_reads, {})
    tensors: dict[int, Column] = {}
    numbers: dict[int, np.ndarray] = {}
    if replayed.read and len(replayed.times):
        answers, rows = replayed.answers()
        same_course, passed = follow(function, recording, snapshot, answers)
        if any(recording.operations[k].call in parted.before_reads for k in passed):
            raise Unfusable("it computes with a Python value of t, and then reads the result")
        replayed = _Replay(recording, parted, values, replayed.times[same_course[rows]])
        rows = rows[same_course[rows]]
        replayed.run(parted.hoisted - parted.reads, passed, rows)
        tensors, numbers = _varying_inputs(replayed, passed, rows)
    else:
        replayed.run(parted.hoisted - parted.before_reads, {})
    if not len(replayed.times):
        return Case(replayed.times, recording, {}, {})
    tensors.update(enumerate([replayed.values[value] for value in parted.crossing], len(recording.tensors)))
    return Case(replayed.times, without_hoisted(recording, tensors), tensors, numbers)


def cases(
    function: Function,
    recordings: list[Recording],
    record_at: Callable[[Tensor], Recording],
    snapshot: Snapshot,
    values: Tensor,
) -> list[Case]:
    """The courses that a function takes at the times `values`. Raises `Unfusable`, or the function's own error.

    `recordings` are the courses known so far. It grows, by `record_at(t)`, for times that take none of them.
    """
    found = []
    left = np.arange(len(values))
    for n in range(MAX_CASES):
        if n == len(recordings):
            recordings.append(record_at(values[left[0]].clone()))
        if recordings[n].obstacles:
            raise Unfusable(recordings[n].obstacles[0])
        case = _case(function, recordings[n], snapshot, values, left)
        if len(case.times):
            found.append(case)
        if len(case.times) == len(left):
            return found
        left = np.setdiff1d(left, case.times, assume_unique=True)
    raise Unfusable(f"it takes over {MAX_CASES} courses as t changes; stack what it chooses among, and index that")
