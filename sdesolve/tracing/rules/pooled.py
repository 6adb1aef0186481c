"""Values that span the batch, yet of which each member needs only its own share.

A total energy is only differentiated, a check of all members is only branched on, and under `vmap` a function sees
one member. Any other use of them couples the members.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sdekernels import slots

from ..symbols import Context, Symbol, Unfusable, converted, coupled, operands
from .table import rule

_LINEAR = {"add", "sub", "rsub", "neg", "sum", "mean", "squeeze", "unsqueeze", "view", "reshape", "clone", "to"}
_NEGATIONS = {"invert", "logical_not", "bitwise_not"}


@dataclass(frozen=True)
class Pooled:
    """The "sum", "all" or "any" over the members of `share`, or the `share` itself as a function sees it in "vmap".

    `share` has no member axis, though it differs between members.
    """

    kind: str
    share: Symbol

    @property
    def shape(self) -> tuple[int, ...]:
        return self.share.shape


def _kind_after(name: str, args: tuple, pooled: list[Pooled]) -> str:
    kind = pooled[0].kind
    if any(x.kind != kind for x in pooled):
        raise coupled()
    scales = len(pooled) == 1 and (name == "mul" or (name in ("div", "truediv") and args[0] is pooled[0]))
    if kind == "vmap" or (kind == "sum" and (name in _LINEAR or scales)) or (kind == name and kind != "sum"):
        return kind
    if kind != "sum" and name in _NEGATIONS:
        return "any" if kind == "all" else "all"
    raise coupled()


def on_shares(context: Context, name: str, run: Callable[..., list[Any]], args: tuple, kwargs: dict) -> list[Pooled]:
    """A call with pooled operands, as `run(args, kwargs)` on their shares.

    A term that all members add to a sum is counted once for each. That cannot show, since only gradients are taken.
    """
    given = list(operands((args, kwargs)))
    kind = _kind_after(name, args, [x for x in given if isinstance(x, Pooled)])
    if any(getattr(x, "axis", None) is not None for x in given) or (kind == "sum" and kwargs.get("rounding_mode")):
        raise coupled()
    guess, context.guess = context.guess, False
    try:
        results = run(*converted((args, kwargs), lambda x: x.share if isinstance(x, Pooled) else x))
    finally:
        context.guess = guess
    if not all(isinstance(x, Symbol) and x.axis is None for x in results):
        raise coupled()
    return [Pooled(kind, x) for x in results]


@rule("enter_vmap")
def _enter(context: Context, x: Any, dim: int) -> Pooled:
    if x.shape[dim] != context.members:
        raise Unfusable("vmap has a fused form only over the members")
    x = context.symbol(x, dim if context.members > 1 else None)
    return Pooled("vmap", Symbol(x.node, context.shape, None))


@rule("leave_vmap", bare=True)
def _leave(context: Context, x: Pooled, dim: int) -> Symbol:
    assert x.kind == "vmap"
    return replace(x.share, shape=context.shape, axis=dim if context.members > 1 else None)


def guard(context: Context, x: Any, outcome: bool) -> None:
    """`bool(x)` was `outcome`. The function's Python code followed it, so the kernel checks that it stays so."""
    if isinstance(x, Pooled) and x.kind != ("all" if outcome else "any"):
        raise Unfusable("it branches on a value of the whole batch; use torch.where")
    node = (x.share if isinstance(x, Pooled) else context.symbol(x)).node
    if slots([node], "argument0") and not slots([node], "argument1"):
        raise Unfusable("it branches on t; use torch.where")
    context.check(context.real(node).ne(0) if outcome else context.real(node).eq(0))
