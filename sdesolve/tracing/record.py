"""Records what a function does with its tensor arguments, as it runs on real tensors.

Every solve records afresh, so a trace is never stale. Operations that do not involve the arguments just run, under
autograd: their results, like parameters and Python numbers, become run-time inputs of the kernel. A function mode,
unlike a dispatch mode, also sees `.numpy()`, `.item()` and `bool()`.

The function always runs to its end. What a kernel could not do is noted as an obstacle, and never raised through it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import wrappers
from .operations import METADATA, SILENT_WRITERS, describe, may_draw, storage_of
from .purity import Snapshot
from .reach import ATOMS, in_library
from .rules import RULES
from .states import MAX_BYTES
from .tape import UNTAPED, Call, Operation, Recording, Ref, interned_tape

_SIZES = {"shape", "size", "numel", "nelement", "len"}
_ENTRIES = {"enter_vmap", "enter_grad", "requires_grad"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "array_wrap"}
_INDEXING = {"getitem": (1,), "setitem": (1,), "index_select": (2, "index")}
_SEQUENCES, _FLOATS, _INTEGERS = (tuple, list), (float, np.floating), (int, np.integer)
_INDEX_ARRAYS = Tensor, np.ndarray, list, range, bool
_LITERALS = *ATOMS, np.integer, np.floating, np.dtype, type(...), torch.layout, torch.memory_format


@functools.cache
def _value(number: int) -> Ref:
    return Ref("value", number)


@functools.cache
def _number(number: int) -> Ref:
    return Ref("number", number)


def _layout(x: Tensor) -> tuple[tuple[int, ...], int]:
    return x.stride(), int(x.storage_offset())


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _place() -> str:
    """The line of the user's code that is running."""
    frame: Any = sys._getframe(1)
    while frame.f_back and in_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
        if frame.f_code is record.__code__:
            return ""
    return f" ({frame.f_code.co_filename}:{frame.f_lineno})"


class Recorder(TorchFunctionMode):
    """Before anything that it cannot tell from a side effect, it has `snapshot` keep what may change."""

    def __init__(self, arguments: Sequence[Tensor], snapshot: Snapshot, locate: bool) -> None:
        super().__init__()
        self.arguments, self.snapshot, self.locate = arguments, snapshot, locate
        self.calls: list[Call] = []
        self.places: list[str] = []
        self.operations: list[Operation] = []
        self.obstacles: list[str] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.outside: dict[int, Tensor] = {}  # tensors that no recorded operation made
        self._made: dict[int, Tensor] = {}  # holding them keeps their ids unique
        self._values = {id(x): _value(n) for n, x in enumerate(arguments)}
        self._count = len(arguments)
        self._tensor_refs: dict[int, Ref] = {}
        self._held: list[Tensor] = []  # likewise, for the keys of `_tensor_refs`
        self._stale: set[int] = set()
        self._behind: dict[int, list[Any]] = {}  # a view's old value, and then each write to its memory since
        self._selected: set[int] = set()  # what a traced mask selected
        self._batched: list[Tensor] = []  # traced tensors under vmap
        self._level = wrappers.current_level()
        self._grad = torch.is_grad_enabled()
        self._differentiated = self._grad  # whether it matters what autograd follows
        self._forward_mode = torch._C._is_fwd_grad_enabled()  # which an autograd.Function switches off
        self._merge_repeats = True

    def _refuse(self, reason: str) -> None:
        self.obstacles.append(reason + _place())

    def _scan(self, items: Any) -> bool:
        """Whether any of these is traced. Notes the tensors that come from outside."""
        traced = False
        for x in items:
            if type(x) in ATOMS:
                continue
            if id(x) in self._values and not (self._stale or self._behind):
                traced = True
            elif isinstance(x, Tensor):
                if id(x) in self._stale:
                    self._refuse("it reads a tensor whose memory it has since written to through detach() or .data")
                if id(x) in self._behind:
                    self._catch_up(x)
                if id(x) not in self._values and id(x) not in self._made:
                    self._meet(x)
                traced |= id(x) in self._values
            elif isinstance(x, _SEQUENCES):
                traced |= self._scan(x)
            elif isinstance(x, slice):
                traced |= self._scan((x.start, x.stop, x.step))
            elif isinstance(x, torch.Generator):
                self._refuse("it draws random numbers")
        return traced

    def _meet(self, x: Tensor) -> None:
        """A tensor that no recorded operation returned. It comes from outside, unless `torch.func` made it."""
        if (inner := wrappers.inside(x, self._level)) is not None:
            self._made[id(x)] = x
            if (axis := wrappers.mapped_axis(x)) is not None:
                self._note("enter_vmap", None, ((self.encode(inner, ()), axis), ()), x)
            elif self._scan([inner]):
                self._note("enter_grad", None, ((self.encode(inner, ()),), ()), x)
        elif self._batched and len(found := wrappers.returned_as(x, self._batched)) == 1:
            ((batched, axis),) = found
            self._note("leave_vmap", None, ((self.encode(batched, ()), axis), ()), x)
        else:
            self.outside[id(x)] = x
            if x.requires_grad and x.layout == torch.strided and 0 in x.stride():
                self._merge_repeats = False  # each repeat is owed its own gradient

    def _catch_up(self, x: Tensor) -> None:
        value, *writes = self._behind.pop(id(x))
        for write in writes:
            self._note("overlay", None, ((value, _layout(x), *write), ()), x)
            value = self._values[id(x)]

    def encode(self, x: Any, numbers: tuple[type, ...]) -> Any:
        """An argument as the tape holds it. Numbers of these types become run-time inputs."""
        if type(x) is float and numbers:
            self.numbers.append(x)
            return _number(len(self.numbers) - 1)
        if isinstance(x, Tensor):
            self._scan([x])
            return self._values.get(id(x)) or self._tensor_refs.get(id(x)) or self._new_constant(x)
        if isinstance(x, _SEQUENCES):
            return tuple([self.encode(item, numbers) for item in x])
        if isinstance(x, numbers) and type(x) is not bool:
            self.numbers.append(float(x))  # type: ignore[arg-type]
            return _number(len(self.numbers) - 1)
        if isinstance(x, _LITERALS):
            return x
        self._refuse(f"it passes a {type(x).__name__} to an operation on t or y; use tensors and numbers")
        return Ref("object", type(x).__name__)

    def _new_constant(self, x: Tensor) -> Ref:
        held = x
        while (inner := wrappers.inside(x, self._level)) is not None:
            x = inner
        if x.layout != torch.strided or x.is_complex() or type(x) not in (Tensor, torch.nn.Parameter):
            self._refuse("it uses a sparse, complex or subclassed tensor")
            return Ref("object", type(x).__name__)
        repeated = tuple([stride == 0 and self._merge_repeats for stride in x.stride()])
        self._held.append(held)
        self._tensor_refs[id(held)] = ref = Ref("tensor", (len(self.tensors), x.shape, repeated, x.dtype))
        self.tensors.append(x)
        return ref

    def _encode_index(self, x: Any, lookup: bool = False) -> Any:
        """Constant indices shape the kernel, so their values are on the tape, unless they are data in a lookup."""
        if isinstance(x, tuple):
            lookup = self._scan(x)
            return tuple([self._encode_index(item, lookup) for item in x])
        if isinstance(x, slice):
            return Ref("slice", self._encode_index((x.start, x.stop, x.step)))
        if not isinstance(x, _INDEX_ARRAYS):
            return x
        if self._scan([x]):
            return self.encode(x, ())
        index = torch.as_tensor(x)
        numbers = index.flatten().tolist()
        if lookup and index is x and numbers != list(range(len(numbers))):
            return self.encode(x, ())
        return Ref("index", (index.shape, index.dtype, tuple(numbers)))

    def _encode_argument(self, name: str, place: int | str, x: Any) -> Any:
        if place in _INDEXING.get(name, ()):
            return self._encode_index(x)
        rule = RULES.get(name)
        if rule is None:
            return self.encode(x, ())
        if place in rule.literal and isinstance(x, int | float) and rule.special(x):
            return x
        return self.encode(x, _FLOATS + _INTEGERS if rule.numbers is True or place in rule.numbers else _FLOATS)

    def _encode_call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, tuple]:
        values = self._values
        placed = tuple([values.get(id(x)) or self._encode_argument(name, n, x) for n, x in enumerate(args)])
        if not kwargs:
            return placed, ()
        keys = [key for key in kwargs if key not in ("inplace", "out")]
        return placed, tuple([(key, self._encode_argument(name, key, kwargs[key])) for key in keys])

    def _prepare_write(self, targets: Any, traced: bool) -> list[int]:
        """A function may write only to tensors of its own. What was recorded of those must stay as it was.

        Returns the other views of that memory which can follow the write.
        """
        following = []
        for target in targets if isinstance(targets, _SEQUENCES) else [targets]:
            if not isinstance(target, Tensor):
                continue
            storage = storage_of(target)
            if any(storage_of(x) == storage for x in (*self.arguments, *self.outside.values())):
                self._refuse("it changes its arguments, or a tensor from outside, in place; write to a clone")
                self.snapshot.keep_contents(target)
            for key, x in list(self._made.items()):
                if storage_of(x) != storage or wrappers.innermost(x) is wrappers.innermost(target):
                    continue
                if traced and _base(x) is _base(target) and wrappers.current_level() == self._level:
                    if key not in self._behind:
                        self._behind[key] = [self._values.get(key) or self._new_constant(x.clone())]
                    following.append(key)
                elif traced or key in self._values:
                    self._stale.add(key)
            for n, x in enumerate(self.tensors):
                if storage_of(x) == storage:
                    self.tensors[n] = x.clone()
                    self._tensor_refs = {key: ref for key, ref in self._tensor_refs.items() if ref.key[0] != n}
        return following

    def _prepare_side_effects(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
        if may_draw(name):
            self.snapshot.keep_generators(self.arguments[0].device)
        if name in SILENT_WRITERS:
            for x in (*args, *kwargs.values()):
                if id(x) not in self._values and isinstance(x, Tensor) and x.nbytes <= MAX_BYTES:
                    self.snapshot.keep_contents(x)
        if kwargs.get("out") is not None:
            self._refuse(f"it calls {name} with out=")
            self._prepare_write(kwargs["out"], True)

    def _note(self, name: str, func: Any, encoded: tuple[tuple, tuple], result: Any, detached: bool = False) -> None:
        described = []
        for x in result if isinstance(result, _SEQUENCES) else (result,):
            if isinstance(x, Tensor):
                key = id(x)
                if detached and (key in self._values or key in self.outside):
                    self._refuse(f"its call of {name} under no_grad returns an operand; use detach()")
                described.append((torch.Size([-1]) if key in self._selected else x.shape, x.dtype))
                self._made[key], self._values[key] = x, _value(self._count)
                self._count += 1
                if wrappers.is_wrapped(x):
                    self._note_wrapped(x, name)
        outcome = result if type(result) is bool else None
        self.calls.append(Call(name, *encoded, tuple(described), func, outcome, detached))
        if self.locate:
            self.places.append(_place())

    def _note_wrapped(self, x: Tensor, name: str) -> None:
        """A transform returns what its result wraps, so that stands for the same value."""
        value = self._values[id(x)]
        while name not in _ENTRIES and (inner := wrappers.inside(x, self._level)) is not None:
            if wrappers.mapped_axis(x) is not None:
                self._batched = [other for other in self._batched if other is not x] + [x]
                return
            x = inner
            self._made[id(x)], self._values[id(x)] = x, value

    def _track(self, x: Tensor) -> Tensor:
        """`requires_grad_()`, which changes no values, and so is allowed on the arguments."""
        self._differentiated = True
        if not x.requires_grad:
            self._note("requires_grad", None, ((self.encode(x, ()),), ()), x.requires_grad_())
        return x

    def _along(self, func: Any, g: Callable[..., Tensor], t: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The derivative of g in a direction, as one call."""
        before, self._differentiated = self._differentiated, True
        with torch.enable_grad(), self:
            value = g(t, y)
        self._differentiated = before
        result = torch.zeros_like(value)  # only the shapes matter in a recording
        self._made[id(result)] = result
        if not self._scan([value]):
            return self._untaped(func, (value, y, v), {}, result)
        encoded = self.encode((value, y, v), ())
        self.operations.append(Operation(func, (value, y, v), {}, result, len(self.calls)))
        self._note("along", func, (encoded, ()), result)
        return result

    def _untaped(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        self.operations.append(Operation(func, args, kwargs, result, UNTAPED))
        return result

    def _constant(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if "empty" in name:  # so that two recordings agree
            result.zero_()
        for x in result if isinstance(result, _SEQUENCES) else [result]:
            if isinstance(x, Tensor) and id(x) not in self.outside:
                self._made[id(x)] = x
        self.operations.append(Operation(func, args, kwargs, result, None))
        return result

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, writes = describe(func)
        kwargs = kwargs or {}
        if name in METADATA:
            if self._selected and name in _SIZES and id(args[0]) in self._selected:
                self._refuse("it counts what a mask selects; use mask.sum(1) and torch.where")
            return func(*args, **kwargs)
        if name == "along":
            return self._along(func, *args)
        if "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", 0.5)):
            return self._untaped(func, args, kwargs, args[0])
        inputs = args[1:] if name in _FACTORIES else args[:1] if name in ("to", "type_as") else args
        traced = self._scan((*inputs, *kwargs.values()) if kwargs else inputs)
        if kwargs or may_draw(name) or name in SILENT_WRITERS:
            self._prepare_side_effects(name, args, kwargs)
        writes = writes or kwargs.get("inplace", False)
        target: Any = args[0] if args else next(iter(kwargs.values()), None)
        if not traced:
            if writes:
                self._prepare_write(target, False)
            return self._constant(name, func, args, kwargs)
        if name == "requires_grad" and not writes:
            # Code asks this to keep a gradient that y has on later steps, though the recorded y has none.
            if self._grad and target.dim() and target.is_floating_point():
                self._track(target)
            return self._untaped(func, args, kwargs, target.requires_grad)
        if name in ("requires_grad", "requires_grad=") and all((*args[1:], *kwargs.values())):
            return self._untaped(func, args, kwargs, self._track(target))
        return self._traced(name, func, args, kwargs, target if writes else None)

    def _traced(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any], target: Any) -> Any:
        """Run and note a call on traced values, which writes to `target` unless that is None."""
        detached = self._differentiated and not torch.is_grad_enabled() and name != "grad"
        if self._differentiated and self._forward_mode and not torch._C._is_fwd_grad_enabled():
            self._refuse("it uses a custom autograd.Function; write it with torch's operations and detach()")
        elif detached and target is not None:
            self._refuse("it writes in place under no_grad; make a new tensor")
        encoded = self._encode_call(name, args, kwargs)
        following = [] if target is None else self._prepare_write(target, True)
        try:
            result = func(*args, **kwargs)
        except Exception:  # the function may catch it, which is a branch on t or y
            self._refuse(f"its call of {name} raised an error")
            raise
        if target is None and args and result is args[0] and id(result) in self._values:
            return self._untaped(func, args, kwargs, result)  # such as contiguous(): autograd sees no operation
        if self._selects(name, args):
            self._selected.add(id(result))
        self.operations.append(Operation(func, args, kwargs, result, len(self.calls)))
        self._note(name, func, encoded, target if name == "setitem" else result, detached)
        for key in following:
            self._behind[key].append((self._values.get(id(target)), _layout(target)))
        return result

    def _selects(self, name: str, args: tuple) -> bool:
        """Whether a call's result is as long as a traced mask says."""
        if name == "getitem":
            items = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(id(x) in self._values and x.dtype == torch.bool for x in items):
                return True
        return bool(self._selected) and name != "setitem" and any(id(x) in self._selected for x in args)


def record(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor], snapshot: Snapshot, locate: bool = False
) -> Recording:
    """Call a function, and write down what it does. `snapshot` can then undo it. With `locate`, note each line."""
    recorder = Recorder(arguments, snapshot, locate)
    untracked = [x for x in arguments if not x.requires_grad]
    try:
        with recorder:
            results = function(*arguments)
    finally:
        for x in untracked:
            if x.requires_grad and x.is_leaf:
                x.requires_grad_(False)
    outputs = recorder.encode(results, _FLOATS)
    return Recording(
        interned_tape(tuple([x.shape for x in arguments]), tuple(recorder.calls), outputs),
        recorder.tensors,
        recorder.numbers,
        arguments,
        results,
        recorder.operations,
        list(recorder.outside.values()),
        recorder.obstacles,
        recorder.places,
    )
