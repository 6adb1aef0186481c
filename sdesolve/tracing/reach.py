"""The Python objects that some functions can reach, nearest first, sorted by the kind of state that they hold.

The walk follows closures, containers and whatever the code that it meets may look up by name: globals, and the
attributes of modules, classes and instances. So a data set that lies beside the drift, unnamed, costs nothing.
Library code is not read. Its objects are followed whole instead.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import contextvars
import datetime
import functools
import gc
import hashlib
import marshal
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .names import ANY_ATTRIBUTE, ANY_LAYER, ANY_VARIABLE, MODULE_TABLES, lookups_of

MAX_OBJECTS = 200_000
"""Functions that reach more objects than this, numbers and strings apart, are not looked into."""

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
    | {np.bool_, np.int64, np.float32, np.float64}
)

_LONG = 4096
"""Containers and arrays with more items than this are left for last."""

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "numba", "torch", "triton", "sdesolve", "sdekernels"}
_LIBRARIES |= {"pandas", "xarray", "cftime", "scipy", "matplotlib", "tqdm"}

_MACHINERY = ("torch._", "triton.", "numba.", "logging", "_thread", "threading", "abc", "_abc", "typing")
"""Modules whose objects change as they work, without changing any result."""

_PASSIVE_BASES = {"builtins", "abc", "typing", "torch.nn.modules.module", "sdesolve.equations.sde"}
"""Modules whose classes do not touch the attributes that a subclass adds."""

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks"

_OUTSIDE_WORLD = {
    id(source): source
    for source in (
        *(getattr(time, clock + unit) for clock in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")),
        *(time.process_time, datetime.datetime, datetime.date, os.urandom, open, input),
        *(secrets.choice, secrets.randbelow, secrets.randbits, secrets.token_bytes, uuid.uuid1, uuid.uuid4),
        *(random.Random, random.SystemRandom, np.random.default_rng, np.random.RandomState, np.random.Generator),
        *(np.load, np.loadtxt, torch.load, torch.seed),
    )
}
"""Clocks, fresh entropy and files: what they give leaves no trace in any object."""

_ONLOOKERS = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__del__", "__copy__"}
_ONLOOKERS |= {"__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
_ONLOOKERS |= {"__replace__", "__annotate_func__"}
"""Methods that name all of an instance's attributes, as a dataclass's do, and call none of them in a solve."""

_UNWATCHED = "modules", "stdout", "stderr"
"""The attributes of `sys` that are never followed."""

_LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # from Python 3.15 on

_KINDS: tuple[tuple[Any, str], ...] = (
    (nn.UninitializedParameter | nn.UninitializedBuffer, "lazy layer"),
    (Tensor, "tensor"),
    (dict, "mapping"),
    (list | collections.deque | bytearray | array.array, "sequence"),
    (set, "set"),
    (tuple | frozenset, "tuple"),
    (np.ndarray, "array"),
    (types.FunctionType, "function"),
    (types.BuiltinFunctionType, "builtin"),
    (types.CellType, "cell"),
    (types.ModuleType, "module"),
    (_LAZY_IMPORT, "lazy import"),
    (type, "class"),
    (random.SystemRandom, "source of entropy"),
    (random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator, "generator"),
    (type(functools.cache(len)), "memo"),
    (torch.jit.ScriptFunction | torch.ScriptMethod | torch.jit.ScriptModule, "TorchScript function"),
    (queue.Queue | queue.SimpleQueue, "queue"),
    (threading.Thread, "thread"),
    (threading.local, "thread-local"),
    (contextvars.ContextVar | threading.Event, "setting"),
    (weakref.ref, "weak reference"),
    (types.CodeType | types.FrameType | types.TracebackType, "machinery"),
)

LASTING = "iterator", "lazy layer", "queue", "thread"
"""Kinds whose changes cannot be undone."""

OPAQUE = (
    "TorchScript function",
    "compiled extension",
    "lazy import",
    "source of entropy",
    "clock, file or source of entropy",
)
"""Kinds that work out of sight."""


class Names(NamedTuple):
    """Some entries of a module's globals or an instance's attributes, which need not exist yet."""

    scope: dict[str, Any]
    names: Collection[str]


@functools.cache
def in_library(module: object) -> bool:
    """Whether a module, given by name, is a library's. Some compiled classes have no such name."""
    return not isinstance(module, str | None) or (module or "").partition(".")[0] in _LIBRARIES


class _Layout(NamedTuple):
    """How to read the instances of a class."""

    kind: str
    has_dict: bool
    slots: tuple[str, ...]
    users: tuple[type, ...]  # its classes that are not a library's
    by_name: bool  # whether only those classes' code uses its attributes


def _read_layout(cls: type) -> _Layout:
    kind = next((kind for base, kind in _KINDS if issubclass(cls, base)), "object")
    if kind == "object":
        if isinstance(getattr(cls, "__next__", None), types.WrapperDescriptorType):
            kind = "iterator"
        elif str(cls.__module__).startswith("numba.") and hasattr(cls, "get_compile_result"):
            kind = "compiled extension"  # a jitted function, which has a random generator of its own
        elif str(cls.__module__).startswith(_MACHINERY) and not issubclass(cls, nn.Module):
            kind = "machinery"
    users = tuple(base for base in cls.__mro__ if not in_library(base.__module__))
    by_name = bool(users) and all(base in users or base.__module__ in _PASSIVE_BASES for base in cls.__mro__)
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    slots = tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return _Layout(kind, cls.__dictoffset__ != 0, slots, users, by_name)


layout_of: Callable[[type], _Layout] = functools.lru_cache(256)(_read_layout)


def compares(x: Any) -> bool:
    """Whether `==` may look at its attributes, though no code that is walked names them."""
    return type(x).__eq__ is not object.__eq__


def slots_of(x: Any) -> tuple[str, ...]:
    return layout_of(type(x)).slots


def _setting(x: contextvars.ContextVar | threading.Event) -> Any:
    if isinstance(x, threading.Event):
        return x.is_set()
    try:
        return x.get()
    except LookupError:
        return None


def _finish_imports(scope: dict[str, Any], names: Iterable[str]) -> None:
    """Load what `lazy import` has put off, as the first use would, so that its state is seen before that use."""
    for name in names:
        if isinstance(scope.get(name), _LAZY_IMPORT):
            with contextlib.suppress(ImportError):  # It may serve a branch that is never taken.
                scope[name] = scope[name].resolve()


_bytes_of = functools.lru_cache(4096)(marshal.dumps)  # Without the cache, equal code may give other bytes.


def _contents(x: Any) -> Iterable[Any]:
    """What tells an object from another of its class, apart from the attributes that are looked up by name."""
    layout = layout_of(type(x))
    if layout.kind == "setting":
        return (_setting(x),)
    if isinstance(x, types.FunctionType):
        return _bytes_of(x.__code__), x.__defaults__, x.__kwdefaults__, *(x.__closure__ or ())
    if layout.kind in ("builtin", "class", "module"):
        return getattr(x, "__qualname__", x.__name__), getattr(x, "__module__", None), getattr(x, "__self__", None)
    if isinstance(x, nn.Module):
        tables = [vars(x).get(name) or {} for name in (*MODULE_TABLES, *_MODULE_HOOKS)]
        return [part for table in (vars(x), *tables) for item in table.items() for part in item]
    if layout.kind == "mapping":
        return *x, *x.values()
    if layout.kind in ("sequence", "tuple", "set"):
        return x
    if layout.kind == "array" and x.dtype == object:
        return x.ravel().tolist()
    if layout.kind == "array":
        return str((x.dtype, x.shape)), hashlib.sha1(x.tobytes()).digest()
    if layout.kind == "tensor":
        return x.shape, x.dtype, x.device
    if layout.kind == "machinery" or (layout.by_name and not layout.slots and not compares(x)):
        return ()
    return gc.get_referents(x) or [repr(x)]  # such as a Decimal


class Reach:
    """`found[kind]` lists the objects of each kind that `walk` has met so far.

    `attributes` are those that the code met so far may look up, beginning with `names`.
    """

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = ()) -> None:
        self.found: dict[str, list[Any]] = collections.defaultdict(list)
        self.seen: dict[int, Any] = {id(getattr(sys, name)): None for name in _UNWATCHED}
        self._pending = collections.deque(roots)
        self.long: list[Any] = []  # the containers that are left for a thorough walk
        self.attributes = {"forward", "backward", *names}
        self._scopes: list[Mapping[str, Any]] = []
        self._tables: list[Mapping[str, Any]] = []  # the scopes of layers' parts that have not been followed whole
        self._classes: set[type] = set()
        self._searched = 0, 0  # how many scopes, for how many attributes
        self._thorough = False
        if nn.modules.module._has_any_global_hook():
            self._pending += [getattr(nn.modules.module, f"_global{hooks}") for hooks in _MODULE_HOOKS]

    @property
    def looks_up_unnamed(self) -> bool:
        return not (self.attributes.isdisjoint(ANY_ATTRIBUTE) and self.attributes.isdisjoint(ANY_LAYER))

    def leave_out_unnamed(self) -> None:
        """After the walk: of the attributes of users' instances, file only those that some code names."""
        if not self.looks_up_unnamed:
            by_name = {id(scope) for scope in self._scopes}
            self.found["names"] += [Names(x, self.attributes) for x in self.found["mapping"] if id(x) in by_name]
            self.found["mapping"] = [x for x in self.found["mapping"] if id(x) not in by_name]

    def walk(self, most: int, thorough: bool) -> bool:
        """Go on to `most` objects in all, into long containers too if `thorough`. Returns whether that was all."""
        pending, seen = self._pending, self.seen
        if thorough:
            self._thorough = True
            while self.long:
                pending.append(seen.pop(id(self.long.pop())))
        while pending or self._follow_names():
            if len(seen) > most:
                return False
            x = pending.popleft()
            if id(x) not in seen:
                seen[id(x)] = x
                if parts := self._visit(x):
                    pending += [part for part in parts if type(part) not in ATOMS]
        return not self.long

    def fingerprint(self) -> list[Any]:
        """Each object that was met, by its class and its parts. Objects count by their places in the walk."""
        places = {key: [place] for place, key in enumerate(self.seen)}

        def marks(parts: Iterable[Any]) -> list[Any]:
            return [x if type(x) in ATOMS else places.get(id(x)) for x in parts]

        scopes = [*self._scopes, *(names.scope for names in self.found["names"])]
        names = self.attributes.union(*(names.names for names in self.found["names"]))
        everything = not self.attributes.isdisjoint(ANY_ATTRIBUTE)
        named = [[(k, *marks([x[k]])) for k in sorted(x.keys() if everything else x.keys() & names)] for x in scopes]
        objects = [x for x in self.seen.values() if x is not None]
        return [named, [(type(x).__qualname__, marks(_contents(x))) for x in objects]]

    def _follow_names(self) -> bool:
        """Queue what the code met so far may look up in the scopes met so far. Returns whether there is any."""
        names = self.attributes
        scopes, known = self._searched
        everything = not names.isdisjoint(ANY_ATTRIBUTE)
        if not names.isdisjoint(ANY_LAYER):
            self._pending += [x for table in self._tables for x in table.values() if x is not None]
            self._tables = []
        for scope in self._scopes[scopes if known == len(names) else 0 :]:
            if everything and "__spec__" not in scope:
                values = [value for name, value in scope.items() if name != "__init__"]
            else:
                values = [scope[name] for name in scope.keys() & names]
            self._pending += [x for x in values if type(x) not in ATOMS and id(x) not in self.seen]
        self._searched = len(self._scopes), len(names)
        return bool(self._pending)

    def _visit(self, x: Any) -> Iterable[Any] | None:
        """File an object under its kind, and return the objects that it holds."""
        layout = layout_of(type(x))
        kind = layout.kind
        if id(x) in _OUTSIDE_WORLD:
            kind = "clock, file or source of entropy"
        elif kind in ("mapping", "sequence", "set", "tuple", "array"):
            if not self._thorough and (x.size if kind == "array" else len(x)) > _LONG:
                self.long.append(x)
                return None
            return self._visit_container(x, layout)
        elif kind == "object":
            return self._visit_instance(x, layout)
        elif kind == "function":
            return self._visit_function(x)
        elif kind == "module":
            self._visit_module(x)
            return None
        elif kind == "class":
            return self._visit_called_class(x)
        elif kind == "builtin":
            if x.__module__ is None:  # a method
                return (x.__self__,)
            kind = "machinery" if in_library(x.__module__) else "compiled extension"
        self.found[kind].append(x)
        if kind == "cell":
            return gc.get_referents(x)
        if kind == "thread-local":
            return (x.__dict__,)
        if kind == "memo":
            return (x.__wrapped__,)
        if kind == "setting":
            return (_setting(x),)
        return (x(),) if kind == "weak reference" else None

    def _visit_container(self, x: Any, layout: _Layout) -> Iterable[Any] | None:
        if layout.kind == "array":
            self.found["object array" if x.dtype == object else "array"].append(x)
            return x.ravel().tolist() if x.dtype == object else None
        self.found[layout.kind].append(x)
        items = [*x, *x.values()] if layout.kind == "mapping" else [*x]
        if layout.users or isinstance(x, collections.defaultdict):
            items += self._visit_instance(x, layout)
        return items

    def _visit_instance(self, x: Any, layout: _Layout) -> list[Any]:
        parts = [method for cls in layout.users if cls not in self._classes for method in self._visit_class(cls)]
        if layout.slots:
            self.found["slots"].append(x)
        if isinstance(x, nn.Module):
            return parts + self._visit_layer(x, layout)
        attributes = object.__getattribute__(x, "__dict__") if layout.has_dict else None
        if attributes is not None and layout.by_name:
            self.found["mapping"].append(attributes)
            self._scopes.append(attributes)
        else:
            parts.append(attributes)
        if isinstance(x, np.random.Generator):
            parts.append(x.bit_generator)
        # What it holds in slots or in C: a method's object, a partial's arguments, a tuple's items.
        return parts + [part for part in gc.get_referents(x) if part is not attributes and part is not type(x)]

    def _visit_layer(self, x: nn.Module, layout: _Layout) -> list[Any]:
        """A module has a dozen dictionaries, of which few matter. This is most of a walk's time."""
        attributes = vars(x)
        tables = [attributes[name] for name in MODULE_TABLES if name in attributes]
        hooks = [attributes[name] for name in _MODULE_HOOKS if name in attributes]
        self.found["mapping"] += [attributes, *tables, *hooks]
        parts = [hook for table in hooks if table for hook in table.values()]
        if layout.by_name:
            self._scopes += [attributes, *tables]
            self._tables += tables
            return parts
        parts += [attributes[name] for name in attributes.keys() - _MODULE_FIELDS]
        return parts + [part for table in tables for part in table.values()]

    def _visit_class(self, cls: type) -> list[Any]:
        """Returns the methods that Python calls without their being named, such as `__call__` and `__mul__`."""
        self._classes.add(cls)
        self.found["class"].append(cls)
        self._scopes.append(vars(cls))
        special = [item for item in vars(cls).items() if item[0][:2] == "__" and type(item[1]) is types.FunctionType]
        frozen = getattr(vars(cls).get("__dataclass_params__"), "frozen", False)
        passed_over = _ONLOOKERS | {"__setattr__", "__delattr__"} if frozen else _ONLOOKERS
        return [method for name, method in special if name not in passed_over]

    def _visit_called_class(self, cls: type) -> list[Any]:
        """A class that is held as a value may be called."""
        users = layout_of(cls).users
        for_super = issubclass(cls, nn.Module) and cls in self._classes  # as in super(Layer, self).forward
        parts = [method for base in users if base not in self._classes for method in self._visit_class(base)]
        if not for_super:
            parts += [vars(base).get(name) for base in users for name in ("__init__", "__post_init__")]
        return parts

    def _visit_module(self, module: types.ModuleType) -> None:
        self._scopes.append(vars(module))
        if not in_library(vars(module).get("__name__")):
            self.found["names"].append(Names(vars(module), self.attributes))

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any] | None:
        scope = function.__globals__
        if in_library(scope.get("__name__")):
            return (os.environ,) if function is os.getenv else function.__closure__
        lookups = lookups_of(function.__code__)
        self.attributes |= lookups.attributes
        self.found["function"].append(function)
        variables = lookups.variables
        if not variables.isdisjoint(ANY_VARIABLE):
            variables |= {name for name in scope if not name.startswith("__")}
        _finish_imports(scope, variables)
        self.found["names"].append(Names(scope, variables))
        parts = [scope[name] if name in scope else vars(builtins).get(name) for name in variables]
        parts += [sys.modules.get(name) for name in lookups.imports]
        if "sample" in lookups.attributes:  # which pandas draws from NumPy's generator
            parts.append(np.random.mtrand._rand)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        parts += [cell for name, cell in cells if name != "__class__"]  # which only super() uses
        parts += [function.__defaults__, function.__kwdefaults__, vars(function)]
        return parts
