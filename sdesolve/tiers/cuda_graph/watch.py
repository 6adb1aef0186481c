"""Watches a function run, for whatever a CUDA graph of it would freeze or could not hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_COPIES = _aten._to_copy, _aten.to, _aten.copy_
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_


def _described(x: Any, device: torch.device) -> Any:
    if not isinstance(x, Tensor):
        return repr(x)
    is_number = x.is_cpu and x.device != device and not x.dim()
    return x.shape, x.dtype, repr(x.item()) if is_number else None


def reads_values(func: torch._ops.OpOverload, args: tuple) -> bool:
    """Whether an operation waits for its arguments' values, to return one or to size its result."""
    if func.overloadpacket in _INDEXING:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    by_values = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
    return by_values or func.overloadpacket is _aten.is_nonzero


def crosses_devices(func: torch._ops.OpOverload, elsewhere: list[Tensor]) -> bool:
    """Whether an operation on a device moves data, given its tensors that are not there. A 0-d one is a number."""
    return any(x.dim() or not x.is_cpu or func.overloadpacket in _COPIES for x in elsewhere)


def written(func: torch._ops.OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation says it writes to."""
    if not func._schema.is_mutable:
        return []
    targets = []
    for n, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            targets += tree_leaves(args[n] if n < len(args) else kwargs.get(argument.name))
    return [x for x in targets if x is not None]


class Watch(TorchDispatchMode):
    """Runs a function to its end. `log` then lists its operations, and `fault` is the first reason not to replay it.

    `outside` holds the addresses of the storages that it must not write to. `read` has those that it read and that are
    still in use.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, outside: Collection[int]) -> None:
        super().__init__()
        self.device, self.outside = device, outside
        self.log: list[tuple] = []
        self.read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.fault: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Code under `torch.compile` stays compiled."""
        return True

    def record[Result](self, function: Callable[[], Result]) -> Result:
        torch.clear_autocast_cache()  # a graph must make its own casts of the weights, and keep them to itself
        try:
            with self:
                return function()
        finally:
            torch.clear_autocast_cache()

    def _fault(self, func: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Any], result: Any) -> str | None:
        if not isinstance(func, torch._ops.OpOverload):
            return f"it calls {func}"
        if any(isinstance(x, torch.Generator) for x in inputs):
            return "it draws random numbers"
        tensors = [x for x in (*inputs, *tree_leaves(result)) if isinstance(x, Tensor)]
        if any(x.layout != torch.strided for x in tensors):
            return "it uses a sparse tensor"
        self.read.update(x.untyped_storage() for x in inputs if isinstance(x, Tensor))
        elsewhere = [x for x in tensors if x.device != self.device]
        if len(elsewhere) < len(tensors):
            if func.overloadpacket is _aten.lift_fresh or crosses_devices(func, elsewhere):
                return "it moves data to or from the host"
            if reads_values(func, args):
                return f"it reads a value on the host ({func.overloadpacket})"
        if any(x.untyped_storage().data_ptr() in self.outside for x in written(func, args, kwargs)):
            return "it writes to a tensor from outside"
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tree_leaves((args, kwargs))
        self.log.append((func, *[_described(x, self.device) for x in inputs]))
        result = func(*args, **kwargs)
        self.fault = self.fault or self._fault(func, args, kwargs, inputs, result)
        return result
