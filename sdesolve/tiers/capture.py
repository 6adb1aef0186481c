"""A function of tensors that turns into a CUDA graph, once it has shown that this is safe."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdekernels import agree

from ..tracing.picture import Picture, Unreplayable
from ..tracing.watch import Watch

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]

_LEAST_OPERATIONS = 1000
"""Operations left to run, below which a capture costs more than its replays save."""

_MOST_CAPTURES = 4
"""A caller who keeps changing the SDE between outputs would pay for a capture at each."""

_log = logging.getLogger("sdesolve")
_capturing = threading.Lock()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing another graph would end a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with torch.inference_mode(False):  # the generator makes tensors here that later captures write to
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _capture(function: Callable[[], Tensors], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with _capturing, _no_collection(), torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.empty_cache()  # a graph has its own memory, and nothing else frees that of earlier graphs
        _begin(graph, pool)
        try:
            results = function()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, pool)
                raise
    return graph, results


def _recover(device: torch.device, pool: Any) -> None:
    """A capture that CUDA has given up on leaves torch's allocator and random generator waiting for its end."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        empty = torch.cuda.CUDAGraph()
        _begin(empty, None)
        empty.capture_end()


class Replay:
    """Calls a function of tensors, whose shapes may change only until two calls in a row agree on them.

    The first call is plain, so that caches fill and compilers run. The second is watched, then captured, and the
    graph's result is compared with its own. Later calls replay the graph. At any doubt, all later calls are plain.
    `roots` lead to the Python state that the function reads.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._captures, self.refused = roots, 0, False
        self._shapes: list[torch.Size] = []
        self._inputs: Tensors = ()
        self._outputs: Tensors = ()
        self._graph: torch.cuda.CUDAGraph | None = None

    def confirm(self) -> None:
        """For when other code has run: drops the graph if anything that the function reads has changed."""
        if self._graph is not None:
            with contextlib.suppress(Unreplayable):
                if Picture(self._roots).marks == self._picture.marks:
                    return
            self._graph, self._outputs, self._shapes = None, (), []

    def __call__(self, function: Function, inputs: Tensors, calls_left: int) -> Tensors:
        if self._graph is not None:
            return self._replay(self._graph, inputs)
        inputs = tuple([x.contiguous() for x in inputs])
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            self._shapes = shapes
            return function(*inputs)
        try:
            picture = Picture(self._roots)
        except Unreplayable as reason:
            self._refuse(reason)
            return function(*inputs)
        watch = Watch(inputs[0].device, picture.storages)
        results = watch.run(lambda: function(*inputs))
        try:
            if len(watch.log) * calls_left < _LEAST_OPERATIONS:
                raise Unreplayable("too little work is left to repay a capture")
            if any(x.requires_grad for x in results):
                raise Unreplayable("its result needs a gradient")
            self._graph, self._picture = self._checked_graph(function, inputs, results, watch, picture), picture
        except Unreplayable as reason:
            self._refuse(reason)
        return results

    def _refuse(self, reason: Unreplayable) -> None:
        _log.info("Steps are not replayed as a CUDA graph, because %s.", reason)
        self.refused, self._inputs, self._outputs = True, (), ()

    def _checked_graph(
        self, function: Function, inputs: Tensors, expected: Tensors, watch: Watch, picture: Picture
    ) -> torch.cuda.CUDAGraph:
        self._captures += 1
        if self._captures > _MOST_CAPTURES:
            raise Unreplayable("the SDE keeps changing")
        if watch.fault:
            raise Unreplayable(watch.fault)
        if Picture(self._roots).marks != picture.marks:
            raise Unreplayable("it changes Python state each time it is called")
        self._inputs = tuple([x.clone() for x in inputs])
        again = Watch(watch.device, picture.storages)
        try:
            graph, self._outputs = _capture(lambda: again.record(lambda: function(*self._inputs)), watch.device)
        except Exception as error:  # the same call has just worked outside a capture
            raise Unreplayable(f"capturing it raised {type(error).__name__}: {error}") from None
        if again.log != watch.log:
            raise Unreplayable("two calls with the same arguments did different things")
        if not agree(self._replay(graph, inputs)[0], expected[0], inputs[0]):
            raise Unreplayable("its graph gave another result")
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, inputs: Tensors) -> Tensors:
        for kept, x in zip(self._inputs, inputs, strict=True):
            kept.copy_(x)
        graph.replay()
        return tuple([x.clone() for x in self._outputs])
