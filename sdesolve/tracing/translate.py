"""Turns recorded calls into graph nodes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdekernels import Node, checked, mark, slot, surrogate, unmarked

from .rules import RULES
from .rules.composite import opened
from .rules.derivatives import UNTRACKED
from .rules.elementwise import trunc, truth
from .rules.indexing import Selected, on_wholes
from .rules.pooled import Pooled, guard, on_shares
from .symbols import Constant, Context, Signature, Symbol, Unfusable, coupled, operands
from .tape import Call, Ref, Tape, refs

_INTEGERS = torch.int32, torch.int64
_KEEP_WHOLE = {"add", "sub", "mul", "clamp", "searchsorted", "bucketize"}
"""Frequent operations whose integer results need no rounding."""


def _decode(x: Any, values: Sequence[Any], dtype: str) -> Any:
    if not isinstance(x, Ref):
        return tuple(_decode(item, values, dtype) for item in x) if isinstance(x, tuple) else x
    match x.kind:
        case "value":
            return values[x.key]
        case "tensor" | "timed":
            number, shape, repeated, kind = x.key
            return Constant(number, tuple(shape), repeated, kind, timed=x.kind == "timed")
        case "number":
            return slot("numbers", x.key, dtype)
        case "slice":
            return slice(*_decode(x.key, values, dtype))
    shape, kind, numbers = x.key
    return torch.tensor(numbers, dtype=kind, device="cpu").view(shape)


def _with_node(x: Any, change: Any) -> Any:
    """A value whose node has been passed through `change`."""
    if isinstance(x, Pooled):
        return replace(x, share=_with_node(x.share, change))
    if isinstance(x, Selected):
        return replace(x, whole=_with_node(x.whole, change))
    return replace(x, node=change(x.node))


def _as_dtype(context: Context, name: str, dtype: torch.dtype, node: Node) -> Node:
    """A rule's result, as torch stores it."""
    if dtype == torch.bool:
        return truth(node)
    if dtype in _INTEGERS:
        whole = surrogate(context.real(node), 0) if name in _KEEP_WHOLE or not node.real else trunc(node)
        context.check(abs(whole) < min(context.largest_integer, torch.iinfo(dtype).max))
        return whole
    if dtype != context.torch_dtype and (node.real or not dtype.is_floating_point):
        raise Unfusable(f"{name} gives {dtype}, which is not the state's dtype; convert it with .to(y.dtype)")
    return context.real(node)


def _translate_call(
    context: Context, name: str, call: Signature, args: tuple, kwargs: dict[str, Any], dtypes: Sequence[Any] = ()
) -> list[Any]:
    """One value for each tensor that a call returned. `dtypes` are those of its traced operands."""
    rule = None if isinstance(call.func, torch._ops.OpOverloadPacket) else RULES.get(name)
    kinds = set() if rule and rule.bare else {type(x) for x in operands((args, kwargs))}
    again = functools.partial(_translate_call, context, name, call, dtypes=dtypes)
    if Pooled in kinds:
        return on_shares(context, name, again, args, kwargs)
    if Selected in kinds:
        return on_wholes(context, name, again, args, kwargs)
    context.call = call
    if rule is None:
        try:
            return opened(context, _translate_call, args, kwargs, dtypes)
        except NotImplementedError:
            raise Unfusable(f"{name} has no fused form") from None
    results = rule.translate(context, *args, **kwargs)
    values = []
    for x, shape, dtype in zip(results if type(results) is list else [results], call.shapes, call.dtypes, strict=True):
        assert shape == (-1,) or x.shape == shape
        if isinstance(x, Pooled) and x.kind == "sum" and dtype != context.torch_dtype:
            raise coupled()
        values.append(_with_node(x, functools.partial(_as_dtype, context, name, dtype)))
    return values


def _run(context: Context, call: Call, values: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[Any]:
    args, kwargs = _decode((call.args, call.kwargs), values, context.dtype)
    if call.outcome is not None and call.name in ("bool", "item", "is_nonzero"):
        guard(context, args[0], call.outcome)
        return []
    if call.name in ("numpy", "array"):
        raise Unfusable("it goes through NumPy; use torch's functions")
    if call.name == "backward":
        raise Unfusable("it calls backward(); use torch.autograd.grad")
    if not call.results:
        raise Unfusable("it turns t or y into a Python value, or branches on one; use torch.where")
    signature = Signature(call.func, [tuple(shape) for shape, _ in call.results], [kind for _, kind in call.results])
    given = [dtypes[ref.key] for ref in refs((call.args, call.kwargs), "value")]
    results = _translate_call(context, call.name, signature, args, dict(kwargs), given)
    return [_with_node(x, lambda node: surrogate(node, 0) if call.detached and node.real else node) for x in results]


def _marks(tape: Tape) -> dict[int, str]:
    """The values that derivatives are taken by, and those that `requires_grad_` is called on."""
    marks: dict[int, str] = {}
    for call in tape.calls:
        if call.name == "requires_grad":
            marks |= {ref.key: UNTRACKED for ref in refs(call.args, "value") if ref.key not in marks}
        elif call.name in ("grad", "along"):
            marks |= {ref.key: "variable" for ref in refs(call.args[1:2], "value")}
    return marks


def _unknown(context: Context, shape: Sequence[int], dtype: torch.dtype) -> Symbol | None:
    """A stand-in for a result of a refused call, so that the calls after it can be looked at too."""
    axis = list(shape).index(context.members) if context.members > 1 and context.members in shape else None
    try:
        node = slot("unknown", 0, context.dtype, math.prod(context.own_shape(shape, axis)))
    except Unfusable:
        return None
    return Symbol(node.ne(0) if dtype == torch.bool else node, tuple(shape), axis)


def _values(context: Context, tape: Tape) -> list[Any]:
    """Every value of a tape. Raises `Unfusable`, with all its obstacles."""
    values: list[Any] = []
    dtypes: list[torch.dtype] = []
    obstacles, marks = [], _marks(tape)

    def add(x: Any, dtype: torch.dtype) -> None:
        name = marks.get(len(values)), len(values)
        values.append(_with_node(x, lambda node: mark(node, name)) if name[0] and x else x)
        dtypes.append(dtype)

    for n, shape in enumerate(tape.arguments):
        axis = 0 if shape and context.members > 1 else None
        node = slot(f"argument{n}", 0, context.dtype, math.prod(context.own_shape(shape, axis)))
        add(Symbol(node, tuple(shape), axis), context.torch_dtype)
    for place, call in enumerate(tape.calls):
        results = None
        try:
            if all(values[ref.key] for ref in refs((call.args, call.kwargs), "value")):
                results = _run(context, call, values, dtypes)
        except Unfusable as reason:
            obstacles.append((place, str(reason)))
        except Exception:  # arguments that the rule does not know; torch has just run them
            obstacles.append((place, f"this way of calling {call.name} has no fused form"))
        for n, (shape, dtype) in enumerate(call.results):
            add(results[n] if results else _unknown(context, shape, dtype), dtype)
    if obstacles:
        refusal = Unfusable(obstacles[0][1])
        refusal.obstacles = obstacles
        raise refusal
    return values


def translate(context: Context, tape: Tape, state: Sequence[int], plain: Sequence[bool]) -> list[Node]:
    """A function's outputs over the slots "argument0", "argument1", ..., one member's share of each, flattened.

    The outputs marked `plain` are broadcast to the state's shape. The rest have their members on axis 0 already.
    """
    context.checks = []
    axis = 0 if context.members > 1 else None
    outputs = []
    for output, like_state in zip(_decode(tape.outputs, _values(context, tape), context.dtype), plain, strict=True):
        if isinstance(output, Pooled | Selected):
            raise coupled()
        outputs.append(context.real(context.spread(output, state if like_state else output.shape, axis).node))
    if context.checks:
        passes = functools.reduce(operator.and_, dict.fromkeys(context.checks))
        outputs = [checked(output, passes) for output in outputs]
    return unmarked(outputs)


def laid_out(constant: Constant, axis: int | None, rows: Tensor, like: Tensor) -> Tensor:
    """A constant's values, stacked along a first axis, as (rows, width), or (rows, members, width) with an `axis`.

    `like` is the state.
    """
    if any(constant.repeated):  # the gradient goes to the first repeat, from where `expand` sums it
        rows = rows[(slice(None), *(slice(1) if skip else slice(None) for skip in constant.repeated))]
    if axis is None:
        return rows.to(like).reshape(len(rows), -1)
    members = len(like)
    return rows.to(like).unflatten(1 + axis, (members, -1)).movedim(1 + axis, 1).reshape(len(rows), members, -1)


def pack(context: Context, tensors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """The constants, laid out as the slots "shared" (flat) and "own" (members, width) expect. Gradients flow back."""
    packed = []
    for name in ("shared", "own"):
        pieces = []
        for constant, axis in context.inputs[name]:
            x = tensors[constant.number]
            if axis is None and x.dtype == like.dtype and x.device == like.device and not any(constant.repeated):
                pieces.append(x.reshape(-1))  # most are plain parameters, and each operation here slows every solve
            else:
                pieces.append(laid_out(constant, axis, x[None], like)[0])
        packed.append(torch.cat(pieces, -1) if pieces else like.new_empty(1))
    return packed[0], packed[1]
