"""A stand-in for CUDA graphs on the CPU, with the traits that make them hard to use.

- A capture notes operations and kernel launches, and computes nothing: what they make is NaN until a replay.
- A replay runs no Python of the captured function. It works on the same memory, with the same numbers.
- A graph keeps its own memory, and only the addresses of any other.
- Waiting for the device spoils a capture.
- Matrix products need their stream's cuBLAS workspace, which lies in the memory of the graph that first asked for it.
  Freeing any graph makes the stream forget its workspace.
"""

import collections
import contextlib
import logging
import types
import weakref
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from sdekernels.cpu.kernel import Kernel
from sdesolve.tiers.cuda_graph.capture import _begin
from sdesolve.tracing.symbols import Unfusable

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
WAITS |= {aten.lift_fresh, aten._linalg_check_errors}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.linear, aten.matmul}
launch = Kernel.__call__


class Address(NamedTuple):
    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple
    conjugate: bool


def address(x):
    return Address(weakref.ref(x.untyped_storage()), x.dtype, (x.storage_offset(), x.shape, x.stride()), x.is_conj())


def at(place):
    if place.storage() is None:
        raise MemoryError("an illegal memory access was encountered")
    x = torch.empty(0, dtype=place.dtype).set_(place.storage(), *place.layout)
    return x.conj() if place.conjugate else x


def tensors_at(places):
    return tree_map_only(Address, at, places, is_leaf=lambda x: isinstance(x, Address))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Card:
    """`graphs` are those alive, and the counts are of graphs that do any work."""

    device = "cpu"

    def __init__(self, monkeypatch):
        self.capturing = self.workspace = None
        self.graphs = weakref.WeakSet()
        self.captures = self.replays = 0
        replacements = {
            "CUDAGraph": lambda: Graph(self),
            "graph_pool_handle": object,
            "Stream": lambda device: "capture stream",
            "current_stream": lambda device=None: "default stream",
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "synchronize": self.wait,
            "get_device_properties": lambda device: types.SimpleNamespace(total_memory=1 << 34),
            "is_current_stream_capturing": lambda: self.capturing is not None,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
            monkeypatch.setattr(torch._C, name, lambda device, pool: None, raising=False)
        monkeypatch.setattr(Kernel, "__call__", lambda *arguments: self.launch(*arguments))
        monkeypatch.setattr("sdesolve.tiers.cuda_graph.capture._GRAPH_DEVICES", ("cpu",))
        monkeypatch.setattr("sdesolve.tiers.cuda_graph.capture._stream", torch.cuda.Stream)
        monkeypatch.setattr("sdesolve.tiers.cuda_graph.capture._begin", self.begin)

    def begin(self, graph, pool):
        """A dispatch mode would not outlast the switch of inference mode around `capture_begin`."""
        _begin(graph, pool)
        self.capturing.__enter__()

    def wait(self, device=None):
        if self.capturing is not None:
            self.capturing.spoiled = True
            raise RuntimeError("operation not permitted when stream is capturing")

    def launch(self, kernel, tiles, workers, arguments):
        if self.capturing is None:
            launch(kernel, tiles, workers, arguments)
        else:
            self.capturing.note(launch, (kernel, tiles, workers, arguments), {}, None)


class RealCard:
    device = "cuda"

    def __init__(self, monkeypatch):
        self.graphs = weakref.WeakSet()
        self.captures = self.replays = 0
        replay = torch.cuda.CUDAGraph.replay

        def counted(graph):
            self.captures += graph not in self.graphs
            self.graphs.add(graph)
            self.replays += 1
            replay(graph)

        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["stand_in", pytest.param("cuda", marks=needs_gpu)])
def card(request, monkeypatch, caplog):
    """A card with no graphs yet, on which no SDE is small enough to be one kernel, and captures come early."""

    def too_large(*arguments):
        raise Unfusable("it is too large")

    caplog.set_level(logging.INFO, "sdesolve")
    monkeypatch.setattr("sdesolve.tiers.choice._fused", too_large)
    monkeypatch.setattr("sdesolve.tiers.cuda_graph.capture._LEAST_OPERATIONS", 0)
    monkeypatch.setattr("sdesolve.tiers.cuda_graph.player._CAPTURE_AFTER", 4)
    monkeypatch.setattr("sdesolve.tiers.cuda_graph.player._players", collections.OrderedDict())
    return (RealCard if request.param == "cuda" else Card)(monkeypatch)


class Capture(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self.spoiled = card, False
        self.nodes, self.workspaces, self.memory, self.overwritten = [], [], [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def note(self, func, args, kwargs, result):
        self.nodes.append((func, *tree_map_only(torch.Tensor, address, (args, kwargs, result))))

    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket
        if name in WAITS or (name is aten.index and any(x.dtype == torch.bool for x in tensors_in(args[1]))):
            self.card.wait()
        if name in PRODUCTS:
            if self.card.workspace is None:
                self.memory.append(torch.empty(1))
                self.card.workspace = self.memory[-1]
            self.workspaces.append(weakref.ref(self.card.workspace))
        inputs = tensors_in((args, kwargs))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self.overwritten += [(x.data, x.clone()) for x in tensors_in(kwargs.get("out", args[0]))]
        result = func(*args, **kwargs)
        given = {x.untyped_storage() for x in inputs}
        made = [x for x in tensors_in(result) if x.untyped_storage() not in given]
        self.memory += [x.data for x in made]
        if (made or func._schema.is_mutable) and "empty" not in func.__name__:
            self.note(func, args, kwargs, result if made else None)
        return result


class Graph:
    def __init__(self, card):
        self.card, self.capture, self.ended = card, None, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert self.card.capturing is None and self.capture is None
        self.capture = self.card.capturing = Capture(self.card)

    def capture_end(self):
        capture, self.card.capturing = self.capture, None
        capture.__exit__(None, None, None)
        with torch.inference_mode():
            for x, before in reversed(capture.overwritten):
                x.copy_(before)
            for x in capture.memory:
                x.fill_(torch.nan if x.is_floating_point() else 0)
        capture.overwritten.clear()
        if capture.spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.ended = True
        if capture.nodes:
            self.card.captures += 1
            self.card.graphs.add(self)

    def replay(self):
        assert self.ended
        self.card.replays += 1
        if any(workspace() is None for workspace in self.capture.workspaces):
            raise MemoryError("an illegal memory access was encountered in cuBLAS")
        with _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            for func, *places in self.capture.nodes:
                args, kwargs, targets = tensors_at(places)
                results = func(*args, **kwargs)
                for target, result in zip(tensors_in(targets), tensors_in(results), strict=targets is not None):
                    target.copy_(result)

    def reset(self):
        if self.ended:
            self.card.workspace = None
        self.capture, self.ended = None, False
        self.card.graphs.discard(self)

    __del__ = reset
