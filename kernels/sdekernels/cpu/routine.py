"""The one path by which CPU code is compiled with Numba, cached on disk, loaded and launched.

A routine is `void (int64 *block)`, where block = (next worker, workers, scratch, scratch stride, *arguments). Every
thread that enters claims workers until none is left, so the result does not depend on how many enter.
"""

from __future__ import annotations

import array
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from . import cache, threads

type Write = Callable[[Any, Any, Any, Any], int]
"""`write(builder, worker, scratch, arguments)` prints one worker's code, and returns the bytes of scratch it needs."""


@functools.cache
def _host() -> tuple[str, str, str]:
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def register_bits() -> int:
    features = _host()[2].split(",")
    if "+avx512f" in features:
        return 512
    return 256 if "+avx" in features else 128


def _target() -> tuple[Any, ...]:
    """What Numba compiles for, and how hard it optimises.

    Importing it takes most of a second, so until it is loaded or given a setting, this is its default.
    """
    if "numba" not in sys.modules and not any(name.startswith("NUMBA_") for name in os.environ):
        return *_host(), 3
    from numba.core import config, registry

    return *registry.cpu_target.target_context.codegen().magic_tuple(), int(config.OPT)  # type: ignore[attr-defined]


def _compile(write: Write, lanes: int) -> bytes:
    """A cache entry: a line with the symbol's name and a worker's bytes of scratch, and then the machine code."""
    import numba

    from .vectors import Builder

    scratch_bytes = []

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, _, features, _ = _target()
        b, (block,) = Builder(builder.block, lanes, register_bits(), features.split(",")), args
        with b.claimed(block, b.load(b.at(block, 1))) as worker:
            scratch = b.add(b.load(b.at(block, 2)), b.mul(worker, b.load(b.at(block, 3))))
            scratch_bytes.append(write(b, worker, b.bytes_at(scratch), b.at(block, 4)))
        builder.position_at_end(b.block)
        return context.get_dummy_value()

    @numba.extending.intrinsic
    def body(typing_context: Any, block: Any) -> Any:
        return numba.types.void(block), generate

    @numba.cfunc(numba.types.void(numba.types.CPointer(numba.types.int64)))
    def kernel(block: Any) -> None:
        body(block)  # type: ignore[call-arg]

    _, _, (code, _) = kernel._library.serialize_using_object_code()  # type: ignore[attr-defined]
    return json.dumps([kernel.native_name, scratch_bytes[0]]).encode() + b"\n" + code


def _link(code: bytes) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


class Routine:
    """The machine code that `write` prints, on vectors of `lanes`. `name` must say all that it depends on."""

    def __init__(self, name: str, write: Write, lanes: int) -> None:
        def key() -> str:
            return repr([name, lanes, register_bits(), version("numba"), version("llvmlite"), _target()])

        entry = cache.read(key())
        if entry is None:
            entry = _compile(write, lanes)
            cache.write(key(), entry)  # Numba is loaded, so this key names the real target
        header, code = entry.split(b"\n", 1)
        symbol, self._scratch = json.loads(header)
        self._engine = _link(code)  # the code lives as long as its engine
        self._entry = threads.Entry(self._engine.get_function_address(symbol))

    def __call__(self, workers: int, arguments: Sequence[int], more_scratch: int = 0) -> None:
        """Run on integers and addresses. Each worker gets `more_scratch` bytes beyond those that `write` asked for."""
        stride, address = -(-(self._scratch + more_scratch) // 128) * 128, 0
        if stride:
            scratch = np.empty(workers * stride + 128, np.uint8)
            address = (scratch.__array_interface__["data"][0] + 127) & ~127
        block = array.array("q", [0, workers, address, stride, *arguments])
        threads.run(self._entry, block.buffer_info()[0], workers)
