"""One solve's SDE, state and scheme, checked against each other."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdekernels import DTYPES, reads

from ..equations.coefficients import Coefficients, matvec
from ..equations.derivatives import probe_dependence
from ..equations.sde import check_choice
from ..schemes import SCHEMES, refusal
from ..schemes.equation import Equation, Form
from ..schemes.plan import called_functions
from ..tracing.symbols import Unfusable
from ..tracing.trace import Trace, trace

_DEFAULTS = {"ito": ("srk", "euler"), "stratonovich": ("midpoint",)}


class Problem:
    """`y0` is in the working dtype, and `t0` in the solver's rising time. Noise from a Brownian object is `given`.

    With no `method`, the scheme is torchsde's default, or Euler-Maruyama where that one would be wrong.
    """

    def __init__(
        self,
        sde: Coefficients,
        y0: Tensor,
        t0: Tensor,
        dt: float,
        method: str | None,
        *,
        bm: Any,
        given: bool,
        grad_free: bool,
    ) -> None:
        if method is not None:
            check_choice("method", method, SCHEMES)
        self.sde, self.y0, self.t0, self.dt = sde, y0, t0, dt
        self._traces: dict[frozenset[tuple[str, int]], Trace | Unfusable] = {}
        self.noise_shape = self._noise_shape(bm)
        self.form = Form(sde.matrix, sde.additive, sde.sde_type == "ito", sde.provides, given, grad_free)
        for candidate in (method,) if method else _DEFAULTS[sde.sde_type]:
            self.method, self.scheme = candidate, SCHEMES[candidate]
            if (fault := self._fault()) is None:
                break
        else:
            raise ValueError(fault)
        if sde.operator is not None and self.scheme.noise_parts(self.form) == 3:
            raise ValueError("method='log_ode' cannot take a noise_operator. Put the operator into g.")

    def _noise_shape(self, bm: Any) -> tuple[int, ...]:
        members = len(self.y0)
        if self.sde.noise_type == "diagonal":
            return tuple(self.y0.shape)
        if self.sde.noise_type == "scalar":
            return (members, *[1] * (self.y0.dim() - 1))
        if not self.sde.provides & {"g", "f_and_g"}:
            if bm is None:
                raise ValueError("With only g_prod, the number of Wiener processes is unknown. Define g, or pass bm.")
            return members, bm.shape[-1]
        with torch.no_grad():
            return members, self.sde.g(self.t0, self.y0).shape[-1]

    @property
    def widths(self) -> tuple[int, ...]:
        """How many numbers a member draws for each part of a step's noise."""
        m = math.prod(self.noise_shape[1:])
        return (m, m, m * m)[: self.scheme.noise_parts(self.form)]

    def _fault(self) -> str | None:
        """Why the scheme is not right for the SDE. g is examined only if the scheme relies on its form."""
        sde, scheme = self.sde, self.scheme
        if scheme.accepts(sde.sde_type, "general") and not (sde.additive and scheme.parts == 3):
            return None
        kind, noise = "additive" if sde.additive else sde.noise_type, f"{sde.noise_type} noise"
        if sde.operator is not None and kind == "diagonal":
            kind, noise = "general", "correlated noise that depends on the state"
        if not scheme.accepts(sde.sde_type, kind):
            return refusal(self.method, sde.sde_type, kind, noise)
        if not sde.provides & {"g", "f_and_g"} and self.method != "rk4":
            return f"method={self.method!r} needs the diffusion itself: define g(t, y) or f_and_g(t, y)."
        if kind == "additive" and self._dependence() != "none":
            raise ValueError(
                "The SDE declares additive noise, but its g depends on y. Declare 'general' or 'diagonal'."
            )
        if kind == "diagonal" and self._dependence() == "coupled":
            return refusal(self.method, sde.sde_type, "general", "a diagonal g whose g_i depends on other components")
        return None

    def _dependence(self) -> str:
        """From the graph, which holds at every state, or else from a derivative near y0."""
        offered = [(name, 0) for name in ("g", "f_and_g") if name in self.sde.provides]
        if not offered:
            return "none"
        call = next((call for call in offered if call in self._calls), offered[0])
        for calls in (self._calls | {call}, frozenset([call])):
            with contextlib.suppress(Unfusable):
                return _graph_dependence(self._trace(calls).graphs.outputs[call[0]][-1])
        return probe_dependence(self.sde.g, self.t0, self.y0)

    @property
    def _calls(self) -> frozenset[tuple[str, int]]:
        return called_functions(self.scheme, self.form)

    def trace(self) -> Trace:
        """The functions that a step calls, as graphs. Raises `Unfusable`."""
        return self._trace(self._calls)

    def forget_traces(self) -> None:
        """For when the user's code has run, and may have changed the SDE."""
        self._traces.clear()

    def _trace(self, calls: frozenset[tuple[str, int]]) -> Trace:
        found = next(
            (x for key, x in self._traces.items() if key == calls or (key > calls and isinstance(x, Trace))), None
        )
        if found is None:
            try:
                if self.y0.dtype not in DTYPES or self.t0.dim() or not len(self.y0) or transformed(self.y0):
                    raise Unfusable("only plain float32 and float64 solves are traced")
                functions = {name: (self.sde.functions[name], self._arguments(name, n)) for name, n in sorted(calls)}
                found = trace(functions, self.sde.owners, self.y0, self.sde.matrix)
            except Unfusable as reason:
                found = reason
            self._traces[calls] = found
        if isinstance(found, Unfusable):
            raise found
        return found

    def _arguments(self, name: str, count: int) -> Sequence[Tensor]:
        shapes = [self.noise_shape] * count
        if name in ("area", "bracket"):
            shapes[-1] = len(self.y0), self.widths[2]
        return self.t0, self.y0.detach(), *map(self.y0.new_ones, shapes)

    @functools.cached_property
    def equation(self) -> Equation:
        """The equation on tensors."""
        functions = self.sde.functions
        return Equation(self.form, lambda name, *args: functions[name](*args), matvec)

    def initial_state(self, carried: Sequence[Tensor] | None) -> tuple[Tensor, ...]:
        if not self.scheme.carries:
            return (self.y0,)
        f, g, z = carried or (*self.equation.f_and_g(self.t0, self.y0), self.y0)
        return self.y0, f.expand_as(z), g if self.sde.matrix else g.expand_as(z), z

    def shaped(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """(events, members, width) noise in the shape, dtype and device that a step takes it in."""
        first = [part.to(self.y0).view(len(part), *self.noise_shape) for part in parts[:2]]
        return *first, *(part.to(self.y0) for part in parts[2:])

    def correlated(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """One event's noise, through the SDE's noise_operator."""
        return parts if self.sde.operator is None else [self._correlated(part) for part in parts]

    def _correlated(self, noise: Tensor) -> Tensor:
        assert self.sde.operator is not None
        result = self.sde.operator(noise)
        if result.shape != noise.shape:
            raise ValueError(
                f"noise_operator turned shape {tuple(noise.shape)} into {tuple(result.shape)}: it must keep it."
            )
        return result.to(noise.dtype)


@functools.lru_cache(256)
def _graph_dependence(g: Any) -> str:
    sources = reads(g, "argument1")
    return "none" if not any(sources) else "elementwise" if all(x <= {i} for i, x in enumerate(sources)) else "coupled"


def transformed(y: Tensor) -> bool:
    """Whether torch.func, forward-mode autograd, a compiler or a tensor subclass needs to see every operation."""
    return (
        type(y) not in (Tensor, torch.nn.Parameter)
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )
