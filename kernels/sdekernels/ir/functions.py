"""Mathematical functions: each one's definition in plain arithmetic, and its derivative.

A call into libm stops vectorisation and Triton's interpreter has no libdevice, so these are polynomials.
docs/fusion.md states their error bounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .graph import Node, Operand, apply, at_least, at_most, const, fma, where


@dataclass(frozen=True)
class Format:
    """The layout of a floating-point type, and how many Taylor terms reach its precision."""

    signed: str
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    trig_terms: int
    half_pi: tuple[float, float, float]  # three numbers of this type whose sum is pi / 2
    ln2: tuple[float, float]


_FORMATS = {
    "f32": Format(
        "i32", 23, 127, 6, 4, 4,
        (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
        (0.6931471824645996, -1.9046542121259336e-09),
    ),
    "f64": Format(
        "i64", 52, 1023, 12, 10, 8,
        (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
        (0.6931471805599453, 2.3190468138462996e-17),
    ),
}  # fmt: skip

# Minimax fits of f(x) / x as a ratio of polynomials in x^2, for float32.
_TANH = (
    (1.0, 0.133810251, 0.00349558756, 2.06090743e-05, 1.33546524e-08),
    (1.0, 0.467143407, 0.0258769799, 0.000328563395, 7.77655417e-07),
)
_ERF = (
    (1.12837914, 0.193545871, 0.0531018598, 0.00388338146, 0.000284567227, 1.98678201e-06),
    (1.0, 0.504858118, 0.115350341, 0.0152073246, 0.0011855812, 3.74202418e-05),
)
_ATAN = (1.0, 1.12905343, 0.286151427, 0.00889595143), (1.0, 1.46238664, 0.573616345, 0.0504580189)


def call(name: str, *args: Operand) -> Node:
    """A function of the table below, left whole until a back end needs its definition."""
    return apply(name, *args)


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    """The polynomial with these coefficients, lowest power first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def frexp(x: Node) -> tuple[Node, Node]:
    """(m, e) with x = m 2^e and m in [sqrt(1/2), sqrt(2)), for positive normal x."""
    form = _FORMATS[x.dtype]
    root_half = ((form.bias - 1) << form.mantissa) + int((math.sqrt(2) - 1) * 2**form.mantissa)
    shifted = x.view(form.signed) - root_half
    m = (shifted & ((1 << form.mantissa) - 1)) + root_half
    return m.view(x.dtype), (shifted >> form.mantissa).to("i32").to(x.dtype)


def _nearest(x: Node, scale: float) -> tuple[Node, Node]:
    """x * scale, rounded, as a float and as an integer. It goes by bits, since converting a NaN is undefined."""
    form = _FORMATS[x.dtype]
    magic = const(1.5 * 2**form.mantissa, x.dtype)
    shifted = fma(x, scale, magic)
    return shifted - magic, shifted.view(form.signed) - magic.view(form.signed)


def _odd_rational(x: Node, fit: tuple[Sequence[float], Sequence[float]]) -> Node:
    return x * horner(x * x, fit[0]) / horner(x * x, fit[1])


def _clip(x: Node, limit: float) -> Node:
    return at_least(at_most(x, limit), -limit)


def _odd(x: Node, of_magnitude: Node) -> Node:
    return where(x < 0, -of_magnitude, of_magnitude)


def _small_expm1(r: Node, fewer: int = 0) -> Node:
    terms = _FORMATS[r.dtype].exp_terms - fewer
    return fma(r * r, horner(r, [1 / math.factorial(k + 2) for k in range(terms)]), r)


def _exp_parts(x: Node, fewer: int = 0) -> tuple[Node, Node]:
    """(m, e) with exp(x) = m 2^e and m near 1. One term `fewer` in each series costs two bits."""
    n, exponent = _nearest(x, 1 / math.log(2))
    for part in _FORMATS[x.dtype].ln2[: 2 - fewer]:
        x = fma(n, -part, x)
    return _small_expm1(x, fewer) + 1, exponent


def _power_of_two(exponent: Node, dtype: str) -> Node:
    form = _FORMATS[dtype]
    return ((exponent + form.bias) << form.mantissa).view(dtype)


def _exp(x: Node) -> Node:
    form = _FORMATS[x.dtype]
    result, exponent = _exp_parts(_clip(x, (form.bias + form.mantissa + 2) * math.log(2)))
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # two factors, so that overflow and subnormals are right
        result = result * _power_of_two(part, x.dtype)
    return result


def clipped_exp(x: Node) -> Node:
    """exp of x clipped to [-80, 80]: neither it nor its reciprocal is subnormal, which would be slow. NaN stays."""
    result, exponent = _exp_parts(_clip(x, 80), fewer=1)
    return result * _power_of_two(exponent, x.dtype)


def _log(x: Node) -> Node:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    m, e = frexp(where(subnormal, x * 2.0**form.mantissa, x))
    e = where(subnormal, e - form.mantissa, e)
    s = (m - 1) / (m + 1)
    series = s * horner(s * s, [2 / (2 * k + 1) for k in range(form.log_terms + 1)])
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), fma(e, math.log(2), series), special)


def _log1p(x: Node) -> Node:
    u = x + 1
    return where(u.eq(1) | u.eq(math.inf), x, call("log", u) * (x / (u - 1)))


def _softplus(x: Node) -> Node:
    """max(x, 0) + log(1 + e) for e = exp(-|x|). That logarithm is 2 atanh(s), with s = e / (2 + e) at most a third."""
    e = call("exp", -abs(x))
    s, terms = e / (2 + e), 7 if x.dtype == "f32" else 16
    return fma(s, horner(s * s, [2 / (2 * k + 1) for k in range(terms)]), where(x > 0, x, 0))


def _wave(name: str, x: Node) -> Node:
    form = _FORMATS[x.dtype]
    n, quadrant = _nearest(x, 2 / math.pi)
    quadrant = quadrant + int(name == "cos")
    r = x
    for part in form.half_pi:
        r = fma(n, -part, r)
    u = r * r
    sin, cos = ([(-1) ** k / math.factorial(2 * k + odd) for k in range(1, form.trig_terms + 1)] for odd in (1, 0))
    value = where((quadrant & 1).eq(0), fma(r * u, horner(u, sin), r), fma(u, horner(u, cos), 1))
    # Three terms of pi reduce the argument exactly only so far. Beyond that a rarely taken branch calls libm.
    return apply("far", x, where((quadrant & 2).eq(0), value, -value), attr=(name, 2.0 ** (form.mantissa * 2 // 3)))


def _tanh(x: Node) -> Node:
    if x.dtype == "f32":
        return _clip(_odd_rational(_clip(x, 9.1), _TANH), 1)
    e = call("expm1", at_most(abs(x), 20) * 2)
    return _odd(x, e / (e + 2))


def _erf(x: Node) -> Node:
    if x.dtype == "f32":
        return _clip(where(abs(x) > 4, x, _odd_rational(x, _ERF)), 1)
    # Near zero, Taylor's series. Further out, the trapezoidal rule on erfc(x) = 2x / pi exp(-x^2) times the integral of
    # exp(-s^2) / (s^2 + x^2) over s > 0, with a term for the integrand's pole (Chiarella and Reichel, 1968).
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18)]
    a, h = at_most(abs(x), 6), 0.5
    rule = sum((math.exp(-((k * h) ** 2)) / fma(a, a, (k * h) ** 2) for k in range(1, 12)), 0.5 / (a * a))
    erfc = a * (2 * h / math.pi) * call("exp", -(a * a)) * rule - 2 / (call("exp", a * (2 * math.pi / h)) - 1)
    return where(a < 1, x * horner(x * x, series), _odd(x, 1 - erfc))


def _atan(x: Node) -> Node:
    large = abs(x) > 1
    r = where(large, 1 / abs(x), abs(x))
    if x.dtype == "f32":
        angle = _odd_rational(r, _ATAN)
    else:
        half = r / (1 + sqrt(fma(r, r, 1)))  # the tangent of half the angle
        angle = half * horner(half * half, [2 * (-1) ** k / (2 * k + 1) for k in range(20)])
    return _odd(x, where(large, math.pi / 2 - angle, angle))


def _atan2(y: Node, x: Node) -> Node:
    signed = _FORMATS[x.dtype].signed
    ratio = where(abs(y).eq(abs(x)), x.ne(0).to(x.dtype), abs(y) / abs(x))
    angle = call("atan", ratio)
    angle = where(x.view(signed) < 0, math.pi - angle, angle)
    return where(y.view(signed) < 0, -angle, angle)


def _cosh(x: Node) -> Node:
    half = call("exp", abs(x) * 0.5)  # exp(x) would overflow before cosh(x) does
    return half * 0.5 * half + 0.5 / (half * half)


def _sinh(x: Node) -> Node:
    return call("tanh", x) * call("cosh", x)


def _inverse_hyperbolic(x: Node, excess: Node) -> Node:
    """log(1 + excess), which for a huge x is log(2 x)."""
    return where(x > 1e9, call("log", x) + math.log(2), call("log1p", excess))


def _asinh(x: Node) -> Node:
    return _odd(x, _inverse_hyperbolic(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))))


def _acosh(x: Node) -> Node:
    return _inverse_hyperbolic(x, x - 1 + sqrt(x - 1) * sqrt(x + 1))


def _pow(a: Node, b: Node) -> Node:
    magnitude = where(b.eq(0) | abs(a).eq(1) & (b.eq(b) | a.eq(1)), 1, call("exp", b * call("log", abs(a))))
    whole = apply("floor", b).eq(b)
    odd = whole & apply("floor", b * 0.5).ne(b * 0.5)
    negative = a.view(_FORMATS[a.dtype].signed) < 0
    return where((a < 0) & (a > -math.inf) & ~whole, math.nan, where(negative & odd, -magnitude, magnitude))


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def _one_minus_square(x: Node) -> Node:
    return (1 - x) * (1 + x)


@dataclass(frozen=True)
class Function:
    """`slopes(y, *x)` gives the partial derivatives at the arguments x, where the value is y."""

    define: Callable[..., Node]
    slopes: Callable[..., Sequence[Node]]


FUNCTIONS = {
    "exp": Function(_exp, lambda y, x: [y]),
    "expm1": Function(lambda x: where(abs(x) < 0.34, _small_expm1(x), call("exp", x) - 1), lambda y, x: [y + 1]),
    "log": Function(_log, lambda y, x: [1 / x]),
    "log1p": Function(_log1p, lambda y, x: [1 / (1 + x)]),
    "sigmoid": Function(lambda x: 1 / (1 + call("exp", -x)), lambda y, x: [y * (1 - y)]),
    "softplus": Function(_softplus, lambda y, x: [-call("expm1", -y)]),  # so that a tape need not keep x too
    "erf": Function(_erf, lambda y, x: [call("exp", -(x * x)) * (2 / math.sqrt(math.pi))]),
    "sin": Function(functools.partial(_wave, "sin"), lambda y, x: [call("cos", x)]),
    "cos": Function(functools.partial(_wave, "cos"), lambda y, x: [-call("sin", x)]),
    "tan": Function(lambda x: call("sin", x) / call("cos", x), lambda y, x: [fma(y, y, 1)]),
    "asin": Function(
        lambda x: call("atan2", x, sqrt(_one_minus_square(x))), lambda y, x: [1 / sqrt(_one_minus_square(x))]
    ),
    "acos": Function(
        lambda x: call("atan2", sqrt(_one_minus_square(x)), x), lambda y, x: [-1 / sqrt(_one_minus_square(x))]
    ),
    "atan": Function(_atan, lambda y, x: [1 / fma(x, x, 1)]),
    "atan2": Function(_atan2, lambda y, a, b: [b / (a * a + b * b), -a / (a * a + b * b)]),
    "sinh": Function(_sinh, lambda y, x: [call("cosh", x)]),
    "cosh": Function(_cosh, lambda y, x: [call("sinh", x)]),
    "tanh": Function(_tanh, lambda y, x: [fma(-y, y, 1)]),
    "asinh": Function(_asinh, lambda y, x: [1 / sqrt(fma(x, x, 1))]),
    "acosh": Function(_acosh, lambda y, x: [1 / sqrt(-_one_minus_square(x))]),
    "atanh": Function(
        lambda x: _odd(x, call("log1p", abs(x) * 2 / (1 - abs(x))) * 0.5), lambda y, x: [1 / _one_minus_square(x)]
    ),
    "pow": Function(
        _pow,
        lambda y, a, b: [
            where(b.eq(0), 0, b * call("pow", a, b - 1)),
            where(a.eq(0) & (b >= 0), 0, y * call("log", a)),
        ],
    ),
}
