"""Machine code for a hand-written kernel, compiled for this CPU or loaded from the disk cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ..cpu import threads
from ..cpu.kernel import _features, _load
from ..runtime import cache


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


def build(write: Callable[..., None], lanes: int, settings: tuple[Any, ...]) -> tuple[Callable[[int], None], int]:
    """The kernel's entry point, and the floats of scratch that each worker needs."""
    key = repr([write.__module__, write.__name__, lanes, settings, llvmlite.__version__, _features()])
    if not (entry := cache.read(key)):
        cache.write(key, entry := _compile(write, lanes, settings))
    owner, address = _load(entry[8:], "kernel")
    function = threads.Entry(address)
    function.owner = owner  # type: ignore[attr-defined]  # the code lives as long as its engine
    return function, int.from_bytes(entry[:8])
