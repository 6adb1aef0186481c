"""The fused step: pointwise arithmetic on fields, with the noise drawn in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.derivatives import named, vjp
from ..ir.evaluate import evaluator
from ..ir.graph import Node, bind, const, slot, slots, widen
from ..ir.program import Program
from ..runtime import backends
from ..runtime.verify import agree, trusted
from .events import Event, Events
from .layout import FieldTile, Keys, Runs, split_field
from .walk import normals


class Place:
    """What the steps of one stretch of a solve share. `shape` is the state's, with members first."""

    def __init__(self, backend: str, keys: Keys, events: Events, shape: torch.Size) -> None:
        self.backend, self.keys, self.events, self.shape = backend, keys, events, shape
        self.members, self.size = shape[0], shape.numel() // shape[0]
        self.runs, self.tiles, layout = split_field(self.members, self.size, backends.module(backend).lanes("f32"))
        self.arguments = {**layout, **keys.arguments, **events.arguments}
        self.empty = backends.allocator(shape, events.clock.dtype, events.clock.device)


def _compact(x: torch.Tensor, shape: torch.Size) -> tuple[str, torch.Tensor]:
    """The least contiguous memory that holds an operand, and its kind for `FieldTile.load`."""
    if x.shape == shape and x.is_contiguous():
        return "full", x
    if x.numel() == 1:
        return "scalar", x
    x = x.expand(shape)
    across, *within = (stride != 0 and length > 1 for stride, length in zip(x.stride(), shape, strict=True))
    if not any(within):
        return ("member", x.as_strided(shape[:1], x.stride()[:1]).contiguous()) if across else ("scalar", x)
    return ("full", x.contiguous()) if across else ("shared", x[0].contiguous())


class Pointwise:
    """A kernel, differentiable to any order, for outputs built from slots of width one.

    Slot ("x", i) is operand i, ("clock", j) is a column of the event's clock and ("noise", k) is a standard normal.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs, self.dtype = list(outputs), outputs[0].dtype
        self.reads = sorted(node.attr[1] for node in slots(outputs, "x"))
        self._operand_names = [f"x{i}" for i in self.reads]
        self._output_names = [f"out{n}" for n in range(len(outputs))]
        self._work = 20 + 150 * len(slots(outputs, "noise"))
        self._kernels = backends.Kernels(self.build)
        self._pullback = functools.cache(self._differentiate)

    def build(self, backend: str, kinds: tuple[str, ...], keying: str, runs: Runs) -> Program:
        program, dtype = Program(backends.module(backend).lanes("f32"), narrow=False), self.dtype
        event = Event(program, program.integer("row"))
        kind = dict(zip(self.reads, kinds, strict=True))

        def tile_body(number: Node) -> None:
            tile = FieldTile(program, number, keying, runs)
            values = bind(
                self.outputs,
                x=lambda i, _: tile.load(f"x{i}", dtype, kind[i]),
                clock=lambda j, _: event.clock(dtype, j),
                noise=lambda k, _: tile.normals(event.step, event.stream + k, dtype),
            )
            program.let(*values)
            for n, value in enumerate(values):
                program.store_rows(f"out{n}", tile.rows, widen(value, runs.length))

        program.tiles(tile_body)
        return program

    def launch(self, place: Place, row: int, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`operands` are those in `reads`, in that order."""
        arguments = {"row": row, **place.arguments}
        kinds, results = [], []
        for name, operand in zip(self._operand_names, operands, strict=True):
            kind, arguments[name] = _compact(operand, place.shape)
            kinds.append(kind)
        for name in self._output_names:
            arguments[name] = result = place.empty()
            results.append(result)
        variant = place.backend, tuple(kinds), place.keys.keying, place.runs

        def run() -> list[torch.Tensor]:
            kernel = self._kernels(*variant)
            kernel(place.tiles, kernel.workers(place.tiles, self._work), arguments)
            return results

        if trusted((self, variant), "step", lambda: all(map(agree, run(), self.reference(place, row, operands)))):
            return run()
        return [result.copy_(x) for result, x in zip(results, self.reference(place, row, operands), strict=True)]

    def reference(self, place: Place, row: int, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`launch` in torch operations."""
        events = place.events

        def read(node: Node) -> torch.Tensor:
            name, k = node.attr
            if name != "noise":
                return operands[self.reads.index(k)] if name == "x" else events.clock[row, k]
            field = place.members, place.size, events.clock.dtype
            step = events.column("step")[row : row + 1]
            return normals(place.backend, place.keys, step, events.stream + k, *field).view(place.shape)

        return [x.to(events.clock.device).expand(place.shape) for x in evaluator(self.outputs)(read)]

    def __call__(self, place: Place, row: int, operands: Any) -> Sequence[torch.Tensor]:
        """`operands[i]` broadcasts to the state's shape, and has its dtype and device."""
        used = [operands[i] for i in self.reads]
        if torch.is_grad_enabled() and any([x.requires_grad for x in used]):  # noqa: C419 (a list is faster)
            return _Step.apply(self, place, row, *used)
        return self.launch(place, row, used)

    def _differentiate(self, needed: tuple[bool, ...]) -> tuple[Pointwise | None, list[int | None], list[int]]:
        """The backward kernel; which operand of it, or after those which output, is each gradient; what it saves.

        Its operands are those of this kernel, then one cotangent for each output.
        """
        first = self.reads[-1] + 1
        cotangents = [slot("x", first + n, self.dtype) for n in range(len(self.outputs))]
        leaves = vjp(self.outputs, cotangents, named("x")).leaves
        wanted = [leaves.get(slot("x", i, self.dtype), const(0, self.dtype)) for i in self.reads]
        computed = list(
            dict.fromkeys(x for x, need in zip(wanted, needed, strict=True) if need and x not in cotangents)
        )
        places = [*cotangents, *computed]
        kernel = Pointwise(computed) if computed else None
        sources = [first + places.index(x) if need else None for x, need in zip(wanted, needed, strict=True)]
        return kernel, sources, [i for i in self.reads if kernel and i in kernel.reads]


class _Step(torch.autograd.Function):
    """Saves only the operands that the backward kernel reads. The noise is drawn again."""

    @staticmethod
    def forward(ctx: Any, step: Pointwise, place: Place, row: int, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.step, ctx.place, ctx.row = step, place, row
        ctx.pullback = step._pullback(ctx.needs_input_grad[3:])
        ctx.save_for_backward(*(operands[step.reads.index(i)] for i in ctx.pullback[2]))
        return tuple(step.launch(place, row, operands))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel, sources, saved = ctx.pullback
        first = ctx.step.reads[-1] + 1
        values = dict(zip(saved, ctx.saved_tensors, strict=True)) | dict(enumerate(cotangents, first))
        if kernel and all(map(backends.is_plain, cotangents)):
            values |= dict(enumerate(kernel(ctx.place, ctx.row, values), first + len(cotangents)))
        elif kernel:
            results = kernel.reference(ctx.place, ctx.row, [values[i] for i in kernel.reads])
            values |= dict(enumerate(results, first + len(cotangents)))
        return None, None, None, *(None if source is None else values[source] for source in sources)
