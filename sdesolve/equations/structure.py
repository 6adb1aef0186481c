"""What is known of an SDE's functions from trial calls, which leave no trace."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sdekernels import DTYPES

from ..tracing.dependence import Dependence, hides_derivative, shown_dependence, uses_state
from ..tracing.purity import Snapshot
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from ..tracing.trace import moved, snapshot_for_trial, trace, trial
from .coefficients import Coefficients
from .slopes import Diffusion, couples_members_at, is_constant_at, is_diagonal_at


class Trials:
    """Records each of an SDE's functions at (t, y), once. `later` gives a second time at which they are defined."""

    def __init__(
        self,
        sde: Coefficients,
        t: Tensor,
        y: Tensor,
        later: Callable[[], Tensor] | None = None,
        locate: bool = False,
    ) -> None:
        self.sde, self.t, self.y = sde, t, y
        self.later = later or t.clone
        self.locate = locate
        self._snapshots: dict[str, Snapshot] = {}
        self._recordings: dict[str, Recording | Unfusable] = {}

    def forget(self) -> None:
        """For when the user's code has run, and may have changed the SDE. It also frees what the calls made."""
        self._snapshots.clear()
        self._recordings.clear()

    def snapshot(self, name: str) -> Snapshot:
        if name not in self._snapshots:
            self._snapshots[name] = snapshot_for_trial(self.sde.roots(name), self.y.device)
        return self._snapshots[name]

    def recording(self, name: str, shapes: Sequence[Sequence[int]] = ()) -> Recording:
        """`shapes` are those of the arguments after t and y. Raises `Unfusable` if the function cannot be tried."""
        if name not in self._recordings:
            t = self.t.to(self.y.dtype) if name == "area" else self.t  # whose first argument is a step's length
            arguments = t.clone(), self.y.detach(), *map(self.y.new_ones, shapes)
            function = functools.partial(self.sde.call, name)
            try:
                later = t.clone if name == "area" else self.later
                recording = trace(function, arguments, self.snapshot(name), later, self.locate)
                recording.obstacles = [self._located(name, obstacle) for obstacle in recording.obstacles]
                self._recordings[name] = recording
            except Unfusable as reason:
                self._recordings[name] = Unfusable(self._located(name, str(reason)))
        found = self._recordings[name]
        if isinstance(found, Unfusable):
            raise Unfusable(*found.args)
        return found

    def _located(self, name: str, obstacle: str) -> str:
        """An obstacle that belongs to no one line gets the line on which its function starts."""
        if not self.locate or re.search(r":\d+\)$", obstacle):
            return obstacle
        for root in self.sde.roots(name):
            code = getattr(inspect.unwrap(getattr(root, "forward", root)), "__code__", None)
            if code is not None:
                return f"{obstacle} ({code.co_filename}:{code.co_firstlineno})"
        return obstacle

    def g(self) -> Recording | None:
        """The recording whose last result is g, if there can be one."""
        try:
            return self.recording(self.sde.g_name) if self.sde.g_name else None
        except Unfusable:
            return None

    def shown_dependence(self) -> Dependence:
        """How g depends on y at every time and state, as far as its operations show."""
        recording = self.g()
        if recording is None or self.sde.g_name is None or self.g_follows_f:
            return Dependence.UNKNOWN
        return shown_dependence(self.sde.g_name, recording, DTYPES.get(self.y.dtype), self.sde.matrix)

    @functools.cached_property
    def g_follows_f(self) -> bool:
        """Whether g is known to read a tensor that f makes from y and stores. It is then right only just after f."""
        sde = self.sde
        if not {"f", "g"} <= sde.provides or torch._C._are_functorch_transforms_active():
            return False

        def in_turn(t: Tensor, y: Tensor, unrelated: Tensor) -> tuple[Tensor, Tensor]:
            return sde.f(t, y), sde.g(t, unrelated)

        try:
            g = self.g()  # which, if it cannot be recorded, may have failed for want of that tensor
            if g is not None and not (g.outside and self.snapshot("f").may_replace(g.outside)):
                return False
            snapshot = snapshot_for_trial([*sde.roots("f"), *sde.roots("g")], self.y.device)
            return uses_state(trial(in_turn, (self.t.clone(), self.y.detach(), moved(self.y)), snapshot))
        except Unfusable:
            return False

    def is_coupled(self) -> bool:
        """Whether some g_i is known to depend on another component."""
        shown = self.shown_dependence()
        if shown in (Dependence.SOME, Dependence.UNKNOWN):
            return self._seen(lambda g, t, y: not is_diagonal_at(g, t, y))
        return shown == Dependence.COUPLED

    def depends_on_state(self) -> bool:
        """Whether g is known to depend on y."""
        shown, recording = self.shown_dependence(), self.g()
        if shown == Dependence.UNKNOWN or recording is None:
            return self.g_follows_f or self._seen(lambda g, t, y: not is_constant_at(g, t, y))
        return shown != Dependence.NONE and uses_state(recording)

    def derivative_fault(self) -> str | None:
        """Why autograd does not give each member's derivative of g, if that is known."""
        recording = self.g()
        if recording is not None and hides_derivative(recording):
            return "g takes y out of autograd, by detach, item or NumPy"
        if self.g_follows_f:
            return "g gets y through a tensor that f has stored"
        if self.shown_dependence() in (Dependence.SOME, Dependence.UNKNOWN) and self._seen(couples_members_at):
            return "g couples the members of the batch"
        return None

    def _seen(self, test: Callable[[Diffusion, Tensor, Tensor], bool]) -> bool:
        """Whether g's slopes show something, at one state. That proves it. Their not showing it proves nothing."""
        if self.g() is None or self.sde.g_name is None or torch._C._are_functorch_transforms_active():
            return False
        snapshot = self.snapshot(self.sde.g_name)
        if self.recording(self.sde.g_name).obstacles:
            snapshot.keep_torch_state(self.y.device)
        try:
            return test(self.sde.g, self.t.clone(), moved(self.y))  # at y itself a Jacobian is often degenerate
        except (RuntimeError, ValueError):  # autograd cannot follow g, or the state is outside its domain
            return False
        finally:
            snapshot.undo()
