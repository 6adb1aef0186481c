"""Turns recorded calls into graph nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdekernels import DTYPES, Node, slot, widen

from .rules import RULES
from .symbols import Constant, Context, Symbol, Unfusable, own_shape
from .tape import Call, Ref, Tape


def _decode(x: Any, values: Sequence[Symbol | None], dtype: str) -> Any:
    if not isinstance(x, Ref):
        return tuple(_decode(item, values, dtype) for item in x) if isinstance(x, tuple) else x
    match x.kind:
        case "value":
            if values[x.key] is None:
                raise Unfusable("it uses the position of a maximum or minimum")
            return values[x.key]
        case "tensor":
            return Constant(x.key[0], tuple(x.key[1]), *x.key[2:])
        case "number":
            return slot("numbers", x.key, dtype)
        case "slice":
            return slice(*_decode(x.key, values, dtype))
    return torch.tensor(x.key[2], dtype=x.key[1], device="cpu").view(x.key[0])


def _run(context: Context, call: Call, values: Sequence[Symbol | None]) -> list[Symbol | None]:
    context.results = [tuple(shape) for shape, _ in call.results]
    args, kwargs = _decode((call.args, call.kwargs), values, context.dtype)
    try:
        results = RULES[call.name].translate(context, *args, **dict(kwargs))
    except (TypeError, AttributeError, AssertionError) as error:  # arguments that the rule does not know
        raise Unfusable(f"this way of calling {call.name} has no fused form") from error
    symbols: list[Symbol | None] = []
    for x, (shape, dtype) in zip(results if isinstance(results, list) else [results], call.results, strict=True):
        if x is not None and x.shape != tuple(shape):
            raise Unfusable(f"this way of calling {call.name} has no fused form")
        if x is not None and dtype != torch.bool and DTYPES.get(dtype) != context.dtype:
            raise Unfusable(f"{call.name} gives {dtype}, which is not the state's dtype")
        if x is not None:
            node = context.real(x.node) if dtype != torch.bool else x.node.ne(0) if x.node.real else x.node
            x = Symbol(node, x.shape, x.axis)
        symbols.append(x)
    return symbols


def translate(context: Context, tape: Tape, state: Sequence[int], plain: Sequence[bool]) -> list[Node]:
    """A function's outputs over the slots "argument0", "argument1", ..., one member's share of each, flattened.

    The outputs marked `plain` are broadcast to the state's shape. The rest have their members on axis 0 already.
    """
    axis = 0 if context.members > 1 else None
    values: list[Symbol | None] = []
    for n, shape in enumerate(tape.arguments):
        own = axis if shape else None
        values.append(
            Symbol(slot(f"argument{n}", 0, context.dtype, math.prod(own_shape(shape, own))), tuple(shape), own)
        )
    for call in tape.calls:
        values += _run(context, call, values)
    outputs = []
    for output, like_state in zip(_decode(tape.outputs, values, context.dtype), plain, strict=True):
        full = state if like_state else output.shape
        outputs.append(widen(context.broadcast(output, full, axis), math.prod(own_shape(full, axis))))
    return outputs


def pack(context: Context, tensors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """The constants, laid out as the slots "shared" (flat) and "own" (members, width) expect. Gradients flow back."""
    packed = []
    for name, placed in context.inputs.items():
        pieces = []
        for constant, axis in placed:
            x = tensors[constant.number]
            if any(constant.repeated):
                x = _without_repeats(x, constant.repeated)
            if x.dtype != like.dtype or x.device != like.device:
                x = x.to(like)
            pieces.append(x.reshape(-1) if axis is None else x.movedim(axis, 0).reshape(context.members, -1))
        packed.append(torch.cat(pieces, int(name == "own")) if pieces else like.new_empty(1))
    return packed[0], packed[1]


def _without_repeats(x: Tensor, repeated: Sequence[bool]) -> Tensor:
    """One copy of an expanded tensor. Its gradient goes to the first repeat, from where `expand` sums it."""
    return x[tuple(slice(1) if skip else slice(None) for skip in repeated)]
