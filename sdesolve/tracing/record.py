"""Records what a function does with its tensor arguments, as it runs on real tensors.

Every solve records afresh, so a trace is never stale. Operations that do not involve the arguments just run, under
autograd: their results, like parameters and Python numbers, become run-time inputs of the kernel. A function mode,
unlike a dispatch mode, also sees `.numpy()`, `.item()` and `bool()`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..equations.derivatives import along
from .rules import RULES
from .symbols import Unfusable

_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype", "device", "layout"}
_METADATA |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_tensor", "is_meta"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_RANDOM = re.compile(
    r"rand|dropout|rrelu|gumbel|standard_gamma|dirichlet|^(normal|uniform|bernoulli|poisson|multinomial)"
)
_VALUES = {"bool", "item", "int", "index", "tolist", "is_nonzero", "equal", "allclose", "repr", "format"}
_INDEXING = {"getitem": (1,), "setitem": (1,), "index_select": (2, "index")}
_SEQUENCES, _FLOATS, _INTEGERS = (tuple, list), (float, np.floating), (int, np.integer)
_INDEX_ARRAYS = Tensor, np.ndarray, list, range, bool


class Ref(NamedTuple):
    """An argument: a traced "value", a constant "tensor", a "number", or a literal "slice" or "index"."""

    kind: str
    key: Any


class Call(NamedTuple):
    """`results` has the shape and dtype of each tensor returned. They are numbered on from the earlier values."""

    name: str
    args: tuple
    kwargs: tuple
    results: tuple[tuple[torch.Size, torch.dtype], ...]


class Tape(NamedTuple):
    """One function's calls. Its arguments are the first values."""

    arguments: tuple[torch.Size, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Ref, ...]


@functools.cache
def _describe(func: Any) -> tuple[str, bool]:
    """An operation's name among the rules, and whether it writes to its first argument."""
    name = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return func.__self__.__name__ + "=" * (name == "__set__"), name == "__set__"
    if name == "__float__":  # not the method float()
        return "item", False
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if name in ("__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__"):
        name, writes = name[3:], True
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return "if" if func is Tensor.where else name, writes


@functools.cache
def _value(number: int) -> Ref:
    return Ref("value", number)


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Recorder(TorchFunctionMode):
    """Records several functions, which share `tensors` and `numbers`. It refuses before an offending operation runs."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.outside: dict[int, Tensor] = {}  # tensors that no recorded operation made
        self.plain: list[Any] = []  # the other arguments of all calls
        self._tensor_refs: dict[int, Ref] = {}
        self._made: dict[int, Tensor] = {}  # holding them keeps their ids unique
        self._refused: Unfusable | None = None
        self._merge_repeats = True

    def record(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Tape:
        self._arguments, self._grad = arguments, torch.is_grad_enabled()
        self._values = {id(x): _value(n) for n, x in enumerate(arguments)}
        self._count, self._stale = len(arguments), set[int]()
        self._calls: list[Call] = []
        with self:
            results = function(*arguments)
        if self._refused:  # the user's code caught it
            raise self._refused
        outputs = self._encode(results, False)
        return Tape(tuple(x.shape for x in arguments), tuple(self._calls), outputs)

    def release(self) -> None:
        """Free the intermediate tensors, after the last function."""
        self._made.clear()

    def _refuse(self, reason: str) -> Unfusable:
        self._refused = Unfusable(reason)
        return self._refused

    def _scan(self, items: Any) -> bool:
        """Whether any of these is traced. Notes the tensors that come from outside."""
        traced = False
        for x in items:
            if isinstance(x, Tensor):
                if id(x) in self._stale:
                    raise self._refuse("it reads a view of a tensor that it has since written to")
                if id(x) in self._values:
                    traced = True
                elif id(x) not in self._made:
                    self.outside[id(x)] = x
                    if x.requires_grad and x.layout == torch.strided and 0 in x.stride():
                        self._merge_repeats = False  # each repeat is owed its own gradient
            elif isinstance(x, _SEQUENCES):
                traced |= self._scan(x)
            else:
                self.plain.append(x)
        return traced

    def _encode(self, x: Any, numbers: bool) -> Any:
        if isinstance(x, Tensor):
            if id(x) in self._values and id(x) not in self._stale:
                return self._values[id(x)]
            if id(x) not in self._tensor_refs or id(x) in self._stale:
                self._scan([x])
                if x.layout != torch.strided or x.is_complex() or type(x) not in (Tensor, torch.nn.Parameter):
                    raise self._refuse("it uses a sparse, complex or subclassed tensor")
                repeated = tuple([stride == 0 and self._merge_repeats for stride in x.stride()])
                self._tensor_refs[id(x)] = Ref("tensor", (len(self.tensors), x.shape, repeated, x.dtype == torch.bool))
                self.tensors.append(x)
            return self._tensor_refs[id(x)]
        if isinstance(x, _SEQUENCES):
            return tuple([self._encode(item, numbers) for item in x])
        if isinstance(x, _FLOATS) or (numbers and isinstance(x, _INTEGERS) and type(x) is not bool):
            self.numbers.append(float(x))
            return Ref("number", len(self.numbers) - 1)
        if isinstance(x, np.ndarray):
            raise self._refuse("it mixes tensors with NumPy arrays")
        return x

    def _encode_index(self, x: Any) -> Any:
        """Indices shape the kernel, so their values are part of the record."""
        if isinstance(x, tuple):
            return tuple([self._encode_index(item) for item in x])
        if isinstance(x, slice):
            return Ref("slice", self._encode_index((x.start, x.stop, x.step)))
        if isinstance(x, _INDEX_ARRAYS):
            if self._scan([x]):
                raise self._refuse("it indexes by a value that depends on t or y")
            index = torch.as_tensor(x)
            return Ref("index", (index.shape, index.dtype, tuple(index.flatten().tolist())))
        return x

    def _prepare_write(self, target: Tensor, traced: bool) -> None:
        """Allow writing only to a tensor of the function's own, and keep what was recorded of it unchanged."""
        storage = _storage(target)
        if any(_storage(x) == storage for x in (*self._arguments, *self.outside.values())):
            raise self._refuse("it changes its arguments, or a tensor from outside, in place")
        aliases = {key for key, x in self._made.items() if x is not target and _storage(x) == storage}
        if traced:
            self._stale |= aliases
        else:
            self._stale |= aliases & self._values.keys()
        for n, x in enumerate(self.tensors):
            if _storage(x) == storage:
                self.tensors[n] = x.clone()
                self._tensor_refs.pop(id(x), None)

    def _note(self, name: str, args: tuple, kwargs: tuple, result: Any) -> None:
        described = []
        for x in result if isinstance(result, _SEQUENCES) else (result,):
            if not isinstance(x, Tensor):
                raise self._refuse(f"it calls {name} in a way that returns no tensor")
            described.append((x.shape, x.dtype))
            self._made[id(x)], self._values[id(x)] = x, _value(self._count)
            self._count += 1
        self._calls.append(Call(name, args, kwargs, tuple(described)))

    def _along(self, g: Callable[..., Tensor], t: Tensor, y: Tensor, v: Tensor) -> Tensor:
        with self:
            value = g(t, y)
        result = torch.zeros_like(value)  # only the shapes matter in a recording
        if self._scan([value]):
            self._note("along", self._encode((value, y, v), False), (), result)
        self._made[id(result)] = result
        return result

    def _constant(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if "empty" in name:
            result.zero_()
        for x in result if isinstance(result, _SEQUENCES) else [result]:
            if isinstance(x, Tensor) and id(x) not in self.outside:
                self._made[id(x)] = x
        return result

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, writes = _describe(func)
        kwargs = kwargs or {}
        if name in _METADATA:
            return func(*args, **kwargs)
        if func is along:
            return self._along(*args)
        if kwargs.get("out") is not None:
            raise self._refuse(f"it calls {name} with out=")
        if name not in RULES or "dropout" in name:
            if "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", 0.5)):
                return args[0]
            if _RANDOM.search(name) or (writes and name in ("exponential", "cauchy", "log_normal", "geometric")):
                raise self._refuse(f"it draws random numbers ({name})")
        inputs = args[1:] if name in _FACTORIES else args[:1] if name in ("to", "type_as") else args
        traced = self._scan((*inputs, *kwargs.values()) if kwargs else inputs)
        writes = writes or kwargs.get("inplace", False)
        if not traced:
            if writes:
                self._prepare_write(args[0], False)
            return self._constant(name, func, args, kwargs)
        if name not in RULES:
            if name in _VALUES:
                raise self._refuse("it turns t or y into a Python value, or branches on one; use torch.where")
            raise self._refuse("it goes through NumPy" if name in ("numpy", "array") else f"{name} has no fused form")
        if torch.is_grad_enabled() != self._grad:
            raise self._refuse("it switches gradients on or off, or uses a custom autograd.Function")
        call = self._encode_call(name, args, kwargs)
        if writes:
            self._prepare_write(args[0], True)
        result = func(*args, **kwargs)
        self._note(name, *call, args[0] if name == "setitem" else result)
        return result

    def _encode_argument(self, name: str, place: int | str, x: Any) -> Any:
        rule = RULES[name]
        if place in rule.literal and isinstance(x, int | float) and rule.special(x):
            return x
        if place in _INDEXING.get(name, ()):
            return self._encode_index(x)
        return self._encode(x, rule.numbers is True or place in rule.numbers)

    def _encode_call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, tuple]:
        values = self._values
        placed = tuple([values.get(id(x)) or self._encode_argument(name, n, x) for n, x in enumerate(args)])
        if not kwargs:
            return placed, ()
        keys = [key for key in kwargs if key not in ("inplace", "out")]
        return placed, tuple([(key, self._encode_argument(name, key, kwargs[key])) for key in keys])
