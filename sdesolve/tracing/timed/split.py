"""Parts a tape into the calls that are hoisted out of the kernel, all on t alone, and the calls that stay."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..rules import RULES
from ..tape import Call, Ref, Tape, interned_tape, replaced, used_values

PRODUCTS = {"linear", "matmul", "mm", "mv", "addmm", "bmm", "einsum", "gru_cell", "lstm_cell"}
_SMALL_TABLE = 1 << 12
"""Numbers in a tensor that a kernel may as well look into by itself."""


@dataclass(frozen=True, eq=False)
class Split:
    """`hoisted` and `reads` number calls. `first_values[n]` is the number of call n's first result."""

    tape: Tape
    hoisted: frozenset[int]
    reads: frozenset[int]  # the hoisted calls that give Python a value
    before_reads: frozenset[int]  # those, and the calls that they need
    first_values: tuple[int, ...]
    pays: bool  # whether a kernel could not make these calls, or would be slow at them

    @functools.cached_property
    def numbers(self) -> int:
        """How many the hoisted calls make at one time."""
        return sum(shape.numel() for n in self.hoisted for shape, _ in self.tape.calls[n].results)

    @functools.cached_property
    def crossing(self) -> dict[int, tuple[torch.Size, torch.dtype]]:
        """The values of hoisted calls that the rest uses, each with its shape and dtype."""
        described = {
            self.first_values[n] + k: result
            for n in self.hoisted
            for k, result in enumerate(self.tape.calls[n].results)
        }
        staying = [(call.args, call.kwargs) for n, call in enumerate(self.tape.calls) if n not in self.hoisted]
        found: list[Ref] = []
        replaced((tuple(staying), self.tape.outputs), found.append)
        return {ref.key: described[ref.key] for ref in found if ref.kind == "value" and ref.key in described}


def _with_ancestors(calls: set[int], parents: dict[int, list[int]]) -> frozenset[int]:
    """Calls come after those that they use, so one backward pass finds them all."""
    for n in reversed(parents):
        if n in calls:
            calls.update(parents[n])
    return frozenset(calls)


def _can_move(call: Call) -> bool:
    """Whether it is an operation that can be made again by itself."""
    selected = any(shape == (-1,) for shape, _ in call.results)
    return call.func is not None and call.name not in ("grad", "along") and not selected


def _is_costly(call: Call) -> bool:
    """A layer, which every member would repeat, or a look into a large tensor, which the kernel would have to hold."""
    tensors = [x for x in call.args if isinstance(x, Ref) and x.kind == "tensor"]
    return call.name in PRODUCTS or any(x.key[1].numel() > _SMALL_TABLE for x in tensors)


@functools.lru_cache(256)
def split(tape: Tape, dtype: torch.dtype) -> Split:
    """`dtype` is the state's. A result for each member is hoisted only if need be, since its table is large."""
    members = tape.arguments[1][0]
    made_by: list[int | None] = [None] * len(tape.arguments)
    on_time = [n == 0 for n in range(len(tape.arguments))]
    parents: dict[int, list[int]] = {}
    first_values = []
    needed, shared, reads = set(), set(), set()
    pays = False
    for n, call in enumerate(tape.calls):
        used = used_values(call)
        timed = all(on_time[value] for value in used) and _can_move(call)
        if timed:
            parents[n] = [parent for value in used if (parent := made_by[value]) is not None]
            kinds = [kind for parent in parents[n] for _, kind in tape.calls[parent].results]
            wide = any(kind.is_floating_point and kind != dtype for kind in (*kinds, *(x[1] for x in call.results)))
            looks_up = any(not kind.is_floating_point and kind != torch.bool for kind in kinds)
            for_all = all(members == 1 or shape[:1] != (members,) for shape, _ in call.results)
            if not call.results:
                reads.add(n)
            if not call.results or wide or call.name not in RULES:
                needed.add(n)
                pays = True
            elif used and (looks_up or for_all):
                shared.add(n)
                pays |= _is_costly(call)
        first_values.append(len(made_by))
        made_by += [n] * len(call.results)
        on_time += [timed] * len(call.results)
    hoisted = _with_ancestors(needed | shared, parents)
    return Split(tape, hoisted, frozenset(reads), _with_ancestors(set(reads), parents), tuple(first_values), pays)


@functools.lru_cache(256)
def remainder(parted: Split, tensors: int, timed: tuple[tuple[int, tuple[bool, ...]], ...]) -> Tape:
    """The tape without its hoisted calls.

    Their `crossing` values become timed tensors, numbered on from the recording's own `tensors`. `timed` gives tensors
    by their numbers, each with the axes along which it repeats itself. Any of the recording's own among them vary too.
    """
    tape, repeats = parted.tape, dict(timed)
    renamed = {Ref("value", n): Ref("value", n) for n in range(len(tape.arguments))}
    for number, (value, (shape, dtype)) in enumerate(parted.crossing.items(), tensors):
        repeated = repeats.get(number, (False,) * len(shape))
        renamed[Ref("value", value)] = Ref("timed", (number, shape, repeated, dtype))

    def rename(ref: Ref) -> Ref:
        if ref.kind == "tensor" and ref.key[0] in repeats:
            number, shape, _, dtype = ref.key
            return Ref("timed", (number, shape, repeats[number], dtype))
        return renamed[ref] if ref.kind == "value" else ref

    calls = []
    count = len(tape.arguments)
    for n, call in enumerate(tape.calls):
        if n not in parted.hoisted:
            calls.append(call._replace(args=replaced(call.args, rename), kwargs=replaced(call.kwargs, rename)))
            for k in range(len(call.results)):
                renamed[Ref("value", parted.first_values[n] + k)] = Ref("value", count)
                count += 1
    return interned_tape(tape.arguments, tuple(calls), replaced(tape.outputs, rename))
