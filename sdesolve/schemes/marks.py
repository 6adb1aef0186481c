"""Stopping and jumps: what follows a scheme's step, and the marks that each member carries for it.

Like a scheme's step, these functions are the definition, the torch tier and the source of the fused trajectory.
After `close_step`, `jump` runs for as long as any member has one `pending`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from sdekernels import MOST_JUMPS

from .equation import Equation, Step, Value
from .values import detached, log1p, stop_slope, total, vecmat, where

MOST_EXPECTED_JUMPS = MOST_JUMPS // 2
"""The limit on rate times dt."""

NEGATIVE_RATE, NAN_RATE, TOO_MANY_JUMPS = -1, -2, -3


class Marks(NamedTuple):
    """One number of each for each member. All start at 0."""

    stopped: Value
    """1 once the member has stopped."""
    steps: Value
    """How many steps it has run for, with a fraction for the one in which it stopped."""
    remaining: Value
    """The rest of the step, if a jump may come in it, or else 0. A negative number says what was wrong with a rate."""
    chance: Value
    """The uniform number that decides on that jump."""
    witness: Value
    """A randomly weighted sum of all that its stops and jumps were decided by.

    A gradient of the paths leaves out how those decisions change. It is unbiased if and only if this has none.
    """

    @property
    def running(self) -> Value:
        return self.stopped.eq(0)

    @property
    def pending(self) -> Value:
        return self.remaining > 0

    @property
    def fault(self) -> Value:
        """Between steps: what was wrong with its rate, or 0. Jumps are left pending only if there were too many."""
        return where(self.pending, TOO_MANY_JUMPS, self.remaining)


class Chances(NamedTuple):
    """One number of each for each member."""

    jump: Value
    """Uniform in (0, 1]."""
    crossing: Value
    """Exponential, with mean 1: it is above x with probability exp(-x)."""


def called_by_marks(sde: Equation) -> dict[str, int]:
    """The user's functions that are called here, each with its number of arguments after t and y."""
    calls = {"rate": 0, "size": 1} if sde.jumps else {}
    if sde.stops:
        calls |= {"stop": 0, "g" if "g" in sde.provides else "f_and_g": 0}
    return calls


def close_step(
    sde: Equation, s: Step, y0: Value, y1: Value, marks: Marks, u: Chances, kept: Value
) -> tuple[Value, Marks]:
    """After the scheme's step from y0 to y1: stop those who crossed on the way, and see who else may jump.

    In a side step, `kept` is false. Its output is not to show a stop that the whole step may not make, so a member
    that crosses in it keeps the state from before.
    """
    if sde.stops:
        y1, marks = _stop_on_the_way(sde, s, y0, y1, marks, u.crossing, kept)
    if sde.jumps:
        marks = marks._replace(remaining=marks.fault)
        marks = _watch_for_jump(sde, s, y1, marks, marks.running & marks.remaining.eq(0), s.dt, u.jump)
    return y1, marks


def _stop_on_the_way(
    sde: Equation, s: Step, y0: Value, y1: Value, marks: Marks, u: Value, kept: Value
) -> tuple[Value, Marks]:
    """Within a step, the stopping function c is a Brownian bridge with variance v = |g^T grad c|^2 a unit of time.

    From c0 > 0 to c1 > 0, it touches zero with probability exp(-2 c0 c1 / (v dt)) (Gobet, 2000). A member that stops
    is put at the mean of the state's bridge, given that c is 0 at a fraction c0 / (c0 + |c1|) of the step.
    """
    (c0,) = sde.call("stop", s.t, y0)
    (c1,) = sde.call("stop", s.t1, y1)
    g, slope = sde.g(s.t, y0), stop_slope(sde, s.t, y0)
    loadings = _transposed(sde, g, slope)
    variance = total(loadings * loadings, y0)
    touched = u * (s.dt * 0.5) * variance > c0 * c1
    crossed = marks.running & ((c0 <= 0) | (c1 <= 0) | touched)

    # Members that do not cross get harmless numbers here, which keeps NaN out of their gradients.
    timed = crossed & (c0 > 0)
    before, after = where(timed & (c0 < math.inf), c0, 1), where(timed, c1, 1)
    fraction = where(timed, before / (before + abs(after)), 0)
    gap = fraction * (after + abs(after))  # c on the straight line, which is 0 if the step ended beyond the boundary
    shift = sde.prod(g, loadings) * (gap / where(variance > 0, variance, 1))
    hit = sde.settled(s.t1, y0 + (y1 - y0) * fraction - shift)

    decided_by_chance = marks.running
    if not sde.jumps:  # with no noise either, the stop is an ODE's event, which has a gradient
        whole_g = g if sde.matrix else g + slope * 0  # a diagonal g may lack the members' axis
        decided_by_chance = decided_by_chance & (total(abs(whole_g), y0) > 0)
    y = where(marks.running & ~crossed, y1, where(timed & kept, hit, y0))
    return y, marks._replace(
        stopped=where(crossed, 1, marks.stopped),
        steps=where(marks.running, marks.steps + where(crossed, fraction, 1), marks.steps),
        witness=marks.witness + where(decided_by_chance, _witnessed(sde, c1, y1) * u, 0),
    )


def _witnessed(sde: Equation, decider: Value, y: Value) -> Value:
    """If a decider's derivative may hide its dependence on the state, every component of that counts as deciding."""
    return decider + total(y * y + y, y) if sde.decided_unseen else decider


def _transposed(sde: Equation, g: Value, slope: Value) -> Value:
    """g^T slope: how far each Wiener process moves c."""
    if sde.matrix:
        return vecmat(slope, g)
    return total(g * slope, slope) if sde.scalar else g * slope


def _watch_for_jump(sde: Equation, s: Step, y: Value, marks: Marks, active: Value, time_left: Value, u: Value) -> Marks:
    """A jump comes with probability 1 - exp(-rate * time), which is below rate * time. That rules most members out.

    The other `active` ones are left pending for `jump` to decide, and so are those whose rate is wrong.
    """
    (rate,) = sde.call("rate", s.at(0.5), y)
    ruled_out = (rate >= 0) & (u >= rate * time_left)
    return marks._replace(
        remaining=where(active & ~ruled_out, time_left, marks.remaining),
        chance=u,
        witness=marks.witness + where(active, _witnessed(sde, rate, y) * u, 0),
    )


def _fault(s: Step, y: Value, rate: Value, zero: Value) -> Value:
    """What is wrong with a rate, or `zero`. Where the state itself is lost, that is reported as for any solve."""
    fault = where(rate.ne(rate) & (total(abs(y), y) < math.inf), NAN_RATE, zero)
    fault = where(rate < 0, NEGATIVE_RATE, fault)
    return where(rate * s.dt > MOST_EXPECTED_JUMPS, TOO_MANY_JUMPS, fault)


def jump(sde: Equation, s: Step, y: Value, marks: Marks, z: Value, u: Chances, kept: Value) -> tuple[Value, Marks]:
    """The next jump, with the normals z, of each pending member whose wait for it ends within the step.

    The wait is exponential, at the rate of the present state, so a rate that jumps change is followed exactly.
    A member that a jump stops stays where it lands.
    """
    pending = marks.pending
    rate = detached(sde.call("rate", s.at(0.5), y)[0])
    fault = _fault(s, y, rate, 0 * marks.remaining)
    hazard = -log1p(-marks.chance)
    due = pending & fault.eq(0) & (hazard < rate * marks.remaining)
    time_left = detached(where(due, marks.remaining - hazard / rate, 0))
    marks = marks._replace(remaining=where(pending, fault, marks.remaining))

    landed = sde.settled(s.t1, y + sde.call("size", s.at(0.5), y, z)[0])
    if sde.stops:
        (c,) = sde.call("stop", s.t1, landed)
        crossed = due & (c <= 0)
        landed = where(crossed & ~kept, y, landed)
        marks = marks._replace(
            stopped=where(crossed, 1, marks.stopped),
            steps=marks.steps - where(crossed, time_left / s.dt, 0),
            witness=marks.witness + where(due, c * u.crossing, 0),
        )
    y = where(due, landed, y)
    return y, _watch_for_jump(sde, s, y, marks, due & marks.running, time_left, u.jump)
