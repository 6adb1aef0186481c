"""Runs a script over many steps, forward and backward, on memory that lasts from solve to solve.

Each pass loads all that it reads and copies out all that it makes, so any number of solves can share a player.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdekernels import agree

from .capture import Tensors, Unreplayable, capture, kernel_settings, report
from .rehearsal import Rehearsal
from .script import Memory, Script, View, bytes_of, run

_CAPTURE_AFTER = 128
"""Runs of a script, in any number of solves, before its capture, which empties torch's cache of GPU memory.

A script that holds a number that changes with each solve never repays that.
"""

_MOST_PLAYERS = 8

MOST_BYTES = 1 << 29
"""The most that the scripts of all kept players may take together. Their graphs and buffers take up to twice that."""


class Rows(NamedTuple):
    """Consecutive events. `given` has a row for each, and `origins` says from which state each starts.

    State 0 is the first, and state n + 1 is the result of event n.
    """

    given: Sequence[Tensor]
    origins: Sequence[int]


class Played(NamedTuple):
    """A table of states for each part of the state, and a table for each storage that is saved for the gradient.

    Only the first `events` hold: the next one strayed.
    """

    states: Tensors
    saved: Tensors
    events: int


def _inexact(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.double()


class _Routine:
    """A function of fixed memory, which becomes a graph once it has run often enough. Both launch the same kernels."""

    def __init__(self, function: Callable[[], Tensors], starts: Tensors) -> None:
        """The first results are near `starts`, and are checked by how far they have moved."""
        self._function, self._starts = function, starts
        self._runs = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: Tensors = ()

    def __call__(self) -> Tensors:
        self._runs += 1
        if self._graph is not None and self._runs > _CAPTURE_AFTER + 1:
            self._graph.replay()
            return self._results
        results = self._function()
        try:
            if self._runs == _CAPTURE_AFTER:
                self._graph, self._results = capture(self._function, self._starts[0].device)
            elif self._graph is not None:
                self._check(results)
        except Unreplayable as reason:
            report(reason, "script")
        return results

    def _check(self, expected: Tensors) -> None:
        """This comes one run after the capture, so on other inputs."""
        graph, self._graph = self._graph, None
        assert graph is not None
        graph.replay()
        starts: Iterable[Any] = itertools.chain(self._starts, itertools.repeat(0.0))
        if not all(map(agree, map(_inexact, self._results), map(_inexact, expected), starts)):
            raise Unreplayable("its graph gave another result")
        self._graph = graph


def _step(script: Script, saved: list[View], inputs: Memory) -> Tensors:
    """The next state; if the script tests anything, 1 if it has strayed or else 0; and the saved storages."""
    memory = dict(inputs)
    run(script.forward, memory)
    results = [view.read(memory) for view in script.results]
    if script.strayed:
        tests = torch.cat([view.read(memory).flatten() for view in script.strayed])
        results.append(tests.any().to(results[0].dtype))
    return *results, *(view.read(memory) for view in saved)


def _step_back(script: Script, inputs: Memory) -> Tensors:
    memory = dict(inputs)
    run(script.backward, memory)
    return tuple([view.read(memory) for view in script.gradients if view])


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch for each dtype, if the layouts agree. Some versions of torch copy a list of mixed ones wrongly."""
    groups = collections.defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _by_row(tables: Sequence[Tensor]) -> list[Tensors]:
    return list(zip(*[table.unbind() for table in tables], strict=True))


class Player:
    """`checked` says whether it has agreed with torch, and `fault` why it has not."""

    def __init__(self, script: Script) -> None:
        self.script, self._saved = script, script.saved()
        self.checked = False
        self.fault: str | None = None
        self._lock = threading.Lock()
        self._loaded: weakref.ref[Tensor] | None = None
        self._settings: tuple = ()
        self._inputs: Memory = {}

    def _buffers(self, views: Sequence[View]) -> Tensors:
        return tuple([view.read(self._inputs) for view in views])

    def _reset(self) -> None:
        script = self.script
        saved = self._saved
        views = *saved, *script.given, *script.state, *script.constants, *script.cotangents
        self._inputs = inputs = {view.storage: script.storages[view.storage].empty(script.device) for view in views}
        self._forward = _Routine(lambda: _step(script, saved, inputs), self._buffers(script.state))
        self._backward = _Routine(lambda: _step_back(script, inputs), self._buffers(script.cotangents))
        self._loaded = None

    @contextlib.contextmanager
    def _playing(self, rehearsal: Rehearsal) -> Iterator[None]:
        """Graphs freeze torch's settings, and two streams must not share their memory."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            settings = kernel_settings(), torch.cuda.current_stream(self.script.device)
            if settings != self._settings:
                self._settings = settings
                self._reset()
            constants = rehearsal.constants
            if constants and not (self._loaded and self._loaded() is constants[0]):
                self._loaded = None
                _copy(self._buffers(self.script.constants), constants)
                self._loaded = weakref.ref(constants[0])
            yield

    def forward(self, rehearsal: Rehearsal, rows: Rows, first: Sequence[Tensor], saving: bool) -> Played:
        script, count, parts = self.script, len(rows.origins), len(first)
        with self._playing(rehearsal):
            inputs = self._buffers((*script.given, *script.state))
            states = [x.new_empty((count + 1, *x.shape)) for x in first]
            strayed = [first[0].new_empty(count + 1)] if script.strayed else []
            saved = [x.new_empty((count, *x.shape)) for x in self._buffers(self._saved if saving else ())]
            results, savings = _by_row(states + strayed), _by_row(saved)
            _copy(results[0][:parts], first)
            for row, given in enumerate(_by_row(rows.given)):
                _copy(inputs, given + results[rows.origins[row]][:parts])
                made, width = self._forward(), parts + len(strayed)
                _copy(results[row + 1], made[:width])
                if saved:
                    _copy(savings[row], made[width:])
            flags = strayed[0][1:].tolist() if strayed else []
        return Played(tuple(states), tuple(saved), flags.index(1) if 1 in flags else count)

    def backward(
        self, rehearsal: Rehearsal, origins: Sequence[int], saved: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The gradients of the first state and then of the constants, from cotangents for the tables of states."""
        script = self.script
        with self._playing(rehearsal):
            inputs = self._buffers((*self._saved, *script.cotangents))
            sums = [x.clone(memory_format=torch.contiguous_format) for x in cotangents]
            sources, states = _by_row([*(x[: len(origins)] for x in saved), *(x[1:] for x in sums)]), _by_row(sums)
            moved = zip(script.constants, script.gradients[len(sums) :], strict=True)
            totals = [constant.empty(script.device).zero_() if view else None for constant, view in moved]
            for row, origin in reversed(list(enumerate(origins))):
                _copy(inputs, sources[row])
                targets = itertools.compress((*states[origin], *totals), script.gradients)
                torch._foreach_add_(list(targets), list(self._backward()))  # type: ignore[arg-type]
            return [*(x.clone() for x in states[0]), *totals]


_players: collections.OrderedDict[Script, Player] = collections.OrderedDict()
_choosing = threading.Lock()


def player_for(script: Script) -> Player:
    """The players that were used last are kept."""
    with _choosing:
        player = _players.pop(script, None) or Player(script)
        _players[player.script] = player
        while len(_players) > _MOST_PLAYERS or sum(bytes_of(kept.storages) for kept in _players) > MOST_BYTES:
            _players.popitem(last=False)
    return player
