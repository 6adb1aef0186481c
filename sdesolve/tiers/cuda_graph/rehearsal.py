"""Runs a step and its gradient once, on copies of every tensor that it uses, to find its script.

Each solve does this afresh, so a script is never stale. The copies are leaves. That makes their gradients partial ones,
though an encoder's context may hang on the drift's own weights, and it keeps the user's hooks from firing.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...equations.derivatives import along, recording
from .capture import Function, Tensors, Unreplayable
from .scribe import Scribe
from .script import Script, View

_MOST_DERIVATIVES = 64
"""A step that takes more derivatives of g takes one for each component, and might take minutes to write down."""

_UNSEEN = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__),
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__repr__),
    *(Tensor.backward, torch.autograd.backward, Tensor.register_hook, Tensor.retain_grad),
    *(Tensor.grad.__get__, Tensor.data.__set__, Tensor.__cuda_array_interface__.__get__),  # type: ignore[attr-defined, union-attr]
}
"""What these do, or let a kernel do, does not pass through the dispatcher."""

_FILLS = {torch.full, torch.full_like, Tensor.new_full}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.__getitem__, Tensor.__setitem__}

_rehearsing = threading.RLock()
"""The compiler's stance is shared by all threads, so only one may set it and put it back."""


class Swap(TorchFunctionMode):
    """Gives each operation `replace(x)` in place of each tensor x."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def _swapped(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._replace(x)
        return type(x)([self._swapped(item) for item in x]) if type(x) in (tuple, list) else x

    def _within(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def swapping(*args: Any) -> Any:
            with self:
                return function(*args)

        return swapping

    def _call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is along:  # a mode is off while it handles a call, and this one calls the user's g
            args = self._within(args[0]), *args[1:]
        return self._call(func, self._swapped(args), {name: self._swapped(x) for name, x in (kwargs or {}).items()})


def _lists_a_tensor(x: Any) -> bool:
    """Torch reads the tensors in a list of numbers where no mode can see it."""
    return isinstance(x, tuple | list) and any(isinstance(item, Tensor) or _lists_a_tensor(item) for item in x)


def _fill_value(args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """That of `full`, `full_like` or `new_full`, if it is a tensor like t."""
    value = kwargs.get("fill_value", args[-1] if args else None)
    like_t = isinstance(value, Tensor) and value.is_floating_point() and not value.dim() and not value.requires_grad
    return value if like_t and not kwargs.get("requires_grad") else None


def _filled(func: Any, args: tuple, kwargs: dict[str, Any], value: Tensor) -> Tensor:
    """As `full_like(y, t)`, without reading t on the host."""
    zeros = func(*args, **kwargs | {"fill_value": 0.0}) if "fill_value" in kwargs else func(*args[:-1], 0.0, **kwargs)
    return zeros.fill_(value)


class _Understudy(Swap):
    """Swaps each tensor from outside for a copy, which becomes a constant of the script."""

    def __init__(self, scribe: Scribe) -> None:
        super().__init__(self._copy)
        self.scribe = scribe
        self._copies: dict[int, Tensor] = {}
        self._derivatives = 0

    def _copy(self, x: Tensor) -> Tensor:
        if id(x) in self._copies:
            return self._copies[id(x)]
        with torch._C.DisableTorchFunction():
            if x.device != self.scribe.device or not torch._C._has_storage(x) or self.scribe.knows(x):
                return x
            with self._off_the_record():
                copy = self._copies[id(x)] = torch.nn.Parameter(x.detach().clone(), x.requires_grad)
        self.scribe.add_constant(x, copy)
        return copy

    @contextlib.contextmanager
    def _off_the_record(self) -> Iterator[None]:
        self.scribe.paused = True
        try:
            with torch._C._DisableFuncTorch():
                yield
        finally:
            self.scribe.paused = False

    def _is_position(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not x.dim() and x.dtype == torch.int64 and x.device == self.scribe.device

    def _looked_up(self, x: Tensor, index: tuple) -> Tensor:
        """`x[index]`, as in `context[i]`, without reading any position on the host."""
        used = [item for item in index if item is not None]
        for n, item in enumerate(used):
            if self._is_position(item):
                axis = n - len(used) if any(other is ... for other in used[:n]) else n
                length = x.shape[axis]
                inside = item.clamp(-length, length - 1)
                if inside != item:
                    raise IndexError(f"index {int(item)} is out of range")
                self.scribe.protect(x)  # torch would give a view, through which writes pass both ways
                fragile = self.scribe.fragile
                x = x.index_select(axis, inside.remainder(length).view(1))
                self.scribe.fragile = fragile  # this index is in range
                self.scribe.protect(x)
        return x[tuple([0 if self._is_position(item) else item for item in index])]

    def _is_lookup(self, x: Tensor, index: tuple) -> bool:
        others = [item for item in index if not self._is_position(item)]
        basic = all(item is None or item is ... or type(item) in (int, slice) for item in others)
        return basic and len(others) < len(index) and x.device == self.scribe.device and not self.scribe.fault

    def _call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in _UNSEEN:
            self.scribe.refuse(f"it uses a tensor's memory, hooks or gradient, or reads it on the host ({func})")
        elif func is along:
            self._derivatives += 1
            if self._derivatives > _MOST_DERIVATIVES:
                raise Unreplayable("it takes a derivative for each component of the state")
        elif func is Tensor.__getitem__:
            index = args[1] if type(args[1]) is tuple else (args[1],)
            if self._is_lookup(args[0], index):
                return self._looked_up(args[0], index)
        elif func in _FILLS and (value := _fill_value(args, kwargs)) is not None:
            return _filled(func, args, kwargs, value)
        self.scribe.from_numbers = func in _FROM_LISTS and not any(map(_lists_a_tensor, (*args, *kwargs.values())))
        try:
            return func(*args, **kwargs)
        finally:
            self.scribe.from_numbers = False


class Rehearsal(NamedTuple):
    """`constants` are the values that `originals` had."""

    script: Script
    originals: Tensors
    constants: Tensors


def _require_own_graph(results: Tensors, scribe: Scribe) -> None:
    """All of the gradient must end at the copies, by torch's own rules."""
    pending = [x.grad_fn for x in results if x.grad_fn]
    seen = set(pending)
    while pending:
        node: Any = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Unreplayable(f"its gradient runs Python, in {type(node).__name__}")
        if hasattr(node, "variable") and not scribe.knows(node.variable):
            raise Unreplayable("it needs the gradient of a tensor on another device")
        following = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= following
        pending += following


def pulled_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor | None]:
    """Each input's gradient, if it has one. They have a graph if grad mode is on."""
    live = [n for n, x in enumerate(outputs) if x.requires_grad]
    with torch._C._DisableAutocast():
        found = torch.autograd.grad(
            [outputs[n] for n in live],
            [x for x in inputs if x.requires_grad],
            [cotangents[n] for n in live],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    remaining = iter(found)
    return [next(remaining) if x.requires_grad else None for x in inputs]


def _backward(
    results: Tensors, inputs: Sequence[Tensor], scribe: Scribe
) -> tuple[tuple[View, ...], tuple[View | None, ...]]:
    """Write down the backward pass. Returns its cotangents, and its gradients, each laid out like its input."""
    _require_own_graph(results, scribe)
    cotangents = [torch.ones_like(x, memory_format=torch.contiguous_format) for x in results]
    views = tuple(map(scribe.add_input, cotangents))
    tests = len(scribe.strayed)
    with scribe, torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        gradients = pulled_back(results, inputs, cotangents)
        for n, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
            if gradient is not None and gradient.stride() != x.stride():
                gradients[n] = torch.empty_like(x).copy_(gradient)
    if len(scribe.strayed) > tests:
        raise Unreplayable("its gradient reads a value on the host")
    return views, tuple([None if x is None else scribe.view(x) for x in gradients])


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Keeps a call out of the caller's checkpoints, autocast's cache and the compiler."""
    with _rehearsing, recording() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def rehearse(step: Function, given: Sequence[Tensor], state: Sequence[Tensor], differentiated: bool) -> Rehearsal:
    """The script of `step(*given, *state)`. Whether the call had other side effects is for the caller to see."""
    scribe = Scribe(state[0].device)
    grad_mode = torch.is_grad_enabled()
    with _apart():
        inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in (*given, *state)]
        views = tuple(map(scribe.add_input, inputs))
        leaves = [x.requires_grad_(differentiated) for x in inputs[len(given) :]]
        with torch.set_grad_enabled(grad_mode), scribe, _Understudy(scribe):
            results = step(*inputs)
        if not differentiated and any(x.requires_grad for x in results):
            scribe.refuse("its result needs a gradient, though none of its inputs does")
        if scribe.strayed and scribe.fragile:
            scribe.refuse("it reads a value on the host, which may keep an index in range")
        forward, constants = len(scribe.operations), [copy for _, _, copy in scribe.constants]
        cotangents: tuple[View, ...] = ()
        gradients: tuple[View | None, ...] = ()
        if differentiated and not scribe.fault:
            cotangents, gradients = _backward(results, [*leaves, *constants], scribe)
    if scribe.fault:
        raise Unreplayable(scribe.fault)
    script = Script(
        scribe.device,
        given=views[: len(given)],
        state=views[len(given) :],
        constants=tuple([view for view, _, _ in scribe.constants]),
        forward=tuple(scribe.operations[:forward]),
        results=tuple(map(scribe.view, results)),
        strayed=tuple(scribe.strayed),
        cotangents=cotangents,
        backward=tuple(scribe.operations[forward:]),
        gradients=gradients,
        storages=tuple(scribe.storages),
    )
    originals = tuple([original for _, original, _ in scribe.constants])
    return Rehearsal(script, originals, tuple([x.detach() for x in constants]))
