"""The public solvers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import Times, check_memory, transformed
from .integrate.driver import advances
from .integrate.problem import Problem
from .integrate.request import Request
from .integrate.results import Results
from .integrate.sources import Source, source_for
from .integrate.tier import Tier
from .noise.seeds import Seed
from .tiers.choice import Explanation, choose, parameters_of
from .tiers.prepared import Memory
from .tracing.states import same_values

_SAVE_CHUNK = 1 << 22
"""State numbers held at a time while `save` reduces them."""

_MEMORY = Memory()


def _chooser(source: Source) -> Callable[[Problem], Tier]:
    return lambda problem: choose(problem, source)[0]


def _run(request: Request, low_memory: bool, memory: Memory = _MEMORY, tied: Sequence[Tensor] = ()) -> Any:
    """The `tied` tensors get a gradient even if it is zero."""
    if torch.compiler.is_dynamo_compiling():
        from .dynamo import needs_one_graph, traced_solve

        if needs_one_graph():
            return traced_solve(request, _run, low_memory, tied)
        return torch.compiler.disable(_run)(request, low_memory, memory, tied)  # the driver is not for tracing
    if torch.compiler.is_exporting():
        raise NotImplementedError("torch.export cannot hold a solve. Export the networks, and solve outside them.")
    if tied and not transformed(request.y0) and request.y0.is_floating_point():
        request.y0 = _Tied.apply(request.y0, *tied)
    entry = memory.entry(request)
    if entry is not None and (ys := memory.repeat(entry, request)) is not None:
        return ys
    problem, y0 = Problem(request), request.y0
    if request.save is None:
        most_outputs = len(problem.ts)
        advice = "Ask for fewer times, or reduce each with save=, or iterate with sdesolve.trajectory."
        check_memory((most_outputs, *y0.shape), y0.dtype, y0.device, advice)
    else:
        most_outputs = max(1, _SAVE_CHUNK // max(1, y0.numel()))
    source = source_for(problem)
    tier, _ = choose(problem, source, memory.keeper(entry, problem, source))
    low_memory = low_memory and torch.is_grad_enabled()
    return Results(problem).collect(advances(problem, source, lambda: tier, _chooser(source), most_outputs, low_memory))


class _Tied(torch.autograd.Function):
    """y0, with a gradient of zero for each parameter, as torchsde's adjoint gives those that f and g do not use."""

    @staticmethod
    def forward(ctx: Any, y0: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return y0.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        return cotangent, *map(torch.zeros_like, ctx.parameters)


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
    stop: Callable[[Tensor, Tensor], Any] | None = None,
    antithetic: bool = False,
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
            {"stages": n} fixes the stages of "skrock", which otherwise finds them.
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
        stop: A function of (t, y) with one number for each member, which stops and keeps its state where that first
            falls to 0. The result is then (states, when), with each member's time of stopping, or infinity.
        antithetic: Give members 2k and 2k + 1 opposite noise.
    """
    shared = bm, method, dt, adaptive, rtol, atol, dt_min, options, names, logqp, extra, extra_solver_state
    own = seed, first_member, backend, tier, save, on_nonfinite, progress, stop, antithetic
    return _run(Request(sde, y0, ts, *shared, *own), low_memory=False)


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

    The backward pass runs each stretch of steps again from a checkpoint, with the SDE as it was. There is no adjoint
    SDE, so the `adjoint_*` arguments are here for torchsde's programs: `adjoint_params` (by default the SDE's
    parameters) get a gradient even if it is zero, and the others have no effect. `keywords` are those of `sdeint`.
    """
    shared = bm, method, dt, adaptive, rtol, atol, dt_min, options, names, logqp, extra, extra_solver_state
    request = Request(sde, y0, ts, *shared, **keywords)
    tied = []
    if torch.is_grad_enabled():
        tied = [x for x in (parameters_of(sde) if adjoint_params is None else adjoint_params) if x.requires_grad]
    return _run(request, low_memory=True, tied=tied)


def compile(sde: Any, y0: Tensor, ts: Times, **keywords: Any) -> Callable[..., Any]:
    """A solve that is prepared now, for an inner loop: `solve(y0, seed=None, first_member=0)` gives what `sdeint` does.

    `keywords` are those of `sdeint`. Tensors stay live: the SDE's may be updated or replaced, and get their gradients.
    Its Python numbers are fixed, as under `jax.jit`: after changing one, compile again.
    """
    memory = Memory(fixed=True)

    def request_for(y0: Tensor, overrides: Mapping[str, Any]) -> Request:
        request = Request(sde, y0, ts, **{**keywords, **overrides})
        request.repeated = True
        return request

    def solve(y0: Tensor, **overrides: Any) -> Any:
        return _run(request_for(y0, overrides), False, memory)

    if torch.compiler.is_compiling():  # the compiled graph keeps its own preparation
        return solve
    ts = ts.clone() if isinstance(ts, Tensor) else copy.copy(ts)
    with torch.enable_grad():  # which serves both modes
        request = _without_drawing(request_for(y0, {}))
        entry, problem = memory.entry(request), Problem(request)
        source = source_for(problem)
        choose(problem, source, memory.keeper(entry, problem, source))
    return solve


def _without_drawing(request: Request) -> Request:
    """For a solve that is not run, and so must not move torch's generator."""
    if request.seed is None and request.uses_seed:
        request.seed = 0
    return request


def trajectory(sde: Any, y0: Tensor, ts: Times, *args: Any, **keywords: Any) -> Iterator[tuple[Tensor, Any]]:
    """Solve as `sdeint` does, yielding each (t, y) as it is reached.

    A change to the SDE in between takes effect. A change to y in place would not, and is an error.
    """
    if torch.compiler.is_dynamo_compiling():
        from .dynamo import needs_one_graph, refuse

        if needs_one_graph():
            refuse("trajectory yields its states one by one")
    request = Request(sde, y0, ts, *args, **keywords)
    if request.extra or request.logqp:
        raise ValueError("trajectory yields only states. For extra or logqp, use sdeint.")
    problem = Problem(request)
    source = source_for(problem)
    tier, explanation = choose(problem, source)

    def states() -> Iterator[tuple[Tensor, Any]]:
        nonlocal tier, explanation
        outputs = Results(problem).each(
            advances(problem, source, lambda: tier, _chooser(source), most_outputs=1, lazy=True)
        )
        for left, (t, y) in zip(reversed(range(len(problem.ts))), outputs, strict=True):
            if not left:
                yield t, y
                continue
            yield from _unedited(t, y) if request.save is None else [(t, y)]
            if explanation.tier == "trajectory":  # only a kernel holds values that the caller may have changed
                tier, explanation = choose(problem, source)

    return states()


def _unedited(t: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields a state, and raises if the caller has written to it. On a GPU that is seen without waiting for it."""
    if transformed(y):
        yield t, y
        return
    with torch.inference_mode(False):  # so that it counts its versions
        given = y.clone()
    version = given._version
    yield t, given
    if given._version != version or (y.is_cpu and not same_values(given.detach(), y.detach())):
        raise RuntimeError(
            f"The state at t={t.tolist()} was changed in place, which does not reach the solve. To change the path, "
            "start a new solve from the changed state. To change only your copy, clone it first."
        )


def explain(sde: Any, y0: Tensor, ts: Times, *args: Any, **keywords: Any) -> Explanation:
    """How `sdeint` would run with these arguments: the tier, the back end, the scheme and why."""
    problem = Problem(_without_drawing(Request(sde, y0, ts, *args, **keywords)), locate=True)
    return choose(problem, source_for(problem))[1]
