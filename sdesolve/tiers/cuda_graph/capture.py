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

from ...tracing.purity import Snapshot
from ...tracing.states import MAX_BYTES
from .watch import Watch

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]

_GRAPH_DEVICES = ("cuda",)

_LEAST_OPERATIONS = 1000
"""Operations left to run, below which a capture costs more than its replays save."""

_MOST_CAPTURES = 4
"""A caller who keeps changing the SDE between outputs would pay for a capture at each."""

_log = logging.getLogger("sdesolve")
_capturing = threading.Lock()


class Unreplayable(Exception):
    """A CUDA graph might not do what the function does. The message completes "because ..."."""


def can_capture(device: torch.device) -> bool:
    """Not inside the caller's own capture, nor while something, such as a FLOP counter, must see every operation."""
    if device.type not in _GRAPH_DEVICES:
        return False
    observed = torch._C._len_torch_dispatch_stack() > 0 or torch.is_anomaly_enabled()
    return not observed and not torch.cuda.is_current_stream_capturing()


def kernel_settings() -> tuple:
    """Torch's own state that decides which kernels an operation launches."""
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_deterministic(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    )


def _settings(device: torch.device) -> tuple:
    """Torch's own state that decides which operations run, and their kernels."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, kernel_settings()


def report(reason: Unreplayable | str, what: str) -> None:
    _log.info("The %s is not replayed as a CUDA graph, because %s.", what, reason)


def frozen_state(roots: Sequence[Any], device: torch.device) -> Snapshot:
    """What a graph freezes: all that its function can reach on the host. The device's tensors it reads afresh."""
    snapshot = Snapshot(roots, long_lived=True)
    if reason := snapshot.lasting or snapshot.opaque:
        raise Unreplayable(reason)
    tensors = snapshot.objects("tensor")
    if any(x.layout != torch.strided or type(x) not in (Tensor, torch.nn.Parameter) for x in tensors):
        raise Unreplayable("it can reach a sparse or subclassed tensor")
    hosted = [x for x in tensors if x.is_cpu and x.device != device]
    if any(x.nbytes > MAX_BYTES for x in (*hosted, *snapshot.objects("array"))):
        raise Unreplayable(f"it can reach an array of more than {MAX_BYTES:,} bytes on the host")
    for x in hosted:
        snapshot.keep_contents(x)
    return snapshot


def watched_call(function: Callable[[], Tensors], roots: Sequence[Any], device: torch.device) -> tuple[Tensors, Watch]:
    """Call a function. The watch's fault is any side effect that it had."""
    before = Snapshot(roots)
    before.keep_generators(device)
    storages = {x.untyped_storage().data_ptr() for x in before.objects("tensor")}
    watch = Watch(device, storages)
    results = watch.record(function)
    watch.fault = watch.fault or before.change()
    return results, watch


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


def _reset_stream() -> None:
    """Make a graph of nothing, and free it. That ends the generator's part in a failed capture, and it is torch's only
    way to drop the cuBLAS workspace of one stream.

    A workspace lies in the memory of the graph that first needed it, and goes with that graph. So no other may find it
    there (pytorch issue 193402). Dropping every stream's would break the caller's own graphs. Torch 2.11 drops none,
    so there the shared one outlives every graph.
    """
    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        empty = torch.cuda.CUDAGraph()
        _begin(empty, None)
        empty.capture_end()
    empty.reset()


def capture(function: Callable[[], Tensors], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    """A graph with memory of its own, and the tensors that its replays fill. The function must have just run."""
    try:
        with _capturing, _no_collection(), torch.cuda.device(device), torch.cuda.stream(_stream(device)):
            torch.cuda.synchronize(device)
            _reset_stream()  # torch may have lent this stream to others
            torch.cuda.empty_cache()  # nothing else frees the memory of earlier graphs
            return _captured(function, device)
    except Exception as error:
        raise Unreplayable(f"capturing it raised {type(error).__name__}: {error}") from None


def _captured(function: Callable[[], Tensors], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    _begin(graph, pool)
    try:
        return graph, function()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:  # CUDA has given up on the capture, and torch's allocator is left waiting for its end
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            raise
        finally:
            _reset_stream()


class Replay:
    """Calls a function of tensors, whose shapes may change only until two calls in a row agree on them.

    The first call is plain, so that caches fill and compilers run. The second is watched, then captured, and the
    graph's result is compared with its own. Later calls replay the graph. At any doubt, all later calls are plain.
    `roots` lead to the Python state that the function reads.
    """

    def __init__(self, roots: Sequence[Any], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self._captures, self.refused = 0, False
        self._shapes: list[torch.Size] = []
        self._inputs: Tensors = ()
        self._outputs: Tensors = ()
        self._graph: torch.cuda.CUDAGraph | None = None

    def confirm(self) -> None:
        """For when other code has run: drops the graph if anything that the function reads has changed."""
        if self._graph is not None and (self._settings != _settings(self._device) or self._frozen.change()):
            self._graph, self._outputs, self._shapes = None, (), []

    def __call__(self, function: Function, inputs: Tensors, calls_left: int) -> Tensors:
        if self._graph is not None:
            return self._replay(self._graph, inputs)
        inputs = tuple([x.contiguous() for x in inputs])
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            self._shapes = shapes
            return function(*inputs)
        try:
            self._frozen, self._settings = frozen_state(self._roots, self._device), _settings(self._device)
        except Unreplayable as reason:
            self._refuse(reason)
            return function(*inputs)
        results, watch = watched_call(lambda: function(*inputs), self._roots, self._device)
        try:
            if len(watch.log) * calls_left < _LEAST_OPERATIONS:
                raise Unreplayable("too little work is left to repay a capture")
            if any(x.requires_grad for x in results):
                raise Unreplayable("its result needs a gradient")
            self._graph = self._checked_graph(function, inputs, results, watch)
        except Unreplayable as reason:
            self._refuse(reason)
        return results

    def _refuse(self, reason: Unreplayable) -> None:
        report(reason, "fused step")
        self.refused, self._inputs, self._outputs = True, (), ()

    def _checked_graph(
        self, function: Function, inputs: Tensors, expected: Tensors, watch: Watch
    ) -> torch.cuda.CUDAGraph:
        self._captures += 1
        if self._captures > _MOST_CAPTURES:
            raise Unreplayable("the SDE keeps changing")
        if watch.fault:
            raise Unreplayable(watch.fault)
        self._inputs = tuple([x.clone() for x in inputs])
        again = Watch(watch.device, watch.outside)
        graph, self._outputs = capture(lambda: again.record(lambda: function(*self._inputs)), watch.device)
        self._borrowed = list(again.read)  # a library's cache may let go of these, and a graph holds only addresses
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
