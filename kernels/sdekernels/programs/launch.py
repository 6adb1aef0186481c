"""Launches a `Trajectory`'s kernels on tensors, under autograd.

`inputs` are the tensors that can have gradients, in this order: the state, "shared", "own", and the tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.evaluate import CheckFailed, evaluator
from ..ir.graph import Node, slots
from ..runtime import backends
from ..runtime.verify import agree, trusted
from .backward import PLANES_AT_ONCE
from .events import Events
from .jumps import MOST_JUMPS, jump_streams
from .layout import Keys
from .recurrence import Variant
from .trajectory import Trajectory
from .walk import chances, normals


class Run(NamedTuple):
    """One launch. `given()[k]` is (rows, members, width): the noise of the events that do not draw their own.

    The backward pass calls `given` again, so that the noise need not be kept.
    """

    backend: str
    variant: Variant
    keys: Keys
    events: Events
    outputs: int
    initial: bool  # output 0 is the initial state
    stretch: int  # events between checkpoints
    numbers: Tensor
    given: Callable[[], Sequence[Tensor]]
    rows: Tensor | None = None  # (events, tables) int64: the row of each table that each event reads


def solve(
    trajectory: Trajectory, run: Run, state: Tensor, shared: Tensor, own: Tensor, tables: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """The last state (members, width) and the outputs (outputs, members, visible). All inputs are contiguous.

    Raises `CheckFailed` if a member fails one of the step's checks.
    """
    given, inputs = run.given(), (state, shared, own, *tables)
    if torch.is_grad_enabled():
        if any(part.requires_grad for part in given):
            return reference(trajectory, run, inputs)
        if any(x.requires_grad for x in inputs):
            return _Solve.apply(trajectory, run, given, *inputs)
    return _forward(trajectory, run, inputs, given, None)


def reference(trajectory: Trajectory, run: Run, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`solve` in torch operations, for the derivatives that the backward kernel does not give."""
    evaluate = evaluator([trajectory.step])
    state, shared, own, *tables = inputs
    values = {"numbers": run.numbers, "shared": shared, "own": own}

    def read(node: Node) -> Tensor:
        name, offset = node.attr
        return values[name][..., offset : offset + node.width]

    def draw_chances(step: Tensor, stream: int) -> Tensor:
        return chances(run.backend, run.keys, step, events.stream + stream, len(state), state.dtype)[0]

    def after_jumps(step: Tensor, result: Tensor) -> Tensor:
        if (jump := trajectory.jump) is None:
            return result
        for number in range(MOST_JUMPS):
            values["state"] = result
            if not evaluator([jump.pending])(read)[0].any():
                break
            sizes, stream = jump_streams(number, jump.width)
            drawn = run.backend, run.keys, step, events.stream + sizes, len(state), jump.width, state.dtype
            values.update(sizes=normals(*drawn)[0], chances=draw_chances(step, stream))
            (result,) = evaluator([jump.step])(read)
        return result

    by_chance = bool(slots([trajectory.step], "chances"))
    events, noise = run.events, run.given()
    outputs = [state] if run.initial else []
    for n, (_, output, given, kept) in enumerate(events.index.tolist()):
        step = events.column("step")[n : n + 1]
        for k, width in enumerate(trajectory.noise):
            drawn = run.backend, run.keys, step, events.stream + k, len(state), width, state.dtype
            values[f"noise{k}"] = noise[k][given] if given >= 0 else normals(*drawn)[0]
        if run.rows is not None:
            for name, table, row in zip(trajectory.table_names, tables, run.rows[n].tolist(), strict=True):
                values[name] = table[row]
        values |= {"state": state, "clock": events.clock[n]}
        values["kept"] = events.column("kept")[n : n + 1].bool()
        if by_chance:
            values["chances"] = draw_chances(step, trajectory.chance_stream)
        (result,) = evaluate(read)
        result = after_jumps(step, result)
        if kept:
            state = result
        if output >= 0:
            outputs.append(result)
    stacked = torch.stack(outputs) if outputs else state[None][:0]
    return state, stacked[..., : trajectory.visible]


def _arguments(trajectory: Trajectory, run: Run, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> dict[str, Any]:
    """What the forward and the backward kernel both take."""
    state, shared, own, *tables = inputs
    arguments: dict[str, Any] = {"members": state.shape[0], "count": run.events.clock.shape[0], "stretch": run.stretch}
    arguments |= {"state": state, "numbers": run.numbers, "shared": shared, "own": own, "table_rows": run.rows}
    arguments |= {f"given{k}": part for k, part in enumerate(given)}
    arguments |= zip(trajectory.table_names, tables, strict=True)
    return arguments | run.keys.arguments | run.events.arguments


def _forward(
    trajectory: Trajectory, run: Run, inputs: Sequence[Tensor], given: Sequence[Tensor], checkpoints: Tensor | None
) -> tuple[Tensor, Tensor]:
    state = inputs[0]
    members = state.shape[0]
    last = backends.empty(state.shape, state.dtype, state.device)
    out = backends.empty((run.outputs, members, trajectory.visible), state.dtype, state.device)
    if run.initial:
        out[0] = state[:, : trajectory.visible]
    failed = None if trajectory.passes is None else state.new_empty(members)
    kernel = trajectory.kernels(run.backend, run.variant)
    tiles = -(-members // kernel.lanes)
    arguments = _arguments(trajectory, run, inputs, given)
    arguments |= {"last": last, "out": out, "failed": failed, "keep": int(checkpoints is not None)}
    arguments["checkpoints"] = last if checkpoints is None else checkpoints
    kernel(tiles, kernel.workers(tiles, arguments["count"] * trajectory.work), arguments)
    if failed is not None and failed.any():
        raise CheckFailed
    return last, out


def gradient_inputs(shared: bool, own: bool, *tables: bool) -> tuple[str, ...]:
    """Names a backward kernel by the inputs, beside the state, whose gradients it computes."""
    needed = {"shared": shared, "own": own} | {f"table{k}": need for k, need in enumerate(tables)}
    return tuple(name for name, need in needed.items() if need)


def _backward(
    trajectory: Trajectory,
    run: Run,
    inputs: Sequence[Tensor],
    checkpoints: Tensor,
    cotangents: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    state, shared, own, *tables = inputs
    d_last, d_out = cotangents
    gradients = gradient_inputs(*needed[1:])
    kernel = trajectory.kernels(run.backend, run.variant, gradients)
    tiles = -(-state.shape[0] // kernel.lanes)
    groups = -(-shared.numel() // (kernel.lanes * PLANES_AT_ONCE)) if "shared" in gradients else 0
    planes = groups * PLANES_AT_ONCE
    tape = run.stretch * trajectory.adjoint(run.variant, gradients).tape * kernel.lanes
    wanted = {name: table for name, table in zip(trajectory.table_names, tables, strict=True) if name in gradients}
    # Each worker sums the gradients of what members share in memory of its own.
    summed = [name for name in wanted if name not in trajectory.own_widths]
    memory = tape * state.itemsize + planes * kernel.lanes * 16 + sum(wanted[name].nbytes for name in summed)
    arguments = _arguments(trajectory, run, inputs, run.given())
    workers = kernel.workers(tiles, 4 * arguments["count"] * trajectory.work, memory)
    found = {"state": torch.empty_like(state), "own": torch.empty_like(own)}
    found["shared"] = state.new_zeros((workers, planes * kernel.lanes), dtype=torch.float64)
    for name, table in wanted.items():
        found[name] = table.new_zeros((workers, *table.shape) if name in summed else table.shape)
        arguments[f"{name}_size"] = table.numel()
    arguments |= {f"d_{name}": gradient for name, gradient in found.items()}
    arguments |= {"checkpoints": checkpoints, "d_last": d_last.contiguous(), "d_out": d_out.contiguous()}
    arguments |= {"partial": state.new_zeros(found["shared"].shape), "sum_planes": planes}
    arguments["tape"] = backends.empty((workers, tape), state.dtype, state.device)
    kernel(tiles, workers, arguments)
    if run.initial:
        found["state"][:, : trajectory.visible] += d_out[0]
    found["shared"] = found["shared"].sum(0)[: shared.numel()].to(state.dtype)
    found |= {name: found[name].sum(0) for name in summed}
    names = "state", "shared", "own", *trajectory.table_names
    return [found[name] if need else None for name, need in zip(names, needed, strict=True)]


def _backward_agrees(
    trajectory: Trajectory, run: Run, inputs: Sequence[Tensor], checkpoints: Tensor, needed: Sequence[bool]
) -> bool:
    """Compare the gradient of the first event with autograd's."""
    events = Events(run.events.clock[:1], run.events.index[:1].clone(), run.events.stream)
    events.column("output").zero_()
    first = run._replace(events=events, outputs=1, initial=False)
    state = inputs[0]
    uneven = torch.arange(state.numel(), device=state.device).view(state.shape) % 7 + 1  # a plain sum may be conserved
    cotangents = torch.zeros_like(state), uneven[None, :, : trajectory.visible].to(state.dtype)
    found = _backward(trajectory, first, inputs, checkpoints, cotangents, needed)
    expected = _by_torch(trajectory, first, inputs, cotangents, needed)
    scale = float(uneven.sum()) ** 0.5 * (1 + float(state.detach().nan_to_num(0, 0, 0).abs().max()))
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if a is not None and b is not None]
    return all(agree(a.where(b.isfinite(), b), b, scale=scale) for a, b in pairs)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trajectory: Trajectory, run: Run, given: Sequence[Tensor], *inputs: Tensor) -> Any:
        state = inputs[0]
        count = -(-run.events.clock.shape[0] // run.stretch)
        checkpoints = backends.empty((count, *state.shape), state.dtype, state.device)
        ctx.trajectory, ctx.run = trajectory, run
        ctx.save_for_backward(checkpoints, *inputs)
        return _forward(trajectory, run, inputs, given, checkpoints)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        trajectory, run, needed = ctx.trajectory, ctx.run, ctx.needs_input_grad[3:]
        checkpoints, *inputs = ctx.saved_tensors
        plain = not torch.is_grad_enabled() and all(map(backends.is_plain, cotangents))  # no second derivative or vmap
        key = trajectory, run.backend, run.variant, needed[1:]
        if plain and trusted(key, "backward", lambda: _backward_agrees(trajectory, run, inputs, checkpoints, needed)):
            return None, None, None, *_backward(trajectory, run, inputs, checkpoints, cotangents, needed)
        return None, None, None, *_by_torch(trajectory, run, inputs, cotangents, needed)


def _by_torch(
    trajectory: Trajectory, run: Run, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) for x in inputs]  # one input may be computed from another: these are partial derivatives
        results = reference(trajectory, run, inputs)
        pairs: list[Any] = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
        if not higher and all(map(backends.is_plain, cotangents)):
            # Given cotangents, autograd takes a second to import SymPy.
            pairs = [((output * cotangent).sum(), None) for output, cotangent in pairs]
    if not pairs:
        return [None] * len(inputs)
    outputs, cotangents = zip(*pairs, strict=True)
    wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=higher, allow_unused=True))
    return [next(found) if need else None for need in needed]
