"""Solves by the script of one step, whose graphs have a backward pass and last from call to call.

One autograd node stands for a whole segment. Whatever a script cannot do, another tier does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdekernels import agree, table

from ...equations.coefficients import matvec
from ...equations.derivatives import recording
from ...integrate.grid import Segment
from ...integrate.problem import Problem
from ...integrate.sources import Counter, Source
from ...integrate.tier import Outputs, State, Tier
from ...noise.interval import BrownianInterval
from ...schemes.equation import Step
from ...tracing.states import same_values
from .capture import Tensors, Unreplayable, frozen_state, report
from .player import MOST_BYTES, Played, Rows, player_for
from .rehearsal import Rehearsal, Swap, pulled_back, rehearse
from .replayed import allows_graphs
from .script import bytes_of

_FEW_STEPS = 8
"""A rehearsal costs the host as much as a few steps."""

_LARGE_STATE = {False: 1 << 17, True: 1 << 20}
"""Without and with a gradient: from this many numbers, fused steps are worth more than a script."""

_LARGE_RESULT = 1 << 22
"""If an operation makes this many bytes on average, the GPU is the bottleneck and not the host."""

_SAVED_SHARE = 1 / 8
"""The most of a card's memory that a solve's activations may take. Beyond it, the gradient takes each step again."""

_TABLE = 1 << 22
"""State numbers held at a time."""


def repays_script(problem: Problem, source: Source, gradient: bool) -> bool:
    """The noise may be drawn more than once, which only our own sources are known to allow."""
    y = problem.y0
    repeatable = isinstance(source, Counter) or isinstance(source.bm, BrownianInterval)
    small = y.numel() < _LARGE_STATE[gradient]
    return repeatable and small and problem.grid.events >= _FEW_STEPS and allows_graphs(problem)


def _origins(segment: Segment) -> list[int]:
    """The state that each event starts from, and last the one that the next segment does. See `Rows`."""
    reached = np.where(segment.kept, np.arange(1, len(segment) + 1), 0)
    return [0, *np.maximum.accumulate(reached).tolist()]


def _tables_agree(found: Tensors, expected: Tensors) -> bool:
    return all(agree(a, b.detach(), a[0]) for a, b in zip(found, expected, strict=True))


class _Solve:
    """One solve's script, with the SDE as it was at its start. Raises `Unreplayable`."""

    def __init__(self, problem: Problem, source: Source, segment: Segment, state: State, low_memory: bool) -> None:
        self.problem, self.source, self.low_memory = problem, source, low_memory
        device = problem.y0.device
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._snapshot = frozen_state(problem.sde.roots(), device)
        self._snapshot.keep_generators(device)
        self.rehearsal = self._rehearsed(segment, state)
        script = self.rehearsal.script
        if bytes_of(script.storages) > min(MOST_BYTES, _LARGE_RESULT * len(script.forward + script.backward)):
            raise Unreplayable("its operations are large enough to keep the GPU busy")
        held = problem.grid.stretch if low_memory else problem.grid.events
        if held * bytes_of(script.saved()) > _SAVED_SHARE * torch.cuda.get_device_properties(device).total_memory:
            script = script.forgetful()
        self.player = player_for(script)
        if not self.player.checked:
            self._check(segment, state)
        if self.player.fault:
            raise Unreplayable(self.player.fault)

    def step(self, clock: Tensor, *inputs: Tensor) -> Tensors:
        problem = self.problem
        noise, state = inputs[: len(problem.widths)], inputs[len(problem.widths) :]
        step = Step(clock.unbind(), problem.correlated(noise))
        results = problem.scheme.step(problem.equation.on(problem.sde.call, matvec), step, *state)
        return tuple([result.expand_as(x) for result, x in zip(results, state, strict=True)])

    def rows(self, segment: Segment) -> Rows:
        problem = self.problem
        clock = segment.events(problem.t0.dtype, problem.t0.device).clock
        noise = problem.shaped(self.source.draw(segment, np.arange(len(segment))))
        return Rows((clock, *noise), _origins(segment)[:-1])

    def _rehearsed(self, segment: Segment, state: State) -> Rehearsal:
        tensors = self._snapshot.objects("tensor")
        if sum(x.nbytes for x in tensors) > MOST_BYTES:
            raise Unreplayable("its tensors are too large to copy")
        if any(type(x).__name__ == "OptimizeContext" for x in self._snapshot.objects("machinery")):
            raise Unreplayable("a script would undo the work of torch.compile")
        differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in (*state, *tensors))
        given = [x[0] for x in self.rows(segment.part(0, 1)).given]
        memos = {memo: memo.cache_info().misses for memo in self._snapshot.objects("memo")}
        try:
            rehearsal = rehearse(self.step, given, state, differentiated)
        except Unreplayable:
            raise
        except Exception as error:  # if the fault is the SDE's, plain steps raise it again
            raise Unreplayable(f"a trial raised {type(error).__name__}: {error}") from None
        finally:
            if change := self._snapshot.change():
                self._snapshot.undo()
            for memo, misses in memos.items():
                if memo.cache_info().misses != misses:  # what it has just stored may hang on the rehearsal's copies
                    memo.cache_clear()
                    change = "it fills a cache"
        if change:
            raise Unreplayable(change)
        return rehearsal

    def _check(self, segment: Segment, state: State) -> None:
        start = int(segment.kept.argmax())  # so that the second event has another time and state
        try:
            self.player.fault = self._disagreement(segment.part(start, min(start + 2, len(segment))), state)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.player.fault = f"checking its script raised {type(error).__name__}: {error}"
        self.player.checked = True

    def play(self, rows: Rows, first: Sequence[Tensor], saving: bool) -> Played:
        return self.player.forward(self.rehearsal, rows, first, saving)

    def _disagreement(self, segment: Segment, state: State) -> str | None:
        """Compares a script's values and gradients with those of the SDE itself, on a few events."""
        rehearsal, rows = self.rehearsal, self.rows(segment)
        if not all(map(same_values, rehearsal.constants, rehearsal.originals)):  # as batch_norm does, unannounced
            return "it writes to a tensor from outside"
        tables, saved, count = self.play(rows, state, saving=True)
        if count < len(segment):
            return "it reads a value on the host that changes from step to step"
        differentiated, grad_mode = bool(rehearsal.script.gradients), torch.is_grad_enabled()
        with recording(), torch.set_grad_enabled(grad_mode):
            expected, inputs = self._in_torch(rows, [x.detach().clone().requires_grad_(differentiated) for x in state])
        if not _tables_agree(tables, expected):
            return "its script gave another result"
        if not differentiated:
            return None
        cotangents = [torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype) for x in tables]
        with torch.no_grad():
            found = self.player.backward(rehearsal, rows.origins, saved, cotangents)
            gradients = pulled_back(expected, inputs, cotangents)
        starts = [sum(x) for x in cotangents] + [0.0] * len(rehearsal.constants)
        for mine, torchs, start in zip(found, gradients, starts, strict=True):
            same = mine is torchs if mine is None or torchs is None else agree(mine, torchs, start)
            if not same:
                return "its script gave another gradient"
        return None

    def _in_torch(self, rows: Rows, first: Sequence[Tensor]) -> tuple[Tensors, list[Tensor]]:
        """The tables of states by the SDE's own Python, and the inputs to take their partial derivatives by."""
        _, originals, constants = self.rehearsal
        inputs = [x.view_as(x) for x in first]
        for original, constant in zip(originals, constants, strict=True):
            inputs.append(original.view_as(original) if original.requires_grad else constant)
        swaps = dict(zip(map(id, originals), inputs[len(first) :], strict=True))
        states = [tuple(inputs[: len(first)])]
        with self._snapshot.reinstated(), torch.autocast(*self._autocast), Swap(lambda x: swaps.get(id(x), x)):
            for row, origin in enumerate(rows.origins):
                states.append(self.step(*(x[row] for x in rows.given), *states[origin]))
        return tuple([torch.stack(part) for part in zip(*states, strict=True)]), inputs

    def gradients_in_torch(self, segment: Segment, first: Sequence[Tensor], cotangents: Tensors) -> list[Tensor | None]:
        """For a higher derivative, or the batched cotangents of a vectorised Jacobian."""
        _, originals, constants = self.rehearsal
        with torch.enable_grad(), torch._C._DisableFuncTorch():
            rows = self.rows(segment)
            outputs, inputs = self._in_torch(rows, first)
            edited = any(x.requires_grad and not same_values(x, y) for x, y in zip(originals, constants, strict=True))
            if edited or not _tables_agree(self.play(rows, first, saving=False).states, outputs):
                raise RuntimeError("The SDE has changed since the solve. Leave it as it is until the backward pass.")
        return pulled_back(outputs, inputs, cotangents)


class _Tied(torch.autograd.Function):
    """Ties a segment's tables of states to its first state and the SDE's tensors."""

    @staticmethod
    def forward(ctx: Any, solve: _Solve, segment: Segment, played: Played, *inputs: Tensor) -> Tensors:
        ctx.solve, ctx.segment, ctx.parts = solve, segment, len(played.states)
        ctx.save_for_backward(*inputs[: ctx.parts], *played.saved)
        return tuple([x[: played.events + 1] for x in played.states])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        first, saved = tensors[: ctx.parts], tensors[ctx.parts :]
        solve: _Solve = ctx.solve
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.solve  # a loss that the user keeps must not keep the SDE
        if torch.is_grad_enabled() or not all(map(torch._C._has_storage, cotangents)):
            return None, None, None, *solve.gradients_in_torch(ctx.segment, first, cotangents)
        if solve.low_memory:
            saved = solve.play(solve.rows(ctx.segment), first, saving=True).saved
        origins = _origins(ctx.segment)[:-1]
        return None, None, None, *solve.player.backward(solve.rehearsal, origins, saved, cotangents)


class ScriptedSteps:
    """A `Tier` that hands what it cannot do to `plain`.

    That includes `trajectory`, whose caller may change the SDE between outputs: none of its segments is `initial`.
    """

    def __init__(self, problem: Problem, source: Source, plain: Tier) -> None:
        self.problem, self.source, self.plain = problem, source, plain
        self._solve: _Solve | None = None

    def looks_ahead(self, state: State) -> bool:
        return False

    def most_events(self, stretch: int, low_memory: bool) -> int:
        most = self.plain.most_events(stretch, low_memory)
        return most if low_memory else min(most, _TABLE // self.problem.y0.numel())

    def advance(self, state: State, segment: Segment, initial: bool, low_memory: bool) -> tuple[State, Outputs]:
        if initial:
            try:
                self._solve = _Solve(self.problem, self.source, segment, state, low_memory)
            except Unreplayable as reason:
                report(reason, "solve")
                self._solve = None
        solve = self._solve
        if solve is None:
            return self.plain.advance(state, segment, initial, low_memory)
        played = solve.play(solve.rows(segment), state, saving=not low_memory)
        tables, count = played.states, played.events
        if not count:
            self._solve = None
            return self.plain.advance(state, segment, initial, low_memory)
        done = segment.part(0, count)
        if solve.player.script.gradients:
            first = [x.clone() for x in state]  # the caller may write to y0
            tables = _Tied.apply(solve, done, played, *first, *solve.rehearsal.originals)
        chosen = np.flatnonzero(np.append(initial, done.slots >= 0))
        outputs = tables[0].index_select(0, table(chosen, torch.int64, tables[0].device))
        last = _origins(done)[-1]
        state = tuple([x[last].clone() for x in tables])
        if count == len(segment):
            return state, outputs
        report(f"from t={self.problem.sign * segment.starts[count]:g} on, it reads another value on the host", "solve")
        self._solve = None
        state, rest = self.plain.advance(state, segment.part(count, len(segment)), False, low_memory)
        return state, (*outputs, *rest)
