"""The adjoint where steps run in Python: a stretch of steps forgets its graph's tensors, and is run again for them.

Unlike `torch.utils.checkpoint`, the second run is made in the Python state of the first, with its attributes, counters
and random generators, and it must end where the first did.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sdekernels import agree

from ..checks import transformed
from ..tracing.purity import Snapshot
from ..tracing.states import same_values

_ADVICE = "Leave its tensors alone until the backward pass, or use sdeint, which keeps the whole graph."


class _Slot:
    """Holds one of autograd's saved tensors while it is at hand."""

    __slots__ = "__weakref__", "tensor", "version"

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.version = 0

    def fill(self, x: Tensor) -> None:
        self.tensor = x.detach()
        self.version = x._version


class _Inputs(torch.autograd.Function):
    """Saves a stretch's first state as autograd saves any tensor: through the user's hooks, and against edits."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *state: Tensor) -> Tensor:
        ctx.save_for_backward(*state)
        return anchor.clone()


def _autocast_modes(device: torch.device) -> list[tuple[str, torch.dtype, bool]]:
    kinds = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
    return [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]


class _Stretch:
    """`function(*state)` returns the next state, and nothing else that the gradient needs to be right."""

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor], snapshot: Snapshot) -> None:
        self._function, self._snapshot = function, snapshot
        self._inputs = _Inputs.apply(torch.empty(0, requires_grad=True), *(x.detach() for x in state))
        self._differentiated = [x.requires_grad for x in state]
        self._autocast = _autocast_modes(state[0].device)
        self._slots: list[weakref.ref[_Slot]] = []
        self._end: Tensor | None = None  # once it has let go of its tensors

    def run(self, state: Sequence[Tensor]) -> Any:
        with saved_tensors_hooks(self._pack, self._unpack):
            result = self._function(*state)
        if self._snapshot.lost_tensors():  # such as a sum, which a second run would add to again
            return result
        self._end = result[0].detach()
        for reference in self._slots:
            if slot := reference():
                slot.tensor = None
        return result

    def _pack(self, x: Tensor) -> _Slot:
        slot = _Slot()
        slot.fill(x)
        self._slots.append(weakref.ref(slot))
        return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._run_again()
        x = slot.tensor
        assert x is not None
        if x._version != slot.version:
            raise RuntimeError("A tensor that the gradient needs has been modified by an in-place operation.")
        if self._end is not None:  # before that, f may ask for a derivative of its own
            slot.tensor = None
        return x

    def _run_again(self) -> None:
        saved = self._inputs.grad_fn.saved_tensors
        state = [x.detach().requires_grad_(flag) for x, flag in zip(saved, self._differentiated, strict=True)]
        slots = iter(self._slots)

        def refill(x: Tensor) -> Tensor:
            reference = next(slots, None)
            if reference is None:
                raise RuntimeError(f"The SDE does other operations than it did in the solve. {_ADVICE}")
            if slot := reference():
                # Memory that has been set back is about to be set forward again.
                slot.fill(x.clone() if overwritten and not x.requires_grad else x)
            return x.detach()

        with contextlib.ExitStack() as stack:
            overwritten = stack.enter_context(self._snapshot.reinstated())
            for mode in self._autocast:
                stack.enter_context(torch.autocast(*mode))
            with torch.enable_grad(), saved_tensors_hooks(refill, lambda x: x):
                end = self._function(*state)[0].detach()
        if next(slots, None) is not None or not self._ends_alike(end, saved[0]):
            cause = self._snapshot.opaque or "it has changed since the solve"
            raise RuntimeError(f"The adjoint cannot repeat the SDE's steps, because {cause}. {_ADVICE}")

    def _ends_alike(self, end: Tensor, start: Tensor) -> bool:
        """Some kernels of a GPU round differently each time, which is allowed if there is no other cause in sight."""
        assert self._end is not None
        if same_values(end, self._end):
            return True
        return not self._snapshot.opaque and not self._snapshot.stale_tensors() and agree(end, self._end, start)


class Recomputer:
    """Runs the stretches of one solve. `roots` lead to all the state that they use.

    Where a stretch could not be run again as it was, it keeps its graph, which is right in any case.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._snapshot: Snapshot | None = None
        self._keeps_graph = False

    def __call__(self, function: Callable[..., Any], *state: Tensor) -> Any:
        """`function(*state)`, whose result is a sequence of tensors that begins with the next y."""
        if self._keeps_graph or not torch.is_grad_enabled() or transformed(state[0]):
            return function(*state)
        if self._snapshot is None or self._snapshot.change():
            self._snapshot = Snapshot(self._roots, long_lived=True)
            self._snapshot.keep_torch_state(state[0].device)
            self._snapshot.keep_parameters()
        # TorchScript rewrites itself as it runs, and then saves other tensors.
        if not (self._snapshot.lasting or self._snapshot.objects("TorchScript function")):
            try:
                return _Stretch(function, state, self._snapshot).run(state)
            except RuntimeError as error:
                if "saved tensor hooks" not in str(error):  # which torch.func.grad refuses to run under
                    raise
                self._snapshot.undo()
        self._keeps_graph = True
        return function(*state)
