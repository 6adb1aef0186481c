"""A step function, cut at its calls into the user's code."""

from __future__ import annotations

import functools
from typing import NamedTuple

from sdekernels import CLOCK, Node, rewrite, slot

from . import Scheme
from .equation import Equation, Step


class Stage(NamedTuple):
    """Appends values: those of `nodes` if `name` is None, or else the results of that function on `nodes`."""

    name: str | None
    nodes: tuple[Node, ...]


class Plan:
    """Values are numbered in the order in which they appear, and value i is the slot ("x", i).

    The first are the state and then, unless it is `drawn` in place as the slots ("noise", k), the noise. `state`
    numbers the values that make up the new state.
    """

    def __init__(self, scheme: Scheme, equation: Equation, dtype: str, drawn: bool) -> None:
        self.dtype, self.count = dtype, 0
        self.stages: list[Stage] = []
        self._stored: dict[Node, Node] = {}
        state = self._fresh(scheme.states)
        parts = scheme.noise_parts(equation)
        normals = [slot("noise", k, dtype) for k in range(parts)] if drawn else self._fresh(parts)
        step = Step([slot("clock", j, dtype) for j in range(len(CLOCK))], normals)
        call = functools.cache(self._call)
        results = scheme.step(equation.on(call, lambda g, v: call("matvec", g, v)[0]), step, *state)
        self.state = [self._value(node).attr[1] for node in results]

    def _fresh(self, count: int) -> list[Node]:
        self.count += count
        return [slot("x", i, self.dtype) for i in range(self.count - count, self.count)]

    def _value(self, node: Node) -> Node:
        """The slot of a state-shaped expression, which a kernel computes if no earlier one has."""
        (reduced,) = rewrite([node], dict(self._stored))
        if reduced.op != "slot":
            self.stages.append(Stage(None, (reduced,)))
            self._stored[node] = reduced = self._fresh(1)[0]
        return reduced

    def _call(self, name: str, first: Node, second: Node, *rest: Node) -> list[Node]:
        self.stages.append(Stage(name, (first, second if name == "matvec" else self._value(second), *rest)))
        return self._fresh(2 if "_and_" in name or name == "g_dg" else 1)


@functools.cache
def called_functions(scheme: Scheme, equation: Equation) -> dict[str, int]:
    """The user's functions that a step calls, each with its number of arguments after t and y."""
    stages = Plan(scheme, equation, "f32", True).stages
    return dict(sorted((name, len(nodes) - 2) for name, nodes in stages if name and name != "matvec"))
