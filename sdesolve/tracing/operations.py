"""What is known of a torch operation from its name: what to call it, and what it may change."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import wrappers
from .rules import RULES
from .tape import Operation

METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype", "device", "layout"}
METADATA |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_tensor", "is_meta"}
"""Questions about a tensor whose answers do not depend on its values."""

SILENT_WRITERS = {"batch_norm", "instance_norm", "numpy", "array"}
"""Operations that write to their arguments, or let NumPy do so, though their names do not say it."""


@functools.cache
def describe(func: Any) -> tuple[str, bool]:
    """An operation's name among the rules, and whether it writes to its first argument."""
    name = getattr(func, "__name__", repr(func))
    if name == "__get__":
        return func.__self__.__name__, False
    if name == "__set__":
        return f"{func.__self__.__name__}=", True
    if name == "__float__":  # not the method float()
        return "item", False
    if func is Tensor.where:  # whose arguments are in another order than torch.where's
        return "if", False
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if name in ("__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__", "__imod__", "__ilshift__", "__irshift__"):
        name, writes = name[3:], True
    return name.strip("_").removeprefix("special_").removeprefix("linalg_"), writes


def written_to(operation: Operation) -> Tensor | None:
    """The tensor that an operation wrote to, if any."""
    writes = describe(operation.func)[1] or operation.kwargs.get("inplace", False)
    return operation.args[0] if writes and operation.args and isinstance(operation.args[0], Tensor) else None


@functools.cache
def may_draw(name: str) -> bool:
    """Whether an operation may use a random generator: torch says that it does, or does not know it."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return name not in RULES or "dropout" in name
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in packet.overloads())


def storage_of(x: Tensor) -> int:
    x = wrappers.innermost(x)
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
