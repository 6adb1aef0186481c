"""Time in float64, beside a state in single precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._pytree import tree_leaves, tree_map_only

_CONVERSIONS = {Tensor.to, Tensor.type, Tensor.type_as}


class WideTime(Tensor):
    """A float64 time that is rounded only where it meets an array of float32.

    Arithmetic on it alone, such as `cos(w * (t - t0))`, keeps every digit. But `cat([t.expand(n, 1), y], 1)` is
    float32, as the network that follows needs.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.double or (func in _CONVERSIONS and _names_a_dtype((*args[1:], *kwargs.values()))):
                return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
            if func not in _CONVERSIONS and any(map(_is_narrow_array, tree_leaves((args, kwargs)))):
                first = 1 if _writes(func) else 0  # what is written to is not copied
                rest, kwargs = tree_map_only(cls, Tensor.float, (args[first:], kwargs))
                return func(*args[:first], *rest, **kwargs)
            result = func(*args, **kwargs)
            return type(result)(map(_kept_wide, result)) if type(result) in (tuple, list) else _kept_wide(result)


def _names_a_dtype(arguments: tuple) -> bool:
    """Whether a conversion asks for a dtype, as `t.to(y)` does and `t.to(y.device)` and `w.to(t)` do not."""
    return any(isinstance(x, torch.dtype | type | Tensor) and not isinstance(x, WideTime) for x in arguments)


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _is_narrow_array(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() > 0 and x.is_floating_point() and x.itemsize < 8


def _kept_wide(x: Any) -> Any:
    return x.as_subclass(WideTime) if type(x) is Tensor and x.dtype == torch.float64 else x


def wide_time(t: Tensor) -> Tensor:
    """A float64 tensor as a `WideTime`. The tracer sees this as one operation."""
    if isinstance(t, WideTime):
        return t
    if has_torch_function_unary(t):
        return handle_torch_function(wide_time, (t,), t)
    return t.as_subclass(WideTime)
