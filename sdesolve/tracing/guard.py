"""Is an SDE as it was when it was recorded? A guard answers in microseconds, and keeps none of its objects alive.

It holds a route through all that the SDE's functions can reach, with the class and the plain values of each object on
it. Where those are the same, a pure function does the same operations, on the tensors that the route now leads to.
"""

from __future__ import annotations

import builtins
import functools
import gc
import types
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .names import lookups_of
from .reach import ATOMS, Reach, compares, in_library, layout_of

_MOST_OBJECTS = 1000

_INERT_BUILTINS = {"abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "map"}
_INERT_BUILTINS |= {"max", "min", "pow", "range", "reversed", "round", "slice", "sum", "super", "tuple", "zip"}
_INERT_MODULES = {"math", "numpy", "torch", "torch.autograd", "torch.func", "torch.linalg", "torch.special"}
_INERT_MODULES |= {"torch.functional", "torch.nn", "torch.nn.functional"}
_INERT_HOMES = {"math", "torch", "torch.autograd", "torch.autograd.grad_mode", "torch.func"}
_INERT_HOMES |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch.functional", "torch.nn.functional"}
_SETTINGS = "get_", "set_", "is_", "are_", "initial_"
_LAYER_HOMES = "torch.nn.modules.", "sdesolve.equations.sde", "builtins", "abc"
_NUMBERS = int, float, complex, np.int64, np.float32, np.float64
_HOLDERS = types.MethodType, functools.partial, property, staticmethod, classmethod


class _Stop(NamedTuple):
    """One object on the route. Of the parts that `read` gives, the `fixed` are compared and the `onward` visited."""

    place: int
    read: Callable[[Any], list[Any]]
    classes: list[type]
    fixed: list[bool]
    values: list[Any]
    onward: list[bool]


def _read_items(x: dict) -> list[Any]:
    return [*x, *x.values()]


def _read_instance(x: Any) -> list[Any]:
    return _read_items(vars(x))


def _attributes(x: Any) -> dict[str, Any]:
    found = vars(x)
    if isinstance(x, nn.Module):
        return found | found["_modules"] | found["_parameters"] | found["_buffers"]
    return found


def _read_layer(x: nn.Module) -> list[Any]:
    attributes = _attributes(x)
    hooks = [*attributes["_forward_hooks"].values(), *attributes["_forward_pre_hooks"].values()]
    backward_hooks = len(attributes["_backward_hooks"]) + len(attributes["_backward_pre_hooks"])
    return [*attributes, *attributes.values(), *hooks, type(x).forward, backward_hooks]


def _read_tensor(x: Tensor) -> list[Any]:
    return [x.shape, x.dtype, x.device, x.requires_grad, *x.stride()]


def _read_array(x: np.ndarray) -> list[Any]:
    return [x.dtype.str, x.tobytes() if x.size <= _MOST_OBJECTS else None, *x.shape]


def _read_class(cls: type) -> list[Any]:
    return [*vars(cls).values()]


def _read_function(names: Sequence[str], x: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in x.__closure__ or ()]
    return [x.__code__, x.__defaults__, x.__kwdefaults__, x.__dict__ or None, *cells, *map(x.__globals__.get, names)]


def _read_module(names: Sequence[str], module: types.ModuleType) -> list[Any]:
    return [*map(vars(module).get, names)]


def _read_holder(x: Any) -> list[Any]:
    return [part for part in gc.get_referents(x) if part is not type(x)]


def _is_inert(x: Any) -> bool:
    """Whether a library's function or class is known to depend on nothing but its arguments."""
    home = str(getattr(x, "__module__", None))
    if isinstance(x, np.ufunc) or home.startswith("torch.nn.modules."):
        return True
    return home in _INERT_HOMES and not x.__name__.startswith(_SETTINGS)


def _is_comparable(x: Any) -> bool:
    """Whether `==` gives a plain answer for it, which arrays and tensors do not."""
    if type(x) in (list, tuple, dict):
        return all(map(_is_comparable, x.values() if type(x) is dict else x))
    return not isinstance(x, np.ndarray | Tensor | types.FunctionType)


def _unnamed_places(x: Any, reach: Reach) -> set[int]:
    """Where an instance's parts are attributes that no code names, which may change freely. They follow the keys."""
    if not layout_of(type(x)).by_name:
        return set()
    attributes = _attributes(x)
    return {
        place
        for place, (key, value) in enumerate(attributes.items(), len(attributes))
        if key not in reach.attributes and not (compares(x) and _is_comparable(value))
    }


def _is_library_code(x: Any) -> bool:
    if isinstance(x, types.FunctionType):
        return in_library(x.__globals__.get("__name__")) and not x.__closure__
    if isinstance(x, types.BuiltinFunctionType):
        return x.__module__ is not None
    return isinstance(x, np.ufunc) or (isinstance(x, type) and not layout_of(x).users)


class Guard:
    """`names` are the attributes that the solver looks up. Without `numbers`, ints and floats are not compared.

    The guard is `whole` if it covers all that the functions can depend on: they reach only plain containers, instances,
    layers and tensors, and call only those parts of libraries that have no state.
    """

    def __init__(self, sde: Any, names: Collection[str], numbers: bool) -> None:
        reach = Reach([sde], names)
        self.whole = reach.walk(_MOST_OBJECTS, thorough=False) and not reach.looks_up_unnamed
        self._stops: list[_Stop] = []
        self._classes = list(reach.found["class"])
        self._twins: list[tuple[int, int]] = []
        self._tensors: list[bool] = []
        objects = [sde, *self._classes]
        places: dict[int, int] = {}
        for place, x in enumerate(objects):  # which grows
            first = places.setdefault(id(x), place) == place
            if not first:
                self._twins.append((places[id(x)], place))
            elif place < 4 * _MOST_OBJECTS and (read := self._reader(x, reach)):
                objects += self._add_stop(place, x, read, reach, numbers)
            else:
                self.whole = False
            self._tensors.append(first and isinstance(x, Tensor))
        self._distinct = len(places)

    def _reader(self, x: Any, reach: Reach) -> Callable[[Any], list[Any]] | None:
        cls, layout = type(x), layout_of(type(x))
        if cls in (list, tuple, dict) and len(x) > _MOST_OBJECTS:
            return None
        if cls in (list, tuple):
            return list
        if cls is dict:
            return _read_items
        if cls is np.ndarray:
            return _read_array if x.size <= _MOST_OBJECTS and x.dtype.kind in "biuf" else None
        if cls in _HOLDERS:
            return _read_holder
        if cls in (Tensor, nn.Parameter):
            return None if x.is_sparse or vars(x).keys() & reach.attributes else _read_tensor
        if isinstance(x, type):
            return _read_class
        if cls is types.ModuleType:
            self.whole &= x.__name__ in _INERT_MODULES or not in_library(x.__name__)
            return functools.partial(_read_module, sorted(vars(x).keys() & reach.attributes))
        if cls is types.FunctionType and not in_library(x.__globals__.get("__name__")):
            lookups = lookups_of(x.__code__)
            called = (lookups.variables - x.__globals__.keys()) & vars(builtins).keys()
            self.whole &= not lookups.imports and all(name in _INERT_BUILTINS or "Error" in name for name in called)
            return functools.partial(_read_function, sorted(lookups.variables))
        if layout.kind != "object" or layout.slots:
            return None
        if isinstance(x, nn.Module):
            libraries = [base for base in cls.__mro__ if base not in layout.users]
            self.whole &= all(base.__module__.startswith(_LAYER_HOMES) for base in libraries)
            return _read_layer if "_modules" in vars(x) else None
        return _read_instance if layout.by_name or cls is types.SimpleNamespace else None

    def _add_stop(self, place: int, x: Any, read: Callable[[Any], list[Any]], reach: Reach, numbers: bool) -> list[Any]:
        """Returns the objects that the route goes on to."""
        parts = read(x)
        unnamed = _unnamed_places(x, reach) if read in (_read_instance, _read_layer) else set()
        keys = len(x) if read is _read_items else 0
        fixed, onward = [False] * len(parts), [False] * len(parts)
        for n, part in enumerate(parts):
            if n in unnamed:
                continue
            if type(part) in ATOMS:
                fixed[n] = numbers or type(part) not in _NUMBERS or n < keys or read is _read_tensor
            elif isinstance(part, types.CodeType):
                fixed[n] = True
            elif read is _read_class and id(part) not in reach.seen:  # a method that no code names
                continue
            elif _is_library_code(part):
                fixed[n] = True
                self.whole &= _is_inert(part)
            elif read is not _read_layer or id(part) in reach.seen:  # and so not one of a layer's own tables
                fixed[n] = isinstance(part, type)  # code may tell two classes apart that hold the same
                onward[n] = True
        self._stops.append(_Stop(place, read, list(map(type, parts)), fixed, list(compress(parts, fixed)), onward))
        return list(compress(parts, onward))

    def tensors(self, sde: Any) -> list[Tensor] | None:
        """The tensors that an SDE of the same class reaches, in the route's order, or None if it is not as it was."""
        objects = [sde, *self._classes]
        try:
            for place, read, classes, fixed, values, onward in self._stops:
                parts = read(objects[place])
                if [*map(type, parts)] != classes or [*compress(parts, fixed)] != values:
                    return None
                objects += compress(parts, onward)
        except (ValueError, KeyError, RuntimeError):  # an empty cell, a bare module or a sparse tensor
            return None
        for first, second in self._twins:
            if objects[first] is not objects[second]:
                return None
        if len({*map(id, objects)}) != self._distinct:  # two objects have become one, which `is` can tell
            return None
        return [*compress(objects, self._tensors)]
