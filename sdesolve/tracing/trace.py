"""An SDE's functions as graphs, with the values that the graphs' inputs have right now."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sdekernels import DTYPES, Node

from .record import Tape
from .repeatable import Functions, Recording, record
from .symbols import Context, Unfusable
from .translate import translate


@dataclass(frozen=True, eq=False)
class Graphs:
    """Each function's outputs, over the slots "argument0" (t), "argument1" (y) and so on."""

    outputs: Mapping[str, Sequence[Node]]
    context: Context


class Trace(NamedTuple):
    graphs: Graphs
    recording: Recording


@functools.lru_cache(128)
def _graphs(tapes: tuple[tuple[str, Tape], ...], dtype: str, matrix: bool) -> Graphs | str:
    """The graphs, or why there are none."""
    state = tapes[0][1].arguments[1]
    reasons = []
    for guess in (True, False):
        context = Context(state[0], dtype, guess)
        outputs = {}
        try:
            for name, tape in tapes:
                plain = [not (result == "area" or (matrix and result == "g")) for result in name.split("_and_")]
                outputs[name] = translate(context, tape, state, [True, True] if name == "g_dg" else plain)
        except Unfusable as reason:
            reasons.append(str(reason))
        else:
            return Graphs(outputs, context)
    return reasons[0]


def trace(
    functions: Functions,
    owners: Sequence[Any],
    y: Tensor,
    matrix: bool,
) -> Trace:
    """Trace each function on its example arguments. Raises `Unfusable`."""
    try:
        recording = record(functions, owners)
    except Unfusable:
        raise
    except Exception as error:  # if the fault is the function's own, the next tier meets it again and lets it through
        raise Unfusable(f"recording it raised {type(error).__name__}: {error}") from error
    graphs = _graphs(recording.tapes, DTYPES[y.dtype], matrix)
    if isinstance(graphs, str):
        raise Unfusable(graphs)
    return Trace(graphs, recording)
