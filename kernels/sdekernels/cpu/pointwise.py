"""The LLVM instructions of each pointwise operation, on scalars or on vectors across the lanes."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.graph import BITS, Node
from .vectors import I64, Builder, Value, is_vector, scalar_type

_REAL = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "quotient": "udiv", "shl": "shl"}
_INTEGER |= {"and": "and_", "or": "or_", "xor": "xor"}
_INTRINSICS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def _type_like(b: Builder, x: Value, dtype: str) -> Value:
    return b.vector_type(dtype) if is_vector(x) else scalar_type(dtype)


def _shaped_like(b: Builder, x: Value, scalar: Value) -> Value:
    return b.splat(scalar) if is_vector(x) else scalar


def cast(b: Builder, x: Value, source: str, target: str) -> Value:
    kind = _type_like(b, x, target)
    grows, signed = BITS[target] > BITS[source], source[0] == "i"
    if source[0] == "f" and target[0] == "f":
        return b.fpext(x, kind) if grows else b.fptrunc(x, kind)
    if source[0] == "f":
        return b.fptosi(x, kind)
    if target[0] == "f":
        return b.sitofp(x, kind) if signed else b.uitofp(x, kind)
    if grows:
        return b.sext(x, kind) if signed else b.zext(x, kind)
    return b.trunc(x, kind)  # which leaves a value of the same size as it is


def _compare(b: Builder, op: str, dtype: str, x: Value, y: Value) -> Value:
    if dtype[0] == "f":
        compare = b.fcmp_unordered if op == "ne" else b.fcmp_ordered  # NaN differs from everything
    else:
        compare = b.icmp_signed if dtype[0] == "i" else b.icmp_unsigned
    return compare(_COMPARISONS[op], x, y)


def _far(b: Builder, node: Node, x: Value, near: Value) -> Value:
    """`near` where |x| is within the node's limit, or else libm's value, in a branch that is rarely taken."""
    name, limit = node.attr
    far = b.fcmp_ordered(">", b.intrinsic("fabs", x), _shaped_like(b, x, scalar_type(node.dtype)(limit)))
    result = b.local(x.type)
    b.store(near, result)
    with b.if_then(b.any(far), likely=False):
        if is_vector(x):
            with b.counted(b.lanes) as lane:
                exact = b.intrinsic(name, b.extract_element(x, lane))
                b.store(b.insert_element(b.load(result), exact, lane), result)
        else:
            b.store(b.intrinsic(name, x), result)
        b.store(b.select(far, b.load(result), near), result)
    return b.load(result)


def pointwise(b: Builder, node: Node, args: Sequence[Value]) -> Value:
    """One component of a node, from that component of its arguments."""
    op = node.op
    if op == "const":
        return scalar_type(node.dtype)(node.attr)
    if any(map(is_vector, args)):
        args = [b.splat(arg) for arg in args]
    x, source = args[0], node.args[0].dtype
    if op in _COMPARISONS:
        return _compare(b, op, source, *args)
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    if op in _REAL and node.real:
        return getattr(b, _REAL[op])(*args, flags=["contract"])
    if op in _INTEGER:
        return getattr(b, _INTEGER[op])(*args)
    match op:
        case "where":
            return b.select(*args)
        case "neg":
            return b.fneg(x) if node.real else b.neg(x)
        case "shr":
            return b.ashr(*args) if source[0] == "i" else b.lshr(*args)
        case "cast":
            return cast(b, x, source, node.dtype)
        case "bitcast":
            return b.bitcast(x, _type_like(b, x, node.dtype))
        case "mulhi":
            product = b.mul(*(cast(b, arg, "u32", "u64") for arg in args))
            return cast(b, b.lshr(product, _shaped_like(b, x, I64(32))), "u64", "u32")
    assert op == "far", op
    return _far(b, node, *args)
