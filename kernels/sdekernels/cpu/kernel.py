"""Compiles a program with Numba, or loads it from the disk cache, and launches it."""

from __future__ import annotations

import array
import functools
import json
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from ..ir.graph import BITS, NARROW
from ..ir.program import Program
from ..runtime import cache
from . import threads

_THREADED_WORK = 100_000
"""Operations, summed over lanes, below which waking a second thread costs more than it saves."""


@functools.cache
def _features() -> str:
    return llvm.get_host_cpu_features().flatten()


def _register_bits() -> int:
    return 512 if "+avx512f" in _features() else 256 if "+avx," in _features() else 128


def lanes(dtype: str, members: int | None = None, width: int = 0) -> int:
    """Lanes in a tile of a field, or of members whose widest value is `width`.

    Two registers hide most of the latency of arithmetic. On Lorenz with AVX2, four were a fifth faster still.
    """
    one = _register_bits() // BITS[dtype]
    if members is None:
        return 2 * one
    return one if members <= one else min(4 * one, 32) if width <= NARROW else 2 * one


def _compile(program: Program) -> tuple[Any, int]:
    """The Numba function, and the scratch bytes that each of its workers needs."""
    import numba

    from .emit import emit_kernel

    scratch = []

    @numba.extending.intrinsic
    def body(typing_context: Any, block: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scratch.append(emit_kernel(builder, program, _register_bits(), args[0]))
            return context.get_dummy_value()

        return numba.types.void(block), generate

    def kernel(block: Any) -> None:
        body(block)  # type: ignore[call-arg]

    return numba.cfunc(numba.types.void(numba.types.CPointer(numba.types.int64)))(kernel), scratch[0]


def _load(code: bytes, symbol: str) -> tuple[Any, int]:
    """Link cached machine code. This does not import Numba, which would take most of a second."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, engine.get_function_address(symbol)


class Kernel:
    """A program as machine code."""

    def __init__(self, program: Program) -> None:
        self.lanes = program.lanes
        self._buffers, self._integers = list(program.buffers), program.integers
        key = " ".join([program.digest(), version("numba"), llvm.get_process_triple(), _features()])
        if entry := cache.read(key):
            header, code = entry.split(b"\n", 1)
            symbol, self._scratch = json.loads(header)
            self._owner, address = _load(code, symbol)
        else:
            self._owner, self._scratch = _compile(program)
            address = self._owner.address
            _, _, (code, _) = self._owner._library.serialize_using_object_code()
            cache.write(key, json.dumps([self._owner.native_name, self._scratch]).encode() + b"\n" + code)
        self._entry: Callable[[int], None] = threads.Entry(address)

    def fits(self, may_spill: bool) -> bool:
        return True

    def workers(self, tiles: int, work: float, memory: int = 0) -> int:
        """How many workers to share `tiles` among, where a lane does `work` operations."""
        return 1 if tiles * self.lanes * work < _THREADED_WORK else min(tiles, torch.get_num_threads())

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        arguments["tiles"], arguments["share"] = tiles, -(-tiles // workers)
        words = [0, workers, 0, self._scratch]
        if self._scratch:
            scratch = np.empty(workers * self._scratch + 128, np.uint8)
            words[2] = (scratch.__array_interface__["data"][0] + 127) & ~127
        words += [arguments[name].data_ptr() for name in self._buffers]
        words += [arguments[name] for name in self._integers]
        block = array.array("q", words)
        threads.run(self._entry, block.buffer_info()[0], workers)
