"""What a recording of one call holds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNTAPED = -1
"""In place of a call's number, for an operation that leaves the traced values as they are."""

_SHAPED_LIKE_FIRST = {"zeros_like", "ones_like", "empty_like", "full_like"}
_SHAPED_LIKE_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Ref(NamedTuple):
    """An argument: a traced "value", a "tensor" that is constant, one that is "timed", or a "number".

    Or else a literal "slice" or "index", or an "object" that no kernel can take. A tensor's key is its number, its
    shape, which of its axes are repeats, and its dtype.
    """

    kind: str
    key: Any


class Call(NamedTuple):
    """One operation on traced values. Its `results`, each a shape and a dtype, are numbered on from earlier values.

    A call with no results reads a value into Python. `outcome` is what it read, if that was True or False.
    Autograd does not follow a `detached` call. One with no `func` says how a tensor came about unseen. A result that a
    mask selected has the shape (-1,).
    """

    name: str
    args: tuple
    kwargs: tuple
    results: tuple[tuple[torch.Size, torch.dtype], ...]
    func: Any = None
    outcome: bool | None = None
    detached: bool = False


@dataclass(frozen=True, eq=False)
class Tape:
    """A function's calls, which is all that a kernel's code depends on. Its arguments are the first values."""

    arguments: tuple[torch.Size, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Ref, ...]


interned_tape = functools.lru_cache(512)(Tape)
"""Equal tapes are one object, so that a repeated call hashes its tape once."""


class Operation(NamedTuple):
    """An operation as it ran, on the real objects. `call` is its place on the tape, or None if it is not traced."""

    func: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    call: int | None


@dataclass
class Recording:
    """One call of a function. `tensors` and `numbers` are the values that its tape refers to.

    `obstacles` say why the tape does not stand for other calls, each in words that complete "because ...".
    """

    tape: Tape
    tensors: list[Tensor]
    numbers: list[float]
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    operations: list[Operation]
    outside: list[Tensor]  # the tensors that it used and did not make
    obstacles: list[str]
    places: list[str] = field(default_factory=list)  # each call's file and line, if they were asked for


def refs(x: Any, kind: str) -> list[Ref]:
    """The references of one kind among some encoded arguments."""
    if isinstance(x, Ref):
        return [x] if x.kind == kind else refs(x.key, kind) if x.kind == "slice" else []
    return [ref for item in x for ref in refs(item, kind)] if isinstance(x, tuple) else []


def replaced(x: Any, replace: Any) -> Any:
    """Encoded arguments, with each reference passed through `replace`."""
    if isinstance(x, Ref):
        return Ref("slice", replaced(x.key, replace)) if x.kind == "slice" else replace(x)
    return tuple([replaced(item, replace) for item in x]) if type(x) is tuple else x


def used_values(call: Call) -> list[int]:
    """The traced values whose contents a call uses, and not only their shape or dtype."""
    args = call.args
    if call.name in _SHAPED_LIKE_FIRST or call.name.startswith("new_"):
        args = args[1:]
    elif call.name in _SHAPED_LIKE_SECOND:
        args = args[:1]
    return [ref.key for ref in refs((args, call.kwargs), "value")]
