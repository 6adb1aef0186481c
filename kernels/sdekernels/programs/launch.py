"""Launches a `Trajectory`'s kernels on tensors, under autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.evaluate import evaluator
from ..ir.graph import Node
from ..runtime import backends
from ..runtime.verify import agree, require, verified
from .events import Events
from .layout import Keys
from .trajectory import Trajectory, Variant
from .walk import normals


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


def solve(trajectory: Trajectory, run: Run, state: Tensor, shared: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """The last state (members, width) and the outputs (outputs, members, visible). All inputs are contiguous."""
    given = run.given()
    if torch.is_grad_enabled():
        if any(part.requires_grad for part in given):
            return reference(trajectory, run, state, shared, own)
        if state.requires_grad or shared.requires_grad or own.requires_grad:
            return _Solve.apply(trajectory, run, state, shared, own, given)
    return _forward(trajectory, run, state, shared, own, given, None)


def reference(trajectory: Trajectory, run: Run, state: Tensor, shared: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """`solve` in torch operations, for the derivatives that the backward kernel does not give."""
    evaluate = evaluator([trajectory.step])
    inputs = {"numbers": run.numbers, "shared": shared, "own": own}

    def read(node: Node) -> Tensor:
        name, offset = node.attr
        return inputs[name][..., offset : offset + node.width]

    outputs, noise = [state] * run.initial, run.given()
    for clock, index in zip(run.events.clock, run.events.index, strict=True):
        _, output, given, kept = index.tolist()
        for k, width in enumerate(trajectory.noise):
            drawn = (run.backend, run.keys, index[:1], run.events.stream + k, len(state), width, state.dtype)
            inputs[f"noise{k}"] = noise[k][given] if given >= 0 else normals(*drawn)[0]
        inputs |= {"state": state, "clock": clock}
        (result,) = evaluate(read)
        state = result if kept else state
        outputs += [result] * (output >= 0)
    return state, (torch.stack(outputs) if outputs else state[None][:0])[..., : trajectory.visible]


def _arguments(run: Run, members: int, shared: Tensor, own: Tensor, given: Sequence[Tensor]) -> dict[str, Any]:
    arguments: dict[str, Any] = {"members": members, "count": run.events.clock.shape[0], "stretch": run.stretch}
    arguments |= {f"given{k}": part for k, part in enumerate(given)}
    inputs = {"numbers": run.numbers, "shared": shared, "own": own}
    return {**arguments, **inputs, **run.keys.arguments, **run.events.arguments}


def _forward(
    trajectory: Trajectory,
    run: Run,
    state: Tensor,
    shared: Tensor,
    own: Tensor,
    given: Sequence[Tensor],
    checkpoints: Tensor | None,
) -> tuple[Tensor, Tensor]:
    members = state.shape[0]
    last = backends.empty(state.shape, state.dtype, state.device)
    out = backends.empty((run.outputs, members, trajectory.visible), state.dtype, state.device)
    if run.initial:
        out[0] = state[:, : trajectory.visible]
    kernel = trajectory.kernels(run.backend, run.variant)
    tiles = -(-members // kernel.lanes)
    arguments = _arguments(run, members, shared, own, given)
    arguments |= {"state": state, "last": last, "out": out, "keep": int(checkpoints is not None)}
    arguments["checkpoints"] = last if checkpoints is None else checkpoints
    kernel(tiles, kernel.workers(tiles, arguments["count"] * trajectory.work), arguments)
    return last, out


def gradient_inputs(shared: bool, own: bool) -> tuple[str, ...]:
    """Names a backward kernel by the parameters whose gradients it computes."""
    return ("shared",) * shared + ("own",) * own


def _backward(
    trajectory: Trajectory, run: Run, saved: Sequence[Tensor], cotangents: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    (state, shared, own, checkpoints), (d_last, d_out) = saved, cotangents
    gradients = gradient_inputs(*needed[1:])
    kernel = trajectory.kernels(run.backend, run.variant, gradients)
    members, lanes = state.shape[0], kernel.lanes
    tiles, planes = -(-members // lanes), -(-shared.numel() // lanes) * needed[1]
    tape = run.stretch * trajectory.adjoint(gradients).tape * lanes
    arguments = _arguments(run, members, shared, own, run.given())
    memory = tape * state.itemsize + planes * lanes * 16
    workers = kernel.workers(tiles, 4 * arguments["count"] * trajectory.work, memory)
    d_state, d_own = torch.empty_like(state), torch.empty_like(own)
    d_shared = state.new_zeros((workers, planes * lanes), dtype=torch.float64)
    arguments |= {"checkpoints": checkpoints, "d_last": d_last.contiguous(), "d_out": d_out.contiguous()}
    arguments |= {"d_state": d_state, "d_own": d_own, "d_shared": d_shared, "sum_planes": planes}
    arguments["partial"] = state.new_zeros(d_shared.shape)
    arguments["tape"] = backends.empty((workers, tape), state.dtype, state.device)
    kernel(tiles, workers, arguments)
    if run.initial:
        d_state[:, : trajectory.visible] += d_out[0]
    summed = d_shared.sum(0)[: shared.numel()].to(state.dtype) if needed[1] else None
    return [d_state, summed, d_own if needed[2] else None]


def _verify_backward(trajectory: Trajectory, run: Run, saved: Sequence[Tensor], needed: Sequence[bool]) -> None:
    """Compare the gradient of the first event with autograd's."""
    index = run.events.index[:1].clone()
    index[:, 1] = 0
    first = run._replace(events=Events(run.events.clock[:1], index, run.events.stream), outputs=1, initial=False)
    state = saved[0]
    uneven = torch.arange(state.numel(), device=state.device).view(state.shape) % 7 + 1  # a plain sum may be conserved
    cotangents = torch.zeros_like(state), uneven[None, :, : trajectory.visible].to(state.dtype)
    found = _backward(trajectory, first, saved, cotangents, needed)
    expected = _by_torch(trajectory, first, saved[:3], cotangents, needed)
    scale = float(uneven.sum()) ** 0.5 * (1 + float(state.detach().nan_to_num(0, 0, 0).abs().max()))
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if a is not None and b is not None]
    require(all(agree(a.where(b.isfinite(), b), b, scale=scale) for a, b in pairs), "backward")


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, trajectory: Trajectory, run: Run, state: Tensor, shared: Tensor, own: Tensor, given: Any
    ) -> Any:
        count = -(-run.events.clock.shape[0] // run.stretch)
        checkpoints = backends.empty((count, *state.shape), state.dtype, state.device)
        ctx.trajectory, ctx.run = trajectory, run
        ctx.save_for_backward(state, shared, own, checkpoints)
        return _forward(trajectory, run, state, shared, own, given, checkpoints)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        trajectory, run, needed, saved = ctx.trajectory, ctx.run, ctx.needs_input_grad[2:5], ctx.saved_tensors
        if torch.is_grad_enabled() or not all(map(backends.is_plain, cotangents)):  # a second derivative, or vmap
            return None, None, *_by_torch(trajectory, run, saved[:3], cotangents, needed), None
        kernel = trajectory.kernels(run.backend, run.variant, gradient_inputs(*needed[1:]))
        if kernel not in verified:
            _verify_backward(trajectory, run, saved, needed)
            verified.add(kernel)
        return None, None, *_backward(trajectory, run, saved, cotangents, needed), None


def _by_torch(
    trajectory: Trajectory, run: Run, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) for x in inputs]  # one input may be computed from another: these are partial derivatives
        pairs: list[Any] = [
            pair for pair in zip(reference(trajectory, run, *inputs), cotangents, strict=True) if pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(inputs)
    if not higher and all(
        map(backends.is_plain, cotangents)
    ):  # given cotangents, autograd takes a second to import SymPy
        with torch.enable_grad():
            pairs = [((output * cotangent).sum(), None) for output, cotangent in pairs]
    outputs, cotangents = zip(*pairs, strict=True)
    wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=higher, allow_unused=True))
    return [next(found) if need else None for need in needed]
