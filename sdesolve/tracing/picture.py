"""A picture of the Python state that some functions can reach. While it stays the same, so does what they launch."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_OBJECTS, MAX_BYTES = 100_000, 1 << 20
"""Beyond this many objects, or bytes in one array on the host, a picture would cost more than a replay saves."""

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
_COLLECTIONS = list, tuple, set, frozenset, collections.deque
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "triton", "sdesolve", "sdekernels"}
"""Packages whose globals and classes are taken to be constant. Their instances are looked into."""

_MACHINERY = ("torch._", "triton.", "logging", "threading")
"""Modules whose objects change as they work, without changing any result."""


class Unreplayable(Exception):
    """A CUDA graph might not do what the function does. The message completes "because ..."."""


@functools.cache
def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code may look up, by name or by a string."""
    nested = (name for x in code.co_consts if isinstance(x, types.CodeType) for name in _names(x))
    return *code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier()), *nested


def _settings() -> tuple:
    """Torch's own state that decides which kernels run."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    )


class Picture:
    """Follows closures, attributes and containers, and those globals, methods and class attributes that code names.

    A tensor on a device counts by its address and version: a graph reads its contents afresh. The picture keeps all
    that it saw alive, so that no identity or address is used twice.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.marks: list[Any] = [_settings()]
        self.storages: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._named, self._scopes = {"forward", "backward"}, list[Any]()
        pending = list(roots)
        while pending:
            self._follow(pending)
            pending = self._newly_named()

    def _follow(self, pending: list[Any]) -> None:
        marks, seen = self.marks, self._seen
        while pending:
            x = pending.pop()
            if type(x) in _ATOMS:
                marks.append(x)
            elif id(x) in seen:
                marks.append(id(x))
            else:
                seen[id(x)] = x
                pending += self._parts(x)
                if len(marks) + len(pending) > MAX_OBJECTS:
                    raise Unreplayable(f"it can reach more than {MAX_OBJECTS:,} Python objects")

    def _newly_named(self) -> list[Any]:
        """Takes from the classes and modules seen so far whatever the code seen so far may look up in them."""
        found = []
        for scope in self._scopes:
            found += [scope.pop(name) for name in list(scope) if name in self._named or _is_hook(name, scope[name])]
        return found

    def _parts(self, x: Any) -> Iterable[Any]:
        """Marks an object, and returns those that it holds."""
        kind = type(x)
        if kind is dict or kind is collections.OrderedDict:
            self.marks.append(len(x))
            return (*x, *x.values()) if x else ()
        if kind in _COLLECTIONS:
            self.marks.append(len(x))
            return x
        self.marks.append(id(x))
        if isinstance(x, Tensor):
            self._mark_tensor(x)
            return ()
        if isinstance(x, types.FunctionType):
            return self._of_function(x)
        if isinstance(x, type | types.ModuleType):
            if _in_library(x.__module__ if isinstance(x, type) else x.__name__):
                return ()
            self._scopes.append(dict(vars(x)))
            return x.__bases__ if isinstance(x, type) else ()
        if kind.__module__.startswith(_MACHINERY) and not isinstance(x, torch.nn.Module):
            return ()
        return self._of_instance(x)

    def _mark_tensor(self, x: Tensor) -> None:
        if x.layout != torch.strided or type(x) not in (Tensor, torch.nn.Parameter):
            raise Unreplayable("it can reach a sparse or subclassed tensor")
        version = None if x.is_inference() else x._version
        self.marks.append((x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad, version))
        self.storages.add(x.untyped_storage().data_ptr())
        if x.is_cpu:
            self._mark_contents(x.nbytes, x.tolist)

    def _mark_contents(self, size: int, read: Any) -> None:
        if size > MAX_BYTES:
            raise Unreplayable(f"it can reach an array of more than {MAX_BYTES:,} bytes on the host")
        self.marks.append(pickle.dumps(read()))

    def _of_function(self, x: types.FunctionType) -> Iterator[Any]:
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # a cell that is not yet filled
                yield cell.cell_contents
        if not _in_library(x.__globals__.get("__name__")):
            names = _names(x.__code__)
            self._named.update(names)
            yield from (x.__defaults__, x.__kwdefaults__, vars(x))
            yield from (x.__globals__[name] for name in names if name in x.__globals__)

    def _of_instance(self, x: Any) -> Iterator[Any]:
        kind: type = type(x)
        yield kind
        if isinstance(x, types.MethodType | types.BuiltinMethodType):
            yield from (x.__self__, getattr(x, "__func__", None))
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, property):
            yield x.fget
        elif isinstance(x, staticmethod | classmethod):
            yield x.__func__
        elif isinstance(x, weakref.ref):
            yield x()
        elif isinstance(x, np.ndarray):
            self._mark_contents(x.nbytes, x.tobytes)
        elif isinstance(x, (dict, *_COLLECTIONS)):
            yield dict(x) if isinstance(x, dict) else list(x)
        elif isinstance(x, Iterator):
            raise Unreplayable("it can reach an iterator")
        elif not hasattr(x, "__dict__") and not hasattr(x, "__slots__"):  # a C object, such as a random generator
            with contextlib.suppress(TypeError, pickle.PicklingError):
                self.marks.append(pickle.dumps(x))
        yield getattr(x, "__dict__", None)
        yield from (getattr(x, name, None) for name in _slots(kind))


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    scopes = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for scope in scopes for name, x in scope.items() if isinstance(x, types.MemberDescriptorType)]


def _is_hook(name: str, value: Any) -> bool:
    """Whether Python may call this without its being named, as it does `__call__` and `__mul__`."""
    return name.startswith("__") and name not in ("__init__", "__post_init__") and isinstance(value, types.FunctionType)
