"""Pointwise operations on a GPU, and the float32 functions that are built on its own exp2, log2 and reciprocal.

Those three take one instruction each. PTX bounds their errors: 2 ulp for exp2, 1 ulp for the reciprocal, and for log2
2^-22, which is absolute between 1/2 and 2 and relative elsewhere. Where that would cost a function its relative
accuracy, a short polynomial takes over. The card's sine is not used, since its error is absolute near every zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ir.functions import horner
from ..ir.graph import Node, apply, fma, make, where
from .source import TYPES

NATIVE = ("exp", "log", "sin", "cos", "erf")
"""The functions that are Triton's, unless `on_the_card` has replaced them."""

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "quotient": "//",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {name: name for name in (*NATIVE, "fma", "abs", "sqrt", "floor", "where")}

# Triton's plain float32 forms are approximate, so that 6 / 3 may fall below 2, and its root flushes subnormals.
_ROUNDED = {"div": "div_rn", "sqrt": "sqrt_rn"}

# Each operation in PTX, with its registers, and in portable Triton for the interpreter and for other makers' cards.
_INSTRUCTIONS = {
    "exp2": ("ex2.approx.ftz.f32 $0, $1;", "=f,f", "tl.exp2({})"),
    "log2": ("lg2.approx.f32 $0, $1;", "=f,f", "tl.log2({})"),
    "reciprocal": ("rcp.approx.ftz.f32 $0, $1;", "=f,f", "1 / {}"),
    "rough_sqrt": ("sqrt.approx.ftz.f32 $0, $1;", "=f,f", "tl.sqrt({})"),
    "wide_product": ("mul.wide.u32 $0, $1, $2;", "=l,r,r", "{}.to(tl.uint64) * {}.to(tl.uint64)"),
}

# Minimax fits for |x| <= 0.4: (tanh(x) - x) / x^3 in x^2, and (log(1 + x) - x) / x^2 in x.
_NEAR = 0.4
_TANH = -0.333318823, 0.132776293, -0.0477942315
_LOG = -0.499996965, 0.333326806, -0.250257764, 0.200372597, -0.16097501, 0.136212492, -0.169620393, 0.156461519


def _logistic(x: Node, scale: float) -> Node:
    """1 / (1 + exp(scale x))"""
    return apply("reciprocal", apply("exp2", x * (scale / math.log(2))) + 1)


def _tanh(x: Node) -> Node:
    """1 - 2 / (1 + exp(2 x))"""
    near = fma(horner(x * x, _TANH) * (x * x), x, x)
    return where(abs(x) < _NEAR, near, fma(_logistic(x, 2), -2, 1))


def _log(x: Node, excess: Node) -> Node:
    """log(x), where `excess` is x - 1 without rounding."""
    near = fma(horner(excess, _LOG) * excess, excess, excess)
    return where(abs(excess) < _NEAR, near, apply("log2", x) * math.log(2))


def _softplus(x: Node) -> Node:
    """max(x, 0) + log(1 + exp(-|x|))"""
    small = apply("exp2", abs(x) * (-1 / math.log(2)))
    return where(x > 0, x, 0) + _log(small + 1, small)


_DEFINITIONS: dict[str, Callable[[Node], Node]] = {
    "sigmoid": lambda x: _logistic(x, -1),
    "tanh": _tanh,
    "softplus": _softplus,
    "log": lambda x: _log(x, x - 1),
    "log1p": lambda x: _log(x + 1, x),
}


def on_the_card(node: Node) -> Node:
    """A node in terms of the card's own instructions, if it has such a form."""
    if node.dtype == "u32" and node.op in ("mul", "mulhi"):  # Philox takes both halves of each product
        product = make("wide_product", node.args, None, "u64", node.width, node.varying)
        return (product >> 32 if node.op == "mulhi" else product).to("u32")
    if node.dtype != "f32":
        return node
    if node.op == "sqrt" and node.attr == "rough":
        return apply("rough_sqrt", *node.args)
    return _DEFINITIONS[node.op](*node.args) if node.op in _DEFINITIONS else node


def expression(node: Node, args: Sequence[str], ptx: bool) -> str:
    """A pointwise node in Triton, from the names of its arguments."""
    op = node.op
    if op in _INSTRUCTIONS:
        instruction, registers, portable = _INSTRUCTIONS[op]
        if not ptx:
            return portable.format(*args)
        operands = f"{registers!r}, [{', '.join(args)}], {TYPES[node.dtype]}"
        return f"tl.inline_asm_elementwise({instruction!r}, {operands}, is_pure=True, pack=1)"
    if op in _ROUNDED and node.dtype == "f32":
        return f"tl.{_ROUNDED[op]}({', '.join(args)})"
    if op in _COMPARISONS:
        # The interpreter broadcasts a bare scalar comparison as floats. The compiler drops the `where`.
        return f"tl.where({args[0]} {_COMPARISONS[op]} {args[1]}, True, False)"
    if op in _INFIX:
        return f"{args[0]} {_INFIX[op]} {args[1]}"
    if op == "neg":
        return f"{args[0]} * -1"  # Triton prints -x as 0 - x, which loses the sign of zero
    if op in ("cast", "bitcast"):
        return f"{args[0]}.to({TYPES[node.dtype]}, bitcast={op == 'bitcast'})"
    return f"tl.{_CALLS[op]}({', '.join(args)})"
