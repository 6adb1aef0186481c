"""Compiles a hand-written kernel, or loads it from the disk cache, and launches it."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch
from torch import Tensor

from .. import cache
from ..cpu import threads
from ..cpu.kernel import _features, _load, _register_bits


def native_lanes() -> int:
    return _register_bits() // 32


def dense(x: Tensor) -> Tensor:
    """`x` with its values in row-major memory, and no sign or conjugation pending."""
    return x.resolve_conj().resolve_neg().contiguous()


def _compile(write: Callable[..., None], lanes: int, settings: tuple[Any, ...]) -> bytes:
    """The floats of scratch that a worker needs, in eight bytes, and then the machine code."""
    from .language import Writer

    k = Writer(lanes)
    write(k, *settings)
    k.builder.ret_void()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), _features(), jit=True)
    module = llvm.parse_assembly(str(k.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return k.scratch_floats.to_bytes(8) + machine.emit_object(module)


@functools.cache
def routine(write: Callable[..., None], lanes: int, *settings: Any) -> Callable[..., None]:
    """`launch(items, *arguments)` for the kernel that `write(writer, *settings)` writes.

    Arguments are integers and CPU tensors. Nothing checks a tensor's size or layout: that is the caller's duty.
    """
    key = repr([write.__module__, write.__name__, lanes, settings, llvmlite.__version__, _features()])
    if not (entry := cache.read(key)):
        cache.write(key, entry := _compile(write, lanes, settings))
    floats = int.from_bytes(entry[:8])
    owner, address = _load(entry[8:], "kernel")
    function = threads.Entry(address)
    function.owner = owner  # type: ignore[attr-defined]  # the code lives as long as its engine

    def launch(items: int, *arguments: Tensor | int) -> None:
        workers = max(1, min(items, torch.get_num_threads()))
        scratch = torch.empty(workers * floats, dtype=torch.float32, device="cpu")
        words = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
        block = array.array("q", [0, 0, items, scratch.data_ptr(), 4 * floats, *words])
        threads.run(function, block.buffer_info()[0], workers)

    return launch
