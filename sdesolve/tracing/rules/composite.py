"""Operations with no rule that torch itself defines by other operations, such as `gru_cell` and `normalize`.

One runs on zeros, and each inner operation is translated or opened in its turn. Autograd sees the same inner
operations, so the gradients are torch's too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sdekernels import Node, const

from ..symbols import Constant, Context, Signature, Symbol, Unfusable, converted, operands
from .movement import places
from .table import RULES

Translate = Callable[[Context, str, Signature, tuple, dict], list[Any]]


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    first, second = (places(x.shape, (x.stride(), x.storage_offset())) for x in (a, b))
    return bool(np.isin(first, second).any())


class _Opening(TorchDispatchMode):
    """`known` has each stand-in tensor with its symbol, by id, until it is overwritten through another view."""

    def __init__(self, context: Context, translate: Translate) -> None:
        super().__init__()
        self.context, self.translate = context, translate
        self.known: dict[int, tuple[Tensor, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def stand_in(self, x: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(x.shape, dtype=dtype, device="cpu")
        self.known[id(tensor)] = tensor, x
        return tensor

    def _operand(self, name: str, place: int | str, x: Any) -> Any:
        """An argument as the recorder would hand it to a rule."""
        rule = RULES[name]
        if place in rule.literal and isinstance(x, int | float) and rule.special(x):
            return x
        numbers = (float, int) if rule.numbers is True or place in rule.numbers else (float,)

        def convert(item: Any) -> Any:
            if isinstance(item, Tensor):
                return self.known[id(item)][1]
            return const(item, self.context.dtype) if type(item) in numbers else item

        return converted(x, convert)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_").removeprefix("special_").removeprefix("linalg_")
        if func.namespace != "aten" or name not in RULES:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise NotImplementedError(name)
            return result
        given = tuple(self._operand(name, n, x) for n, x in enumerate(args))
        named = {key: self._operand(name, key, x) for key, x in kwargs.items()}
        result = func(*args, **kwargs)
        tensors = [x for x in operands(result) if isinstance(x, Tensor)]
        signature = Signature(func, [tuple(x.shape) for x in tensors], [x.dtype for x in tensors])
        if func._schema.is_mutable:
            self.known = {key: pair for key, pair in self.known.items() if not _overlap(pair[0], args[0])}
        symbols = self.translate(self.context, name, signature, given, named)
        self.known |= {id(x): (x, symbol) for x, symbol in zip(tensors, symbols, strict=True)}
        return result


def opened(context: Context, translate: Translate, args: tuple, kwargs: dict, dtypes: Sequence[torch.dtype]) -> list:
    """The current call's results. Its symbols have `dtypes`. Raises `NotImplementedError` if it is not composite."""
    func, mode, remaining = context.call.func, _Opening(context, translate), iter(dtypes)

    def stand_in(x: Any) -> Any:
        assert not isinstance(x, Node)
        if isinstance(x, Symbol):
            return mode.stand_in(x, next(remaining))
        return mode.stand_in(x, x.dtype) if isinstance(x, Constant) else x

    with torch.inference_mode():  # here composite operations reach the mode whole
        args, kwargs = converted((args, kwargs), stand_in)
        inputs = dict(mode.known)
        with mode:
            results = [x for x in operands(func(*args, **kwargs)) if isinstance(x, Tensor)]
    if any(mode.known.get(key) is not pair for key, pair in inputs.items() if key not in map(id, results)):
        raise Unfusable("it writes to its operands")
    values = [mode.known[id(x)][1] for x in results]
    return [context.guessed(x) if isinstance(x, Constant) else x for x in values]
