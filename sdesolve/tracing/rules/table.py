"""The table of operations that can be fused."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple


class Rule(NamedTuple):
    """`translate(context, *args, **kwargs)` has the torch function's signature and returns symbols.

    Floats reach it as run-time nodes, and so do the integers at the places (positions or keywords) in `numbers`.
    A number at a `literal` place that `special` accepts stays a Python number, and shapes the kernel.
    A `pointwise` rule treats every element alike. A `bare` one also takes `Pooled` and `Selected` operands as they are.
    """

    translate: Callable[..., Any]
    numbers: Collection[int | str] | Literal[True] = ()
    literal: Collection[int | str] = ()
    special: Callable[[float], bool] = lambda number: True
    pointwise: bool = False
    bare: bool = False


RULES: dict[str, Rule] = {}


def rule(names: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a translation under each of some names, which are torch's without their underscores."""

    def register(translate: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(translate, **options)))
        return translate

    return register
