"""Whether autograd sees all the ways in which the state decides on stops and jumps."""

from __future__ import annotations

import functools

from ..tracing.dependence import hides_derivative
from ..tracing.symbols import Unfusable
from ..tracing.tape import Tape, used_values
from .structure import Trials

_FLAT = {"sign", "sgn", "floor", "ceil", "round", "trunc", "heaviside", "floor_divide", "floordiv"}
"""Operations on real numbers whose derivative is zero, though their value changes."""


@functools.lru_cache(256)
def _steps_with_state(tape: Tape) -> bool:
    """Whether the state meets a comparison, an index or another operation that has no derivative to show for it."""
    from_state = [n == 1 for n in range(len(tape.arguments))]
    for call in tape.calls:
        reads_state = any(from_state[n] for n in used_values(call))
        real = bool(call.results) and call.results[0][1].is_floating_point
        if reads_state and (not real or call.detached or call.name.rstrip("_") in _FLAT):
            return True
        from_state += [reads_state] * len(call.results)
    return False


def decided_unseen(trials: Trials) -> bool:
    """Whether the rate or the stopping function may change with the state where its derivative is zero.

    Raises for a stopping function that has no derivative, since the chance of a crossing is computed from that.
    """
    unseen = False
    for name in ("stop", "rate"):
        if name not in trials.sde.methods:
            continue
        try:
            recording = trials.recording(name)
        except Unfusable:
            unseen = True
            continue
        if name == "stop" and hides_derivative(recording):
            raise ValueError(
                "stop takes y out of autograd, by detach, item or NumPy, but crossings between steps are found from "
                "its gradient. Write it with torch's operations on y itself."
            )
        unseen = unseen or hides_derivative(recording) or _steps_with_state(recording.tape)
    return unseen
