"""The noise of side steps: Brownian motion inside a step, as a function of the step's number and the time alone.

This is Levy's construction. The step is halved again and again, each interval has normals of its own for its midpoint,
and the path at any time is a weighted sum over the intervals that hold it. So no output depends on the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

BITS = 12
"""Halving stops at intervals 2^-12 as long as their distance from the step's start.

There one draw gives each time its exact law. Two times in one such interval share that draw, which puts their
covariance out by less than 2^-14 of their variance.
"""

_ROOT12 = 12**0.5
_WHOLE = np.array([[1, 0], [0.5, 1 / _ROOT12]])
"""(W, I) at the end of a step, from its increment and space-time area at unit variance."""


class Terms(NamedTuple):
    """Term i adds `weights[i]` times the normals of interval `nodes[i]` to the sum numbered `owners[i]`.

    The terms of a sum are consecutive. Node 0 stands for what the whole step drew.
    """

    owners: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray


def _matrices(rows: list[list[np.ndarray | float]]) -> np.ndarray:
    flat = np.broadcast_arrays(*(entry for row in rows for entry in row))
    return np.stack(flat, -1).reshape(-1, len(rows), len(rows[0]))


def _from_ends(p: np.ndarray, length: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """The weights of an interval's two ends in the path's mean at a fraction p of it.

    In terms of (W, I), with I the time integral of W, the path is Markov and that mean is a cubic Hermite spline.
    """
    q = 1 - p
    if parts == 1:
        return q[:, None, None], p[:, None, None]
    slope, bend = 6 * p * q / length, length * p * q
    return (
        _matrices([[q * (q - 2 * p), -slope], [bend * q, q * q * (1 + 2 * p)]]),
        _matrices([[p * (p - 2 * q), slope], [-bend * p, p * p * (1 + 2 * q)]]),
    )


def _spread(p: np.ndarray, length: np.ndarray, parts: int) -> np.ndarray:
    """A root of the covariance about that mean."""
    q = 1 - p
    variance = length * p * q
    if parts == 1:
        return np.sqrt(variance)[:, None, None]
    cubes = p**3 + q**3
    scale = np.sqrt(variance**3 / cubes)
    return _matrices([[np.sqrt(variance * cubes), 0.0], [scale * (q - p) / 2, scale / _ROOT12]])


def _from_midpoint(p: np.ndarray, length: np.ndarray, parts: int) -> np.ndarray:
    """The weights, at a fraction p of an interval, of the normals that place its midpoint."""
    in_second_half = p >= 0.5
    from_start, from_end = _from_ends(2 * p - in_second_half, length / 2, parts)
    midpoint = np.where(in_second_half[:, None, None], from_start, from_end)
    return midpoint @ _spread(np.array([0.5]), length, parts)


def _to_unit(h: np.ndarray) -> np.ndarray:
    """From (W, I) over a time h to the increment and the space-time area, each at unit variance."""
    return _matrices([[h**-0.5, 0.0], [-_ROOT12 / 2 * h**-0.5, _ROOT12 * h**-1.5]])


def bridge_terms(fractions: np.ndarray, parts: int) -> Terms:
    """The increment (and, for two parts, the space-time area) over `fractions` of a step, at unit variance."""
    mantissas, exponents = np.frexp(fractions)
    fractions = np.ldexp(np.rint(mantissas * 2.0**40), exponents - 40)  # nearly dyadic times are reached early too
    deepest = BITS + 1 - np.frexp(fractions)[1]

    # A time has a term for the whole step, at level -1, and one for each interval that holds it strictly inside.
    owners, levels = np.nonzero(np.arange(-1, deepest.max() + 1) <= deepest[:, None])
    levels = levels - 1
    inside, index = np.modf(np.ldexp(fractions[owners], levels))
    owners, levels, inside, index = (x[inside > 0] for x in (owners, levels, inside, index))
    lengths = 0.5**levels
    whole = levels < 0
    last = levels == deepest[owners]

    weights = _from_midpoint(inside, lengths, parts)
    weights[whole] = _from_ends(fractions, np.ones(1), parts)[1] @ _WHOLE[:parts, :parts]
    weights[last] = _spread(inside[last], lengths[last], parts)
    nodes = np.where(whole, 0, 1 + (levels << (BITS + 1)) + index.astype(np.int64))
    return Terms(owners, nodes, _to_unit(fractions)[owners, :parts, :parts] @ weights)
