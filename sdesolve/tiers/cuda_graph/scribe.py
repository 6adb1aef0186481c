"""Writes down the operations that reach torch's dispatcher, below autograd and autocast."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .capture import kernel_settings
from .script import Number, Operation, View, tensors_in
from .watch import crosses_devices, reads_values, written

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution}
_LITERALS = int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format

_TAKE_ANY_INTEGER = {_aten._to_copy, _aten.copy_, _aten.searchsorted, _aten.bucketize, _aten.cat, _aten.stack}
"""Beside pointwise operations, those whose integers are not indices."""


class Scribe(TorchDispatchMode):
    """`fault` is the first reason why `operations` do not stand for the code that ran.

    Where Python reads a value, the operations go on to test that it is the same again. `strayed` has those tests.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operations: list[Operation] = []
        self.strayed: list[View] = []
        self.constants: list[tuple[View, Tensor, Tensor]] = []
        """The inputs that the code came upon by itself: each one's view, the user's tensor, and the copy in use."""
        self.fault: str | None = None
        self.storages: list[View] = []
        self.paused = False
        self.from_numbers = False
        """Whether a tensor made from Python data is known to hold no value of another tensor."""
        self.fragile = False
        """Whether some values would make an operation fail. An index out of range stops a GPU for good."""
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._read_only: set[int] = set()
        self._settings = kernel_settings()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under this mode, and importing the compiler takes seconds."""
        return False

    def refuse(self, reason: str) -> None:
        self.fault = self.fault or reason

    def knows(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._numbers

    def view(self, x: Tensor) -> View:
        number = self._numbers.get(x.untyped_storage(), -1)
        if number < 0:
            self.refuse("it uses a tensor that it has neither been given nor computed with torch")
        return View.of(x, number)

    def _added(self, x: Tensor) -> View:
        storage, number = x.untyped_storage(), len(self.storages)
        self._numbers[storage] = number
        self.storages.append(View(number, x.dtype, (storage.nbytes() // x.itemsize,), (1,), 0, False, False))
        return View.of(x, number)

    def add_input(self, x: Tensor) -> View:
        """x must fill its storage."""
        view = self._added(x)
        self._read_only.add(view.storage)
        return view

    def add_constant(self, original: Tensor, copy: Tensor) -> None:
        self.constants.append((self.add_input(copy), original, copy))

    def protect(self, x: Tensor) -> None:
        """Refuse later writes to x's storage."""
        self._read_only.add(self.view(x).storage)

    def _encoded(self, x: Any, tensors: list[Tensor]) -> Any:
        """An argument as a script holds it. Its tensors are added to `tensors`."""
        if isinstance(x, Tensor):
            tensors.append(x)
            if x.device == self.device:
                return self.view(x)
            return None if x.dim() else Number(f"{x.item()!r} {x.dtype}", x.detach().clone())
        if isinstance(x, tuple | list):
            return tuple([self._encoded(item, tensors) for item in x])
        if isinstance(x, float | complex):
            return Number(repr(x), x)
        if not isinstance(x, _LITERALS):
            self.refuse("it draws random numbers" if isinstance(x, torch.Generator) else f"it passes {x!r} to torch")
        return x

    def _write(self, func: torch._ops.OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        encoded = self._encoded(args, inputs), tuple([(name, self._encoded(x, inputs)) for name, x in kwargs.items()])
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        elsewhere = [x for x in (*inputs, *outputs) if x.device != self.device]
        if len(elsewhere) == len(inputs) + len(outputs):
            return result  # work on the host is the same at each step
        if any(x.layout != torch.strided or x._is_zerotensor() for x in outputs):
            self.refuse("it uses a sparse tensor")
            return result
        targets = written(func, args, kwargs)
        if crosses_devices(func, elsewhere) or any(x.device != self.device for x in outputs):
            self.refuse("it moves data to or from the host")
        elif func is _aten._local_scalar_dense.default:
            self.strayed.append(self.view(self._write(_aten.ne.Scalar, (args[0], result), {})))
            return result
        elif reads_values(func, args):
            self.refuse(f"it reads values on the host ({func.overloadpacket})")
        elif any(self.view(x).storage in self._read_only for x in targets):
            self.refuse("it writes to its arguments, or to a tensor from outside")
        self._note_hazards(func, inputs)
        results = tuple([None if self.knows(x) else self._added(x) for x in outputs])
        if targets or any(results) or result is None:
            self.operations.append(Operation(func, *encoded, results))
        return result

    def _lift(self, x: Tensor) -> None:
        if not self.from_numbers:
            self.refuse("it makes a tensor on the host, from data that may hold other tensors")
        elif x.device == self.device:
            self.add_constant(x, x)

    def _note_hazards(self, func: torch._ops.OpOverload, inputs: list[Tensor]) -> None:
        name = func.overloadpacket
        if name in _PRODUCTS and kernel_settings() != self._settings:
            self.refuse("it changes torch's settings as it runs")
        if any(x.dtype in (torch.int64, torch.int32) for x in inputs):
            self.fragile |= torch.Tag.pointwise not in func.tags and name not in _TAKE_ANY_INTEGER
        self.fragile |= name in (_aten._assert_async, _aten._linalg_check_errors)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if self.fault or self.paused or func.namespace == "profiler":
                return func(*args, **kwargs)
            if func.namespace != "aten":
                self.refuse(f"it calls {func}, which is not torch's own")
                return func(*args, **kwargs)
            if func is _aten.lift_fresh.default:
                self._lift(args[0])
            return func(*args, **kwargs) if func.is_view else self._write(func, args, kwargs)
