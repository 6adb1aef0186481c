"""The recordings of an SDE's functions, joined into graphs that share their inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sdekernels import Node

from .symbols import Context, Unfusable
from .tape import Recording, Ref, Tape, replaced
from .translate import translate


@dataclass(frozen=True, eq=False)
class Graphs:
    """Each function's outputs, over the slots "argument0" (t), "argument1" (y) and so on."""

    outputs: Mapping[str, Sequence[Node]]
    context: Context


class _Part(NamedTuple):
    """One function's tape, and where its tensors and its first number lie among those of all functions."""

    name: str
    tape: Tape
    tensors: tuple[int, ...]
    first_number: int

    def renumbered(self) -> Tape:
        def renumber(ref: Ref) -> Ref:
            if ref.kind in ("tensor", "timed"):
                return Ref(ref.kind, (self.tensors[ref.key[0]], *ref.key[1:]))
            return Ref("number", self.first_number + ref.key) if ref.kind == "number" else ref

        calls = [
            call._replace(args=replaced(call.args, renumber), kwargs=replaced(call.kwargs, renumber))
            for call in self.tape.calls
        ]
        return Tape(self.tape.arguments, tuple(calls), replaced(self.tape.outputs, renumber))


def _like_state(name: str, matrix: bool) -> list[bool]:
    """Which of a function's results broadcast to the state's shape."""
    if name == "g_dg":
        return [True, True]
    return [not (result == "area" or (matrix and result == "g")) for result in name.split("_and_")]


Refusal = tuple[str, int | None, str]
"""A function's name, the number of the call that is refused if there is one, and the reason."""


@functools.lru_cache(128)
def _graphs(parts: tuple[_Part, ...], dtype: str, matrix: bool) -> Graphs | list[Refusal]:
    """The graphs, or why there are none."""
    state = parts[0].tape.arguments[1]
    attempts = []
    for guess in (True, False):
        context = Context(state[0], dtype, guess)
        outputs = {}
        refusals: list[Refusal] = []
        for part in parts:
            try:
                outputs[part.name] = translate(context, part.renumbered(), state, _like_state(part.name, matrix))
            except Unfusable as reason:
                refusals += [(part.name, call, why) for call, why in reason.obstacles]
                if not reason.obstacles:
                    refusals.append((part.name, None, str(reason)))
        if not refusals:
            return Graphs(outputs, context)
        attempts.append(refusals)
    return attempts[0]


def graphs_of(
    recordings: Mapping[str, Recording], dtype: str, matrix: bool
) -> tuple[Graphs, list[Tensor], list[float]]:
    """The graphs, with the tensors and the numbers that their inputs hold right now.

    Raises `Unfusable`, with every obstacle if the recordings are located.
    """
    obstacles = [obstacle for recording in recordings.values() for obstacle in recording.obstacles]
    if obstacles and not any(recording.places for recording in recordings.values()):
        raise Unfusable(*dict.fromkeys(obstacles))
    places: dict[int, int] = {}
    tensors: list[Tensor] = []
    numbers: list[float] = []
    parts = []
    for name, recording in recordings.items():
        for x in recording.tensors:
            if places.setdefault(id(x), len(tensors)) == len(tensors):
                tensors.append(x)
        parts.append(_Part(name, recording.tape, tuple([places[id(x)] for x in recording.tensors]), len(numbers)))
        numbers += recording.numbers
    graphs = _graphs(tuple(parts), dtype, matrix)
    if isinstance(graphs, Graphs) and not obstacles:
        return graphs, tensors, numbers
    for name, call, reason in [] if isinstance(graphs, Graphs) else graphs:
        lines = recordings[name].places
        obstacles.append(reason + lines[-1 if call is None else call] if lines else reason)
    raise Unfusable(*dict.fromkeys(obstacles))
