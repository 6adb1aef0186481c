"""Compiles a program with Triton and launches it. Triton keeps its own disk cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..ir.program import Program
from .emit import Emitter, Target
from .layout import Layout, lanes
from .pointwise import NATIVE, on_the_card

__all__ = ["Kernel", "lanes"]

_SCRATCH = 1 << 30
"""Bytes that the workers of a backward kernel may take together."""

MAX_REGISTERS = 255
"""Of a thread, beside large products. Left to itself, ptxas spills to save registers that it is not short of."""

_SPILL_LIMIT, _SPILL_LIMIT_WITH_PRODUCTS = 1024, 8192
"""Bytes of local memory a thread above which a kernel is turned down.

Beside tensor cores, most of them hold addresses and running sums, which are touched once a step.
"""

_PASSAGE = 48 * 1024
"""Bytes of shared memory that weights leave free, for what only passes through it."""

_FIRST_WITH_TF32 = 80

_PORTABLE = 0
"""The architecture of a card that is not NVIDIA's."""

_INTERPRETED = 90
"""The architecture whose kernels Triton's interpreter runs."""


def shared_bytes(architecture: int) -> int:
    """The shared memory that one block may have."""
    kilobytes = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(architecture, 99 if architecture > 80 else 48)
    return 1024 * kilobytes


@functools.cache
def _architecture(device: torch.device) -> int:
    """A card's compute capability, such as 90."""
    if device.type != "cuda":
        return _INTERPRETED
    if torch.version.hip:
        return _PORTABLE
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _is_compiled_to_ptx(architecture: int) -> bool:
    return architecture != _PORTABLE and not triton.knobs.runtime.interpret


def _allows_tf32() -> bool:
    """`torch.set_float32_matmul_precision` and `allow_tf32` both show here."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def inspected(cubin: bytes, flag: str) -> str:
    """What Triton's own cuobjdump says of machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


class Resources(NamedTuple):
    """What a thread of a compiled kernel takes, and what its block takes of shared memory."""

    registers: int
    local_bytes: int
    shared_bytes: int


class Printed:
    """A program as a Triton function for one architecture. Compiling it needs no GPU."""

    def __init__(self, program: Program, emitter: Emitter, architecture: int) -> None:
        self.program, self.architecture = program, architecture
        self.text, self.layout = emitter.text, emitter.layout
        self.tables = functools.cache(lambda device: torch.tensor([*emitter.tables, 0], device=device).int())
        name = f"<sdekernels {hashlib.sha256(self.text.encode()).hexdigest()}>"
        linecache.cache[name] = len(self.text), None, self.text.splitlines(True), name  # Triton reads the source
        scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
        exec(compile(self.text, name, "exec"), scope)
        self.function = triton.jit(scope["kernel"], do_not_specialize=["_zero", *program.integers])

    @property
    def options(self) -> dict[str, Any]:
        options = {"num_warps": self.layout.warps, "num_stages": 1, "enable_fp_fusion": True}
        if self.architecture != _PORTABLE:
            options["enable_reflect_ftz"] = False  # or Triton's functions flush subnormal numbers
            if self.layout.products:
                options["maxnreg"] = MAX_REGISTERS
        return options

    @functools.cached_property
    def compiled(self) -> Any:
        """What a launch on aligned tensors compiles, and then finds in Triton's cache."""
        pointers = {"tables": "*i32"}
        pointers |= {f"{name}_": "*" + dtype.replace("f", "fp") for name, dtype in self.program.buffers.items()}
        integers = dict.fromkeys(self.program.integers, "i64") | {"_zero": "i32"}
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(pointers))}
        source = ASTSource(self.function, pointers | integers, attrs=aligned)
        return triton.compile(source, target=GPUTarget("cuda", self.architecture, 32), options=self.options)

    @functools.cached_property
    def resources(self) -> Resources:
        report = inspected(self.compiled.asm["cubin"], "-res-usage")
        usage = {name: int(amount) for name, amount in re.findall(r"([A-Z]+):(\d+)", report)}
        return Resources(usage["REG"], usage["STACK"] + usage["LOCAL"], self.compiled.metadata.shared)

    def fits(self, may_spill: bool = False) -> bool:
        """Whether the kernel stays on the chip, or with `may_spill`, can run on it at all."""
        used = self.resources
        limit = _SPILL_LIMIT_WITH_PRODUCTS if self.layout.products else _SPILL_LIMIT
        return used.shared_bytes <= shared_bytes(self.architecture) and (may_spill or used.local_bytes <= limit)


class Kernel:
    """A program, printed for each kind of card and each setting of torch's matmul precision that it meets."""

    def __init__(self, program: Program) -> None:
        self.program, self.lanes = program, program.lanes
        self._statements = program.lowered(NATIVE, on_the_card)
        self.layout = Layout(self._statements, program.lanes, field=not program.narrow)
        self.printed = functools.cache(self._print)

    def _print(self, architecture: int, allows_tf32: bool) -> Printed:
        """With weights that stay in shared memory or, if that leaves too little of it, with none."""
        precision = "tf32" if allows_tf32 else "split"
        if architecture < _FIRST_WITH_TF32:
            precision = "ieee"
        ptx = _is_compiled_to_ptx(architecture)
        for room in (shared_bytes(architecture) - _PASSAGE, 0):
            emitter = Emitter(self.program, self._statements, self.layout, Target(precision, room, ptx))
            printed = Printed(self.program, emitter, architecture)
            if not (ptx and self.layout.products) or printed.fits(may_spill=True):
                break
        return printed

    def fits(self, device: torch.device, may_spill: bool) -> bool:
        if self.layout.is_too_large() and not may_spill:
            return False
        architecture = _architecture(device)
        return not _is_compiled_to_ptx(architecture) or self.printed(architecture, _allows_tf32()).fits(may_spill)

    def workers(self, tiles: int, work: float, memory: int = 0) -> int:
        return max(1, min(tiles, _SCRATCH // max(memory, 1)))

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        arguments["tiles"], arguments["share"] = tiles, -(-tiles // workers)
        buffers = [arguments[name] for name in self.program.buffers]
        integers = [arguments[name] for name in self.program.integers]
        device = buffers[0].device
        printed = self.printed(_architecture(device), _allows_tf32())
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with on_device, np.errstate(all="ignore"):  # the interpreter computes with NumPy
            printed.function[(workers,)](printed.tables(device), *buffers, *integers, 0, **printed.options)
