"""The two back ends, and the memory that their kernels work on."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ..ir.graph import const
from ..ir.philox import normals
from ..ir.program import Program

DTYPES = {torch.float32: "f32", torch.float64: "f64"}
_MODULES = {"numba": "..cpu.kernel", "triton": "..gpu.launch"}
_FIRST_NORMALS = -0.991138, -0.924663, -0.617609, 0.482069
_HUGE = 1 << 22
_compiling = threading.RLock()


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched here. The caller gives way to torch."""


class Kernel(Protocol):
    """A compiled program."""

    lanes: int

    def fits(self, device: torch.device, may_spill: bool) -> bool:
        """False if it needs more than the device's chip has or, unless it `may_spill`, spills badly."""

    def workers(self, tiles: int, work: float, memory: int = 0) -> int:
        """How many workers to share the tiles among, if a lane does `work` operations and a worker needs `memory`."""

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        """Run on the program's buffers (contiguous tensors) and integers, given by name."""


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_draws_the_noise(device: torch.device) -> bool:
    """Whether the first four normals of key 0 are right. Every tier takes its noise from such a kernel."""
    program, zero = Program(32, narrow=False), const(0, "u32")
    drawn = normals(program.integer("key"), program.lane, zero, zero, zero, 4, "f32")
    program.store_plane("out", program.worker, drawn)
    out = torch.empty((4, 32), dtype=torch.float32, device=device)
    _kernel("triton", program)(1, 1, {"key": 0, "out": out})
    return bool(np.allclose(out[:, 0].tolist(), _FIRST_NORMALS, rtol=0, atol=1e-5))


@functools.cache
def _triton_fault(device: torch.device) -> str | None:
    """Why Triton cannot be used on a device. It needs a C compiler and Python.h, which slim containers lack."""
    if not _has_triton():
        return "Triton is not installed (pip install triton; Linux only)"
    try:
        if _triton_draws_the_noise(device):
            return None
        fault = f"Triton draws wrong noise on {device}. Please report this"
    except KernelError as error:
        fault = f"Triton cannot launch on {device}, where it needs a C compiler and Python.h: {error}"
    warnings.warn(f"{fault}. Solves run in torch, with noise from the CPU, which is slower.", stacklevel=1)
    return fault


def backend_for(device: torch.device) -> str | None:
    """The back end whose kernels run on a device, if there is one."""
    if device.type == "cuda" and not _triton_fault(device):
        return "triton"
    return "numba" if device.type == "cpu" else None


def unavailable(backend: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device, or None if it can."""
    if backend == "numba":
        return None if device.type == "cpu" else f"the numba back end runs on the CPU, but the data is on {device}"
    if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1" or not _has_triton():
        return _triton_fault(device)
    return f"the triton back end runs on CUDA, but the data is on {device}"


@functools.cache
def module(backend: str) -> Any:
    """A back end's `lanes(dtype, members, width, layers)` and `Kernel(program)`, imported on first use."""
    return importlib.import_module(_MODULES[backend], __package__)


class Kernels:
    """The variants of one program. `build(backend, *variant)` makes each when it is first needed."""

    def __init__(self, build: Callable[..., Program]) -> None:
        self._build = build
        self._made: dict[Hashable, Kernel] = {}

    def __call__(self, *key: Any) -> Kernel:
        if key not in self._made:
            with _compiling:
                if key not in self._made:
                    self._made[key] = _kernel(key[0], self._build(*key))
        return self._made[key]


def _guarded(backend: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # compilers raise errors of every kind
        raise KernelError(f"{backend} failed with {type(error).__name__}: {error}") from error


class _Guarded:
    """A back end's kernel whose failures are `KernelError`s. Triton compiles as late as the first launch."""

    def __init__(self, backend: str, program: Program) -> None:
        kernel = _guarded(backend, lambda: module(backend).Kernel(program))
        self.lanes, self.workers = kernel.lanes, kernel.workers
        self.fits = functools.partial(_guarded, backend, kernel.fits)
        self._launch = functools.partial(_guarded, backend, kernel)

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        self._launch(tiles, workers, arguments)


_by_digest: dict[tuple[str, str], Kernel] = {}


def _kernel(backend: str, program: Program) -> Kernel:
    key = backend, program.digest()
    if key not in _by_digest:
        _by_digest[key] = _Guarded(backend, program)
    return _by_digest[key]


if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that is half done
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def _huge(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks Linux for huge pages, which makes the first write to a large block several times faster."""
    count = math.prod(shape)
    raw = np.empty(count + 32, f"f{dtype.itemsize}")
    skip = -raw.__array_interface__["data"][0] % 128 // dtype.itemsize
    return torch.from_numpy(raw[skip : skip + count].reshape(shape))


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that returns fresh, uninitialised tensors."""
    if math.prod(shape) * dtype.itemsize >= _HUGE and device.type == "cpu":
        return functools.partial(_huge, shape, dtype)
    return functools.partial(torch.empty, tuple(shape), dtype=dtype, device=device)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return allocator(shape, dtype, device)()


def table(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Numbers from the host as a new tensor, without waiting for a GPU to finish its earlier work."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")


def is_plain(x: torch.Tensor) -> bool:
    """False for the batched cotangents of a vectorised Jacobian, which have no memory of their own."""
    return torch._C._has_storage(x)
