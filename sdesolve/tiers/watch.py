"""Watches a function run, for whatever a CUDA graph of it would freeze or could not hold."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")

_aten = torch.ops.aten
_COPIES = _aten._to_copy, _aten.to, _aten.copy_
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return repr(x)
    return (x.shape, x.dtype, repr(x.item()) if x.is_cpu and not x.dim() else None)


class Watch(TorchDispatchMode):
    """Runs a function to its end. `log` then lists its operations, and `fault` is the first reason not to replay it.

    `outside` holds the addresses of the storages that it must not write to.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, outside: Collection[int]) -> None:
        super().__init__()
        self.device, self.outside = device, outside
        self.log: list[tuple] = []
        self.fault: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Code under `torch.compile` stays compiled."""
        return True

    def record(self, function: Callable[[], Result]) -> Result:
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
        name, tensors = func.overloadpacket, [x for x in (*inputs, *tree_leaves(result)) if isinstance(x, Tensor)]
        hosted = [x for x in tensors if x.device != self.device]
        if len(hosted) < len(tensors):
            if name is _aten.lift_fresh or any(x.dim() or name in _COPIES for x in hosted):
                return "it moves data to or from the host"
            masked = name in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
            sized_by_values = torch.Tag.dynamic_output_shape in func.tags and name not in _INDEXING
            if masked or sized_by_values or torch.Tag.data_dependent_output in func.tags or name is _aten.is_nonzero:
                return f"it reads a value on the host ({name})"
        for n, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                targets = tree_leaves(args[n] if n < len(args) else kwargs.get(argument.name))
                if any(x is not None and x.untyped_storage().data_ptr() in self.outside for x in targets):
                    return "it writes to a tensor from outside"
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tree_leaves((args, kwargs))
        self.log.append((func, *map(_described, inputs)))
        result = func(*args, **kwargs)
        self.fault = self.fault or self._fault(func, args, kwargs, inputs, result)
        return result
