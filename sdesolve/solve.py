"""The public solvers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sdekernels import table

from .checks import Times, check_memory
from .equations.logqp import divergences
from .integrate.driver import Solve
from .integrate.request import Request
from .noise.seeds import Seed
from .tiers import Explanation

_SAVE_CHUNK = 1 << 22
"""State numbers held at a time while `save` reduces them."""


def _outputs(solve: Solve, chunks: Iterable[Any], totals: list[Tensor]) -> Iterator[tuple[Tensor, Any]]:
    """Each time and its state, or what `save` makes of it. The running divergences are added to `totals`."""
    save, index = solve.request.save, 0
    for chunk in chunks:
        ys, total = solve.finish([chunk], index)
        totals += [] if total is None else [total.clone()]
        for y in ys:
            t = table(solve.ts[index], solve.problem.t0.dtype, y.device)
            yield t, save(t, y) if save else y
            index += 1


def _run(request: Request, low_memory: bool) -> Any:
    if torch.compiler.is_compiling():  # the solve is compiled already, and its driver is not for tracing
        return torch.compiler.disable(_run)(request, low_memory)
    solve, y0 = Solve(request, low_memory), request.y0
    if request.save is None:
        advice = "Ask for fewer times, or reduce each with save=, or iterate with sdesolve.trajectory."
        check_memory((len(solve.ts), *y0.shape), y0.dtype, y0.device, advice)
        ys, total = solve.finish(list(solve.chunks(len(solve.ts))), 0)
    else:
        totals: list[Tensor] = []
        outputs = _outputs(solve, solve.chunks(max(1, _SAVE_CHUNK // max(1, y0.numel()))), totals)
        saved = [tree_map(lambda x: torch.as_tensor(x).clone(), x) for _, x in outputs]  # a view would keep its chunk
        ys, total = tree_map(lambda *values: torch.stack(values), *saved), torch.cat(totals) if totals else None
    results: list[Any] = [ys] if total is None else [ys, divergences(total).to(y0.dtype)]
    results += [solve.solver_state()] if request.extra else []
    return tuple(results) if results[1:] else ys


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    dt: float = 1e-3,
    adaptive: bool | str = False,
    rtol: float = 1e-5,
    atol: float = 1e-4,
    dt_min: float = 1e-5,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    *,
    seed: Seed = None,
    first_member: int = 0,
    backend: str = "auto",
    tier: str | None = None,
    save: Callable[[Tensor, Tensor], Any] | None = None,
    on_nonfinite: str = "warn",
    progress: bool = False,
) -> Any:
    """Solve dy = f(t, y) dt + g(t, y) dW from `y0` at `ts[0]`. Returns the states at `ts`: shape (T, *y0.shape).

    Gradients reach `y0` and every tensor that f and g use.

    Args:
        sde: An `SDE`, or any object with `f`, `g`, `noise_type` and `sde_type`, as torchsde takes.
        y0: The initial state, of any shape. Axis 0 is the member.
        ts: Rising or falling output times, (T,), or (T, members) for times of each member's own.
        bm: A Brownian object to take the noise from, in place of `seed`.
        method: The scheme. By default "srk" where it is right, or else "euler", and "midpoint" for Stratonovich.
        dt: The step, or the first step if `adaptive`. With fixed steps, no output depends on the others.
        adaptive: True keeps every member within `rtol` and `atol` by one step size, and "member" by one for each.
        rtol, atol, dt_min: The tolerances and the smallest step of an adaptive solve.
        options: {"grad_free": True} makes Milstein's scheme use differences of g.
        names: Other names for the SDE's methods, such as {"drift": "mu"}.
        logqp: Also return the KL divergence from the SDE with drift `sde.h` over each interval: (T - 1, members).
        extra: Also return a state that a later solve resumes from, as its `extra_solver_state`.
        seed: An integer, one for each member, or None to draw one from torch's generator.
        first_member: The number of this batch's first member. A member's noise depends on its number, not its batch.
        backend: "auto", "torch", "numba" or "triton". A named one runs or raises.
        tier: "trajectory" or "step" insists on that kind of kernel. `explain` says what is chosen otherwise.
        save: A function of (t, y) whose results (tensors, or tuples or dicts of them) are returned in place of states.
        on_nonfinite: "warn", "raise" or "ignore", if the solution holds NaN or infinity.
        progress: Show a progress bar.
    """
    return _run(Request(**locals()), low_memory=False)


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Times,
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: float = 1e-3,
    adaptive: bool | str = False,
    adjoint_adaptive: bool = False,
    rtol: float = 1e-5,
    adjoint_rtol: float = 1e-5,
    atol: float = 1e-4,
    adjoint_atol: float = 1e-4,
    dt_min: float = 1e-5,
    options: Mapping[str, Any] | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    **keywords: Any,
) -> Any:
    """`sdeint`, with the same exact gradients, in memory that grows with the root of the number of steps.

    The backward pass runs each stretch of steps again from a checkpoint. There is no adjoint SDE, so the `adjoint_*`
    arguments, which are here for torchsde's programs, have no effect. `keywords` are those of `sdeint`.
    """
    shared = bm, method, dt, adaptive, rtol, atol, dt_min, options, names, logqp, extra, extra_solver_state
    return _run(Request(sde, y0, ts, *shared, **keywords), low_memory=True)


def trajectory(sde: Any, y0: Tensor, ts: Times, *args: Any, **keywords: Any) -> Iterator[tuple[Tensor, Any]]:
    """Solve as `sdeint` does, yielding each (t, y) as it is reached. A change to the SDE in between takes effect."""
    request = Request(sde, y0, ts, *args, **keywords)
    if request.extra or request.logqp:
        raise ValueError("trajectory yields only states. For extra or logqp, use sdeint.")
    solve = Solve(request)

    def chunks() -> Iterator[Any]:
        yield solve.state[:1]
        steps = solve.chunks(1, initial=False)
        for _ in solve.ts[1:]:
            solve.refresh()
            yield next(steps)
        next(steps, None)

    return _outputs(solve, chunks(), [])


def explain(sde: Any, y0: Tensor, ts: Times, *args: Any, **keywords: Any) -> Explanation:
    """How `sdeint` would run with these arguments: the tier, the back end, the scheme and why."""
    request = Request(sde, y0, ts, *args, **keywords)
    unseeded = request.seed is None and request.bm is None  # asking must not move torch's generator
    return Solve(dataclasses.replace(request, seed=0) if unseeded else request).explanation
