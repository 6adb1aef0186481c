"""Turns a solve's advances into what the user asked for, and reports NaN and infinity in them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sdekernels import table

from ..equations.logqp import divergences
from .problem import Problem
from .request import bad_members
from .resume import SolverState
from .tier import Advance, Outputs, State


class Results:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.request = problem, problem.request
        self._count = 0  # outputs so far
        self._totals: list[Tensor] = []  # the running divergence at each
        self._state: State = ()
        self._when: Tensor | None = None
        self._reported = self.request.on_nonfinite == "ignore"

    def collect(self, advances: Iterable[Advance]) -> Any:
        """What `sdeint` returns."""
        request = self.request
        if request.save is None:
            ys = self._states(list(self._chunks(advances)))
        else:
            saved = [tree_map(_own_tensor, x) for _, x in self.each(advances)]
            ys = tree_map(lambda *values: torch.stack(values), *saved)
        if request.stop is not None:
            assert self._when is not None
            return ys, self._when if self.problem.sign > 0 else torch.where(self._when.isinf(), self._when, -self._when)
        if not request.logqp and not request.extra:
            return ys
        results: list[Any] = [ys]
        if request.logqp:
            results.append(divergences(torch.cat(self._totals)).to(request.y0.dtype))
        if request.extra:
            results.append(self._solver_state())
        return tuple(results)

    def each(self, advances: Iterable[Advance]) -> Iterator[tuple[Tensor, Any]]:
        """Each time and its state, or what `save` makes of it."""
        problem, save = self.problem, self.request.save
        for chunk in self._chunks(advances):
            first = self._count
            for index, y in enumerate(self._states([chunk]), first):
                t = table(problem.ts[index], problem.t0.dtype, y.device)
                yield t, save(t, y) if save else y

    def _chunks(self, advances: Iterable[Advance]) -> Iterator[Outputs]:
        for advance in advances:
            self._state, self._when = advance.state, advance.when
            if len(advance.outputs):
                yield advance.outputs

    def _states(self, chunks: Sequence[Any]) -> Tensor:
        """The next outputs, as one tensor of states like y0."""
        if all(isinstance(chunk, Tensor) for chunk in chunks):
            ys = chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))
        else:
            ys = torch.stack([y for chunk in chunks for y in chunk])
        y0 = self.request.y0
        if self.request.logqp:
            self._totals.append(ys[..., -1].clone())
            ys = ys[..., :-1].reshape(len(ys), *y0.shape)
        ys = ys.to(y0.dtype)
        if not self._reported and (bad := bad_members(ys)) is not None:
            self._report(bad)
        self._count += len(ys)
        return ys

    def _report(self, bad: Tensor) -> None:
        """`bad` marks the (output, member) pairs that are not finite, from output `_count` on."""
        self._reported = True
        row, member = bad.nonzero()[0].tolist()
        output = self._count + row
        t = np.broadcast_to(self.problem.ts[output], bad.shape[1:])[member]
        message = (
            f"The solution became NaN or infinite in {self.request.listed(bad.any(0))}, first seen at output "
            f"{output}, t={t:g}. Try a smaller dt, and check the domains of f and g."
        )
        if self.request.on_nonfinite == "raise":
            raise FloatingPointError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=6)

    def _solver_state(self) -> tuple[Tensor, ...]:
        problem, carried = self.problem, self._state[1 : self.problem.scheme.states]
        if problem.ts.ndim > 1:
            return carried
        return SolverState.after(problem.grid, carried, problem.seed if problem.seeded else None, problem.start)


def _own_tensor(x: Any) -> Tensor:
    return torch.as_tensor(x).clone()  # a view would keep all the states around it
