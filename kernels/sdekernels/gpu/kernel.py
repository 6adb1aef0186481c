"""Compiles a program with Triton and launches it. Triton keeps its own disk cache."""

from __future__ import annotations

import contextlib
import functools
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

from ..ir.graph import BITS, NARROW, ordered
from ..ir.program import Program, walk
from .emit import Emitter

_SCRATCH = 1 << 30
"""Bytes that the workers of a backward kernel may take together."""

_SPILL_LIMIT = 1024
"""Bytes of local memory a thread above which a kernel no longer counts as staying on the chip."""

_SHARED_LIMIT = {80: 163 * 1024, 87: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def lanes(dtype: str, members: int | None = None, width: int = 0) -> int:
    """Lanes in a tile of a field, or of members whose widest value is `width`: fewer as each needs more registers."""
    if members is None:
        return 256
    return 128 if width <= NARROW else max(16, min(64, 32768 // BITS[dtype] >> (width - 1).bit_length()))


class Resources(NamedTuple):
    """What a thread of a compiled kernel takes, and what its block takes of shared memory."""

    registers: int
    local_bytes: int
    shared_bytes: int


class Kernel:
    """A program as a Triton function."""

    def __init__(self, program: Program) -> None:
        emitter = Emitter(program)
        self.lanes, self.source = program.lanes, emitter.source
        self._buffers, self._integers = program.buffers, program.integers
        self._tables = functools.cache(lambda device: torch.tensor([*emitter.tables, 0], device=device).int())
        nodes = ordered(x for statement in walk(program.statements) for x in statement.args)
        widest = max(x.width for x in nodes if x.op != "load")
        self._weight_bytes = max((x.args[1].width * BITS[x.dtype] // 8 for x in nodes if x.op == "dense"), default=0)
        self._options = {"num_warps": 8 if widest > 32 else 4, "num_stages": 1, "enable_fp_fusion": True}
        if self._weight_bytes:  # or ptxas spills to save registers that it is not short of
            self._options["maxnreg"] = 255
        self._fits = functools.cache(self.fits_on)
        name = f"<sdekernels {program.digest()}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name  # Triton reads the source
        scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
        exec(compile(self.source, name, "exec"), scope)
        self._function = triton.jit(scope["kernel"], do_not_specialize=program.integers)

    def resources(self, architecture: int) -> Resources:
        """Compile for a compute capability, such as 90. This needs no GPU."""
        signature = {"tables": "*i32"} | {f"{x}_": "*" + dtype.replace("f", "fp") for x, dtype in self._buffers.items()}
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(signature))}
        source = ASTSource(self._function, signature | dict.fromkeys(self._integers, "i64"), attrs=aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=self._options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usage = {name: int(amount) for name, amount in re.findall(r"([A-Z]+):(\d+)", report)}
        return Resources(usage["REG"], usage["STACK"] + usage["LOCAL"], compiled.metadata.shared)

    def fits_on(self, architecture: int, may_spill: bool = False) -> bool:
        """Whether the kernel stays on a chip of this compute capability, or with `may_spill`, can run on it at all."""
        shared = _SHARED_LIMIT.get(architecture, (99 if architecture > 80 else 48) * 1024)
        if self._weight_bytes > shared:  # a layer passes through shared memory whole; this saves a long compile
            return False
        used = self.resources(architecture)
        return (may_spill or used.local_bytes <= _SPILL_LIMIT) and used.shared_bytes <= shared

    def fits(self, may_spill: bool) -> bool:
        if triton.knobs.runtime.interpret or torch.version.hip:
            return True
        major, minor = torch.cuda.get_device_capability()
        return self._fits(10 * major + minor, may_spill)

    def workers(self, tiles: int, work: float, memory: int = 0) -> int:
        return max(1, min(tiles, _SCRATCH // max(memory, 1)))

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        arguments["tiles"], arguments["share"] = tiles, -(-tiles // workers)
        buffers = [arguments[name] for name in self._buffers]
        integers = [arguments[name] for name in self._integers]
        device = buffers[0].device
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with on_device, np.errstate(all="ignore"):  # the interpreter computes with NumPy
            self._function[(workers,)](self._tables(device), *buffers, *integers, **self._options)
