"""A solve as one operator of torch, which a compiled graph calls without looking into it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .equations.calculus import Converted
from .equations.sde import Jumps
from .integrate.request import Request
from .noise.seeds import resolve
from .tiers.prepared import Memory

Runner = Callable[[Request, bool, Memory], Any]

_TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
"""The operators run Python, and f may draw random numbers, so a call can be neither replayed nor folded away."""

with ThreadPoolExecutor(1) as _fresh_thread:
    _USUALLY_EXCLUDED = _fresh_thread.submit(torch._C._dispatch_tls_local_exclude_set).result()
    """The dispatch keys that are switched off in plain eager code."""


@dataclass(frozen=True)
class Operand:
    """Where a call's "tensor", "integer" or "float" is found. A float comes as a tensor."""

    kind: str
    place: int


def _filled(x: Any, tensors: Sequence[Tensor], integers: Sequence[int]) -> Any:
    """With a call's value for each `Operand`. Torch's tree_map would take as long as a small solve."""
    if isinstance(x, dict):
        return {key: _filled(value, tensors, integers) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_filled(item, tensors, integers) for item in x]
    if not isinstance(x, Operand):
        return x
    if x.kind == "integer":
        return integers[x.place]
    return tensors[x.place].item() if x.kind == "float" else tensors[x.place]


class TracedFunction(NamedTuple):
    """`code(None, *arguments, *operands)` is one of the SDE's functions."""

    code: Callable[..., Any]
    operands: list[Operand]


def _call(bound: tuple[Callable[..., Any], list[Any]], *arguments: Tensor) -> Any:
    code, operands = bound
    with torch.enable_grad():  # as when it was traced: the code leaves out any switch to that mode
        return code(None, *arguments, *operands)


class Site:
    """One solve in one compiled graph. `settings` hold an `Operand` for each value that a call brings."""

    def __init__(
        self, run: Runner, functions: dict[str, TracedFunction], settings: dict[str, Any], autocast: tuple
    ) -> None:
        self._run, self._functions, self._settings, self._autocast = run, functions, settings, autocast
        self._memory_for = functools.lru_cache(4)(lambda *numbers: Memory(fixed=True))
        """The code never changes, so a prepared solve holds for as long as the functions' numbers do."""

    def solve(self, tensors: Sequence[Tensor], integers: Sequence[int]) -> Any:
        settings = _filled(self._settings, tensors, integers)
        sde = SimpleNamespace(**settings["form"])
        numbers = []
        for name, function in self._functions.items():
            operands = _filled(function.operands, tensors, integers)
            numbers += [x for x in operands if not isinstance(x, Tensor)]
            setattr(sde, name, MethodType(_call, (function.code, operands)))
        if "rate" in self._functions:
            sde.jumps = Jumps(sde.rate, sde.size)
        converted = Converted(sde, settings["converted_to"]) if settings["converted_to"] else sde
        keywords = settings["keywords"]
        if isinstance(keywords["seed"], Tensor) and not keywords["seed"].dim():
            keywords["seed"] = keywords["seed"].item()  # only a solve with a plain seed is prepared
        request = Request(converted, settings["y0"], **keywords)
        request.repeated = True
        with torch.autocast(*self._autocast):
            return self._run(request, settings["low_memory"], self._memory_for(*numbers))


_sites: dict[int, Site] = {}
_handles = itertools.count()

_graphs: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], list[Tensor]]] = weakref.WeakKeyDictionary()
"""The results and inputs of each solve's own autograd graph, for as long as the storage of its ticket lives."""


def register(site: Site) -> int:
    handle = next(_handles)
    _sites[handle] = site
    return handle


@contextlib.contextmanager
def _with_autograd(enabled: bool) -> Iterator[None]:
    """An operator runs below autograd and torch.func, which are let in again. A step may need them in any mode."""
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _USUALLY_EXCLUDED),
        torch.inference_mode(torch.is_inference_mode_enabled() and not enabled),
        torch.set_grad_enabled(enabled),
    ):
        yield


@torch.library.custom_op("sdesolve::draw_seed", mutates_args=(), tags=_TAGS)
def draw_seed(fresh: Tensor) -> Tensor:
    """The seed that an eager solve would draw. A `fresh` empty tensor keeps two draws from being merged."""
    return fresh.new_tensor(resolve(None, 0), dtype=torch.int64)


@draw_seed.register_fake
def _(fresh: Tensor) -> Tensor:
    return fresh.new_empty((), dtype=torch.int64)


@torch.library.custom_op("sdesolve::solve", mutates_args=(), tags=_TAGS)
def solve(
    handle: int, y0: Tensor, others: list[Tensor], integers: list[int], wanted: list[bool], times: int, logqp: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The states, the divergences and a ticket for the gradients of those that are `wanted` of y0 and `others`."""
    ticket = torch.empty(1, dtype=torch.uint8, device="cpu")
    keeps_graph = any(wanted)
    with _with_autograd(keeps_graph):
        tensors = [x.detach() for x in (y0, *others)]
        if keeps_graph:  # the compiler writes over what it is done with, so the graph holds copies
            tensors = [x.clone().requires_grad_(wants) for x, wants in zip(tensors, wanted, strict=True)]
        result = _sites[handle].solve(tensors, integers)
    ys, divergences = result if logqp else (result, result.new_empty(0))
    if keeps_graph:
        _graphs[ticket.untyped_storage()] = [ys, divergences], list(itertools.compress(tensors, wanted))
    shared = keeps_graph or times == 1  # a single output may be y0 itself
    return _dense(ys, copy=shared), _dense(divergences, copy=True), ticket


def _dense(x: Tensor, copy: bool) -> Tensor:
    """In the layout that the compiler was promised."""
    x = x.detach()
    return x.clone(memory_format=torch.contiguous_format) if copy or x.storage_offset() else x.contiguous()


@solve.register_fake
def _(
    handle: int, y0: Tensor, others: list[Tensor], integers: list[int], wanted: list[bool], times: int, logqp: bool
) -> tuple[Tensor, Tensor, Tensor]:
    divergences = y0.new_empty((times - 1, y0.shape[0]) if logqp else (0,))
    return y0.new_empty((times, *y0.shape)), divergences, torch.empty(1, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("sdesolve::gradients", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gradients(ticket: Tensor, cotangents: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """The gradients of a solve's wanted tensors, which are `like` these. One that was not used gets zeros."""
    if ticket.untyped_storage() not in _graphs:
        raise RuntimeError("A compiled solve has no gradient under hooks that copy saved tensors, such as save_on_cpu.")
    results, inputs = _graphs[ticket.untyped_storage()]
    live = [x.requires_grad for x in results]
    if not any(live):
        return [x.new_zeros(x.shape) for x in like]
    results, cotangents = list(itertools.compress(results, live)), list(itertools.compress(cotangents, live))
    with _with_autograd(False):
        gradients = torch.autograd.grad(results, inputs, cotangents, retain_graph=True, materialize_grads=True)
    return [_dense(x, copy=True) for x in gradients]


@_gradients.register_fake
def _(ticket: Tensor, cotangents: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, y0, others, _, ctx.wanted, _, _ = inputs
    ctx.save_for_backward(output[-1], *itertools.compress([y0, *others], ctx.wanted))


def _backward(ctx: Any, ys: Tensor, divergences: Tensor, _: Tensor) -> tuple:
    ticket, *like = ctx.saved_tensors
    gradients = iter(_gradients(ticket, [ys, divergences], like))
    y0, *others = [next(gradients) if wants else None for wants in ctx.wanted]
    # Torch takes an empty list for a list of tensors, and wants its like back.
    no_integers: list[None] | None = [] if ctx.needs_input_grad[3] == [] else None
    return None, y0, others, no_integers, None, None, None


solve.register_autograd(_backward, setup_context=_keep)
