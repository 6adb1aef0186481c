"""How a recorded g depends on the state, shown by its operations and never by its values."""

from __future__ import annotations

import enum
import functools

import torch

from sdekernels import reads

from .graphs import graphs_of
from .rules import RULES
from .symbols import Unfusable
from .tape import Recording, Tape, refs, used_values
from .trace import reads_values

_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_LEAVE_AUTOGRAD = {"numpy", "array", "tolist", "item", "detach", "data"}


class Dependence(enum.StrEnum):
    NONE = "none"
    ELEMENTWISE = "elementwise"  # g_i depends on y_i alone
    COUPLED = "coupled"
    SOME = "some"  # g depends on y, through operations that are not followed element by element
    UNKNOWN = "unknown"  # another call might do other operations


@functools.cache
def _is_pointwise(name: str) -> bool:
    """By its rule, or else by torch's own word."""
    if name in RULES:
        return RULES[name].pointwise or name in ("expand", "expand_as")
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


@functools.lru_cache(256)
def _flow(tape: Tape, zeros: frozenset[int] = frozenset()) -> tuple[Dependence, bool]:
    """The dependence of a tape's last output on y, tensor by tensor, and whether y ever leaves autograd.

    A product with one of the numbers `zeros` depends on nothing.
    """
    shapes = list(tape.arguments)
    found = [Dependence.ELEMENTWISE if n == 1 else Dependence.NONE for n in range(len(shapes))]
    leaves_autograd = False
    for call in tape.calls:
        used = [n for n in used_values(call) if found[n] != Dependence.NONE]
        if call.name in ("mul", "rmul") and any(ref.key in zeros for ref in refs(call.args, "number")):
            used = []
        leaves_autograd |= bool(used) and call.name in _LEAVE_AUTOGRAD
        for shape, _ in call.results:
            if call.name in _RESHAPES:
                in_order = all(shapes[n].numel() == shape.numel() for n in used)
            else:
                in_order = _is_pointwise(call.name) and all(shapes[n] == shape for n in used)
            if not used:
                found.append(Dependence.NONE)
            elif in_order and all(found[n] == Dependence.ELEMENTWISE for n in used):
                found.append(Dependence.ELEMENTWISE)
            else:
                found.append(Dependence.SOME)
            shapes.append(shape)
    output = tape.outputs[-1]
    return found[output.key] if output.kind == "value" else Dependence.NONE, leaves_autograd


def uses_state(recording: Recording) -> bool:
    """Whether y reaches the last result of this one call. In `0 * y + sigma` it lends only its shape."""
    zeros = frozenset(n for n, number in enumerate(recording.numbers) if number == 0)
    return _flow(recording.tape, zeros)[0] != Dependence.NONE


def hides_derivative(recording: Recording) -> bool:
    """Whether the state leaves autograd on its way through g, so that autograd's derivative of g is not g's."""
    return _flow(recording.tape)[1]


@functools.lru_cache(256)
def _from_graph(g: object) -> Dependence:
    sources = reads(g, "argument1")  # type: ignore[arg-type]
    if not any(sources):
        return Dependence.NONE
    return Dependence.ELEMENTWISE if all(x <= {i} for i, x in enumerate(sources)) else Dependence.COUPLED


def shown_dependence(name: str, recording: Recording, dtype: str | None, matrix: bool) -> Dependence:
    """What holds at every time and state, for the recording of "g" or "f_and_g". `dtype` is the graph's, if any."""
    if recording.obstacles or reads_values(recording):
        return Dependence.UNKNOWN
    found = _flow(recording.tape)[0]
    if found != Dependence.SOME or dtype is None:
        return found
    try:
        return _from_graph(graphs_of({name: recording}, dtype, matrix)[0].outputs[name][-1])
    except Unfusable:
        return found
