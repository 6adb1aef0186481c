"""The lines of a Triton function as they are written, with each expression named once."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

TYPES = {
    "bool": "tl.int1",
    "i32": "tl.int32",
    "u32": "tl.uint32",
    "i64": "tl.int64",
    "u64": "tl.uint64",
    "f32": "tl.float32",
    "f64": "tl.float64",
}


@dataclass
class _Scope:
    """The body of the function, of a loop or of a branch. `known` holds what it and the scopes around it have named."""

    known: ChainMap[Any, Any]
    is_loop: bool
    lines: list[str] = field(default_factory=list)


class Source:
    """A scope's lines join its parent's only when it closes, so that lines can still be put ahead of an open loop."""

    def __init__(self) -> None:
        self._scopes = [_Scope(ChainMap(), is_loop=False)]
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    @property
    def known(self) -> ChainMap[Any, Any]:
        return self._scopes[-1].known

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def variable(self, expression: str) -> str:
        """A name of its own, which may be assigned again."""
        name = self.name()
        self.lines.append(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """The name of an expression, which is printed unless it is in scope."""
        if expression not in self.known:
            self.known[expression] = self.variable(expression)
        return self.known[expression]

    def split(self, expression: str) -> tuple[str, str]:
        """The names of the two halves of a last axis of length two."""
        pair = self.let(f"tl.split({expression})")
        return f"{pair}[0]", f"{pair}[1]"

    def constant(self, value: float, dtype: str) -> str:
        number = f"float({str(value)!r})" if dtype[0] == "f" else value  # Python has no literal for infinity or NaN
        return self.let(f"tl.full((), {number}, {TYPES[dtype]})")

    @contextlib.contextmanager
    def scope(self, header: str, is_loop: bool) -> Iterator[None]:
        self._scopes.append(_Scope(self.known.new_child(), is_loop))
        yield
        body = self._scopes.pop().lines or ["pass"]
        self.lines.extend([header, *(f"    {line}" for line in body)])

    def claim(self, resource: str, user: Hashable, amount: int, limit: int) -> bool:
        """Whether `user` may hold an amount of a resource through the innermost loop: first come, first served."""
        with self.before_loop():
            claims = self.known.get(("claims", resource), {}) | {user: amount}
            granted = sum(claims.values()) <= limit
            if granted:
                self.known["claims", resource] = claims
        return granted

    @contextlib.contextmanager
    def before_loop(self) -> Iterator[None]:
        """Write ahead of the innermost open loop, if there is one."""
        scopes = self._scopes
        depth = max((n for n, scope in enumerate(scopes) if scope.is_loop), default=len(scopes))
        self._scopes = scopes[:depth]
        yield
        self._scopes = scopes
