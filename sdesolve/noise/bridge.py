"""The noise of side steps: Brownian motion inside a step, given what the whole step drew."""

from __future__ import annotations

import numpy as np

_ROOT12 = 12**0.5


def _matrices(rows: list[list[np.ndarray | float]]) -> np.ndarray:
    flat = np.broadcast_arrays(*(entry for row in rows for entry in row))
    return np.stack(flat, -1).reshape(-1, len(rows), len(rows[0]))


def bridge_weights(earlier: np.ndarray, fraction: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, B and C, each (n, parts, parts), with x = A x' + B z + C n.

    x is the increment W (and, for two parts, the space-time area H) over the first `fraction` of a step, x' that over
    the first `earlier` of it, and z that over the whole step, each scaled to unit variance. n is fresh noise.
    """
    s, u = earlier, fraction
    a, b = u - s, 1 - u  # the stretch from the earlier output to this one, and what is left after it
    rest = np.maximum(a + b, 1e-300)
    p, q = a / rest, b / rest
    if parts == 1:
        weights = q * np.sqrt(s / u), p / np.sqrt(u), np.sqrt(a * q / u)
        return weights[0][:, None, None], weights[1][:, None, None], weights[2][:, None, None]
    # In terms of (W, I), with I the time integral of W, the path is Markov and its bridge is a cubic Hermite spline.
    before = _matrices([[q * (q - 2 * p), -6 * p * q / rest], [a * q * q, q * q * (1 + 2 * p)]])
    after = _matrices([[p * (p - 2 * q), 6 * p * q / rest], [-a * p * q, p * p * (1 + 2 * q)]])
    cubes = p**3 + q**3
    spread = np.sqrt(rest * p * q * cubes)
    shared = rest**2 * (p * q) ** 2 * (q - p) / 2 / np.maximum(spread, 1e-300)
    fresh = _matrices([[spread, 0.0], [shared, np.sqrt((rest * p * q) ** 3 / (12 * cubes))]])

    def from_unit(h: np.ndarray) -> np.ndarray:
        return _matrices([[h**0.5, 0.0], [h**1.5 / 2, h**1.5 / _ROOT12]])

    to_unit = _matrices([[u**-0.5, 0.0], [-_ROOT12 / 2 * u**-0.5, _ROOT12 * u**-1.5]])
    return to_unit @ before @ from_unit(s), to_unit @ after @ from_unit(np.ones_like(s)), to_unit @ fresh
