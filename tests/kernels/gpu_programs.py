"""Compiles Triton kernels for real architectures, in a process of its own. This needs no GPU, and no interpreter."""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import sdesolve
from benchmarks.gpu_count import ROWS, count
from benchmarks.gpu_programs import WIDE, tier, trajectory_programs, wiener_program, workload_programs
from benchmarks.workloads import LORENZ
from sdekernels.gpu.launch import Kernel
from sdekernels.programs import tree, walk
from sdekernels.programs.layout import Runs


def print_counts(names, architecture):
    """A name is a row of the count, "gradient of" such a row, or "Wiener"."""

    def program(name):
        if name == "Wiener":
            return wiener_program()
        workload, members, _ = ROWS[name.removeprefix("gradient of ")]
        return workload_programs(workload, members)[name.startswith("gradient of ")]

    print(json.dumps({name: count(program(name), architecture) for name in names}))


def fields():
    for dtype, runs in ((torch.float32, Runs(4, False, True)), (torch.float64, Runs(4, False, False))):
        step = tier(LORENZ.sde("cpu"), torch.ones(2, 3, dtype=dtype), tier="step")._plan(True)[1][-1][1]
        for kernel in (step, step._pullback((True, True, True))[0]):
            yield kernel.build("triton", ("full", "shared", "member")[: len(kernel.reads)], "one", runs)
        parts = 1 if runs.whole else 2
        yield walk.build("triton", step.dtype, parts, "each" if parts == 2 else "one", runs)
        yield tree.build("triton", step.dtype, parts, "one", parts == 2, runs)


def features():
    """Side steps in float64; a layer in float64; and lookups, jumps and stopping."""
    yield from trajectory_programs(LORENZ.sde("cpu"), torch.ones(3, 3).double(), 99, "mixed", method="milstein")
    layer = torch.nn.Linear(24, 24).double()
    sde = sdesolve.SDE(lambda t, y: layer(y), lambda t, y: 0.1)
    yield from trajectory_programs(sde, torch.ones(3, 24).double(), 99, "given")
    table = torch.rand(9, requires_grad=True)
    jumps = sdesolve.Jumps(lambda t, y: 1.0, lambda t, y, z: z)
    sde = sdesolve.SDE(lambda t, y: table[y.clamp(0, 8).long()] / y, lambda t, y: y.sqrt(), jumps=jumps)
    yield from trajectory_programs(sde, torch.ones(3, 2), 99, stop=lambda t, y: 5 - y[:, 0])


def launched_hash(printed):
    """Of the kernel that a launch would compile, on a stand-in for a card's driver."""
    driver = SimpleNamespace(get_current_device=lambda: printed.architecture, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", printed.architecture, 32)
    triton.runtime.driver.set_active(driver)
    types = {"f32": torch.float32, "f64": torch.float64, "i64": torch.int64}
    buffers = [types[name] for name in printed.program.buffers.values()]
    integers = [1] * len(printed.program.integers)
    return printed.function.warmup(torch.int32, *buffers, *integers, 0, grid=(1,), **printed.options).hash


def print_compiled(architecture):
    kernels = [Kernel(program).printed(architecture, False) for program in (*fields(), *features())]
    ptx = kernels[-2].compiled.asm["ptx"]
    found = {
        "fit": all(printed.fits() for printed in kernels),
        "compiled once": all(launched_hash(printed) == printed.compiled.hash for printed in kernels),
        "quotients and roots": sorted(set(re.findall(r"\b(?:div|sqrt)\.[a-z.]*f32", ptx))),
    }
    print(json.dumps(found))


def print_wide_fits(architecture):
    kernel = Kernel(workload_programs(WIDE, 1024)[1])
    print(json.dumps(not kernel.layout.is_too_large() and kernel.printed(architecture, False).fits()))
