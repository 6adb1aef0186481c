"""Element-wise operations. Each is a function of nodes, with torch's argument names, NaNs and subgradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from sdekernels import FUNCTIONS, Node, apply, at_most, call, fma, sqrt, surrogate, where

from ..symbols import Constant, Context, Symbol, Unfusable
from .table import rule


def _register(names: str, function: Callable[..., Node], logical: bool = False, **options: Any) -> None:
    """Tensors and run-time numbers reach `function` as nodes, of the state's dtype unless it is `logical`."""

    def translate(context: Context, *args: Any, **kwargs: Any) -> Symbol:
        given = dict(enumerate(args)) | kwargs
        if logical and list(context.call.dtypes) != [torch.bool]:
            raise Unfusable("bitwise operations on integers have no fused form")
        operands = {place: x for place, x in given.items() if isinstance(x, Symbol | Constant | Node)}

        def on_nodes(*nodes: Node) -> Node:
            values = given | dict(zip(operands, nodes if logical else map(context.real, nodes), strict=True))
            return function(*(values[n] for n in range(len(args))), **{key: values[key] for key in kwargs})

        return context.map(on_nodes, *operands.values())

    rule(names, numbers=True, pointwise=True, **options)(translate)


def truth(x: Node) -> Node:
    return x.ne(0) if x.real else x


def _sign(x: Node) -> Node:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _floor(x: Node) -> Node:
    return apply("floor", x)


def trunc(x: Node) -> Node:
    return where(x > 0, _floor(x), 0 - _floor(-x))


def _round(x: Node) -> Node:
    """Halves go to the even neighbour."""
    below = _floor(x)
    odd = _floor(below * 0.5).ne(below * 0.5)
    return where((x - below > 0.5) | ((x - below).eq(0.5) & odd), below + 1, below)


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    return where(x < 0, -magnitude, magnitude)


def _magnitude(x: Node) -> Node:
    """|x|, with a slope of one at zero."""
    return _with_sign_of(x, x)


def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    largest = torch.finfo(torch.float32 if x.dtype == "f32" else torch.float64).max
    bounded = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    bounded = where(x.eq(-math.inf), -largest if neginf is None else neginf, bounded)
    return where(x.ne(x), 0 if nan is None else nan, bounded)


def _extreme(a: Node, b: Node, first: Node) -> Node:
    """a where `first` holds or a is NaN, or else b. A tie shares the gradient."""
    value = where(first | a.ne(a), a, b)
    return surrogate(value, where(a.eq(b), (a + b) * 0.5, value))


def maximum(input: Node, other: Node) -> Node:
    return _extreme(input, other, input > other)


def minimum(input: Node, other: Node) -> Node:
    return _extreme(input, other, input < other)


def _hardtanh(x: Node, min_val: Any = -1, max_val: Any = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    smooth = call("softplus", x * beta) * (1 / beta)
    if x.dtype == "f32" and not isinstance(threshold, Node):  # 20 or more, from where float32 cannot tell it from x
        return smooth
    return where(x * beta > threshold, x, smooth)


def _elu(x: Node, alpha: Any = 1) -> Node:
    return where(x > 0, x, call("expm1", at_most(x, 0)) * alpha)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (call("erf", x * math.sqrt(0.5)) + 1)


def _logaddexp(a: Node, b: Node) -> Node:
    gap = where(a.eq(b), 0, -abs(a - b))
    return maximum(a, b) + call("log1p", call("exp", gap))


for _name in FUNCTIONS.keys() - {"pow", "softplus"}:
    _alias = {"sigmoid": "expit"}.get(_name, f"arc{_name[1:]}" if _name[0] == "a" else "")
    _register(f"{_name} {_alias}", lambda *x, name=_name: call(name, *x))

_ARITHMETIC: dict[str, Callable[..., Node]] = {
    "add": lambda x, other, *, alpha=1: x + other * alpha,
    "sub subtract": lambda x, other, *, alpha=1: x - other * alpha,
    "rsub": lambda x, other: other - x,
    "mul multiply": lambda x, other: x * other,
    "true_divide truediv": lambda x, other: x / other,
    "rdiv rtruediv": lambda x, other: other / x,
    "neg negative": operator.neg,
    "positive": lambda x: x,
    "abs absolute": abs,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: call("exp", x * math.log(2)),
    "log2": lambda x: call("log", x) * (1 / math.log(2)),
    "log10": lambda x: call("log", x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "ndtr": lambda x: (call("erf", x * math.sqrt(0.5)) + 1) * 0.5,
    "sign sgn": _sign,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc fix": trunc,
    "round": _round,
    "frac": lambda x: x - trunc(x),
    "addcmul": lambda x, a, b, *, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, *, value=1: x + a / b * value,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "maximum": maximum,
    "minimum": minimum,
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "eq": Node.eq,
    "ne not_equal": Node.ne,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "where": lambda condition, input, other: where(condition.ne(0), input, other),
    "if": lambda x, condition, other: where(condition.ne(0), x, other),
    "masked_fill": lambda x, mask, value: where(mask.ne(0), value, x),
    "detach data": lambda x: surrogate(x, 0),
    "relu": lambda x: where(x <= 0, 0, x),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: where(x > 0, x, call("expm1", at_most(x, 0) * (1 / alpha)) * alpha),
    "selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
    "gelu": _gelu,
    "silu": lambda x: x * call("sigmoid", x),
    "mish": lambda x: x * call("tanh", call("softplus", x)),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "nan_to_num": _nan_to_num,
    "log_sigmoid": lambda x: -call("softplus", -x),
}
_LOGICAL: dict[str, Callable[..., Node]] = {
    "and logical_and bitwise_and": lambda a, b: truth(a) & truth(b),
    "or logical_or bitwise_or": lambda a, b: truth(a) | truth(b),
    "xor logical_xor bitwise_xor": lambda a, b: truth(a) ^ truth(b),
    "invert logical_not bitwise_not": lambda a: ~truth(a),
}
for _table in (_ARITHMETIC, _LOGICAL):
    for _names, _function in _table.items():
        _register(_names, _function, _table is _LOGICAL)
_register("softplus", _softplus, literal=(2, "threshold"), special=lambda threshold: threshold >= 20)


def _plain_power(exponent: float) -> bool:
    return exponent in (0.5, -0.5) or (exponent in range(-8, 9) and exponent != 0)


@rule("pow", numbers=True, literal=(1, "exponent"), special=_plain_power, pointwise=True)
def _power(context: Context, x: Any, exponent: Any) -> Symbol:
    """Small whole powers and square roots are written out, as torch does. Other exponents are run-time inputs."""

    def written_out(base: Node) -> Node:
        base = context.real(base)
        result = sqrt(base) if abs(exponent) == 0.5 else math.prod([base] * int(abs(exponent) - 1), start=base)
        return result if exponent > 0 else 1 / result

    if isinstance(exponent, int | float):
        return context.map(written_out, x)
    if not context.call.dtypes[0].is_floating_point:
        raise Unfusable("this power of integers has no exact fused form; convert them to floats first")
    return context.map(lambda a, b: call("pow", context.real(a), context.real(b)), x, exponent)


rule("rpow", numbers=True, pointwise=True)(lambda context, x, base: _power(context, context.symbol(base), x))


def _floor_division(context: Context, a: Node, b: Node) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder, which has the sign of b and is exact."""
    quotient = _floor(a / b)
    context.check(~(abs(quotient) >= context.largest_integer) & (abs(b) < math.inf))
    beyond = fma(-quotient, b, a) * _sign(b) < 0  # a / b was rounded up to a whole number
    quotient = where(beyond, quotient - 1, quotient)
    return quotient, fma(-quotient, b, a)


def _divides(names: str, result: Callable[[Context, Node, Node], Node]) -> Callable[..., Symbol]:
    @rule(names, numbers=True, pointwise=True)
    def translate(context: Context, x: Any, other: Any) -> Symbol:
        return context.map(lambda a, b: result(context, context.real(a), context.real(b)), x, other)

    return translate


_floor_divide = _divides("floor_divide floordiv", lambda context, a, b: _floor_division(context, a, b)[0])
_divides("remainder mod", lambda context, a, b: _floor_division(context, a, b)[1])
_divides("fmod", lambda context, a, b: _with_sign_of(a, _floor_division(context, *map(_magnitude, (a, b)))[1]))


@rule("div divide", numbers=True, pointwise=True)
def _divide(context: Context, x: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode == "floor":
        return _floor_divide(context, x, other)
    ratio = context.map(lambda a, b: context.real(a) / context.real(b), x, other)
    return context.map(trunc, ratio) if rounding_mode else ratio


@rule("glu")
def _glu(context: Context, x: Symbol, dim: int = -1) -> Symbol:
    half = x.shape[dim] // 2
    return context.map(lambda a, b: a * call("sigmoid", b), x.narrow(dim, 0, half), x.narrow(dim, half, 2 * half))


@rule("prelu")
def _prelu(context: Context, x: Any, weight: Any) -> Symbol:
    slope = context.symbol(weight)
    for _ in x.shape[2:]:
        slope = slope.unsqueeze(-1)
    return context.map(lambda z, a: where(z > 0, z, z * a), x, slope)


@rule("to to_copy type type_as float double long int bool clone contiguous cpu cuda as_tensor alias", pointwise=True)
def _unchanged(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    """The translator converts each result to the dtype that it was recorded with, or refuses that dtype."""
    return context.guessed(x)


def _filled(context: Context, x: Any, fill_value: Any, **options: Any) -> Symbol:
    return context.map(lambda _, value: value, x, fill_value)


rule("full_like fill", numbers=(1, "fill_value"))(_filled)
rule("copy")(_filled)
rule("zeros_like empty_like zero")(lambda context, x, **options: _filled(context, x, 0))
rule("ones_like")(lambda context, x, **options: _filled(context, x, 1))
