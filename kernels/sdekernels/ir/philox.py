"""The noise: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) and a Box-Muller transform that uses all four words.

Stored results depend on this stream. Golden values in the tests pin it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .functions import frexp, horner
from .graph import Node, apply, concat, const, fma, gather, where

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

# Minimax fits: (log(1 + x) - x) / x^2 in x, and sin(pi x) / x and cos(pi x) in x^2 for |x| <= 1/2.
_LOG = -0.499999832, 0.333339316, -0.250025804, 0.199635334, -0.165518563, 0.148831942, -0.144263842, 0.0898033877
_SIN = 3.14159264, -5.16770968, 2.55006973, -0.598242126, 0.077560387
_COS = 0.999999953, -4.93479286, 4.05841191, -1.33188016, 0.219696799


def philox(counter: Sequence[Node], key: Node) -> list[Node]:
    """Four random words from four 32-bit counter words and a 64-bit key."""
    c0, c1, c2, c3 = (word.to("u32") for word in counter)
    k0, k1 = key.to("u32"), (key >> 32).to("u32")
    for _ in range(10):
        c0, c1, c2, c3 = (
            apply("mulhi", c2, _MULTIPLIERS[1]) ^ (c1 ^ k0),
            c2 * _MULTIPLIERS[1],
            apply("mulhi", c0, _MULTIPLIERS[0]) ^ (c3 ^ k1),
            c0 * _MULTIPLIERS[0],
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return [c0, c1, c2, c3]


def _uniform(word: Node) -> Node:
    """A float32 number in (0, 1], from 31 bits."""
    return fma((word >> 1).view("i32").to("f32"), 2.0**-31, 2.0**-32)


def _squared_radius(word: Node) -> Node:
    """-2 log u, for the word's uniform number u."""
    m, e = frexp(_uniform(word))
    x = m - 1
    series = [-2, *(-2 * c for c in _LOG)]  # its even and odd halves run side by side, which is a tenth faster
    return fma(e, -2 * math.log(2), x * fma(horner(x * x, series[1::2]), x, horner(x * x, series[::2])))


def _box_muller(radial: Node, angular: Node) -> list[Node]:
    """Two float32 normals. The radius comes from 31 bits and reaches 6.66."""
    # A GPU may take its one-instruction root, which is within an ulp.
    radius = apply("sqrt", _squared_radius(radial), attr="rough")
    turn = (angular << 1).view("i32").to("f32") * 2.0**-32  # half a circle; the top bit picks the half
    mirrored = where(angular.view("i32") < 0, -radius, radius)
    return [mirrored * horner(turn * turn, _COS), radius * (turn * horner(turn * turn, _SIN))]


def normals(key: Node, member: Node, step: Node, block: Node, stream: Node, width: int, dtype: str) -> Node:
    """`width` standard normals, four from each component of `block`. They are float32 numbers in every dtype."""
    words = philox([member, step, block, stream], key)
    values = [z.to(dtype) for z in _box_muller(*words[:2]) + _box_muller(*words[2:])]
    return gather(values, [k % 4 * block.width + k // 4 for k in range(width)])


def chances(key: Node, member: Node, step: Node, stream: Node, dtype: str) -> Node:
    """A uniform number in (0, 1] and an exponential one, from the words of a stream's third and fourth normal."""
    words = philox([member, step, const(0, "u32"), stream], key)
    return concat([_uniform(words[2]).to(dtype), (_squared_radius(words[3]) * 0.5).to(dtype)])
