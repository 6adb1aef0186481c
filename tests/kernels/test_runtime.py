"""Threads, processes, the disk cache and very large indices."""

import functools
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sdesolve
from sdekernels.cpu import cache, threads
from sdekernels.ir.program import Program
from sdekernels.programs.layout import FieldTile, MemberTile, split_field
from sdekernels.programs.walk import _kernels as walk_kernels
from sdekernels.runtime import backends, verify
from sdesolve.noise.seeds import noise_place
from tests.support import BACKENDS, assert_close, device_of, needs_triton, python, torch_threads

SDE = sdesolve.SDE(lambda t, y: torch.sin(y), lambda t, y: 0.3 * y)


def solve(seed):
    return sdesolve.sdeint(SDE, torch.ones(500, 2), [0, 1], method="euler", seed=seed)[-1]


@pytest.fixture
def two_threads():
    with torch_threads(2):
        yield


@pytest.mark.parametrize("openmp", [True, False])
def test_results_depend_on_neither_the_thread_count_nor_concurrent_callers(two_threads, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_team", None)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(solve, range(8)))
    torch.set_num_threads(1)
    assert all(torch.equal(y, solve(seed)) for seed, y in enumerate(together))


def test_kernels_follow_torch_set_num_threads(two_threads, monkeypatch):
    counts, run = [], threads.run
    solve(0)
    monkeypatch.setattr(
        threads, "run", lambda entry, address, count: counts.append(count) or run(entry, address, count)
    )
    for count in (1, 3):
        torch.set_num_threads(count)
        solve(0)
    assert counts == [1, 3]


@pytest.mark.filterwarnings("ignore")
def test_kernels_run_in_forked_dataloader_workers(two_threads):
    expected = [solve(seed) for seed in range(4)]
    loader = torch.utils.data.DataLoader(
        range(4), None, num_workers=2, collate_fn=solve, timeout=120, multiprocessing_context="fork"
    )
    assert all(map(torch.equal, loader, expected))


def test_the_cache_serves_later_processes_and_survives_racing_writers_and_damage(tmp_path):
    code = """if True:
        import sys, torch, sdesolve
        sde = sdesolve.SDE(lambda t, y: y.sin(), lambda t, y: 1)  # so large a sine calls into libm
        ys = sdesolve.sdeint(sde, torch.full((9, 20), 1e6), [0, 1], seed=1)
        print(ys.double().sum().item(), 'numba' in sys.modules)"""

    def run(_=None):
        return python(code, SDESOLVE_CACHE=str(tmp_path)).split()

    with ThreadPoolExecutor(2) as pool:
        (first, _), (second, _) = pool.map(run, range(2))
    assert run() == [first, "False"] and second == first
    assert stat.S_IMODE((tmp_path / "kernels").stat().st_mode) == 0o700
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100] + b"x" * 100)
    assert run() == [first, "True"]


def test_code_for_another_cpu_is_cached_apart(tmp_path):
    code = """if True:
        import sys, torch, sdesolve
        if {generic}:
            import numba
            numba.config.CPU_NAME, numba.config.CPU_FEATURES = 'generic', ''
        print(round(sdesolve.wiener_paths([0, 1], (9, 4), 1).sum().item(), 3), 'numba' in sys.modules)"""
    generic, native = (python(code.format(generic=x), SDESOLVE_CACHE=str(tmp_path)) for x in (True, False))
    assert native == generic and native.endswith("True")
    assert len(list((tmp_path / "kernels").iterdir())) == 2


@needs_triton
def test_where_triton_cannot_launch_cuda_gets_torch_and_noise_from_the_cpu(monkeypatch):
    def without_a_compiler(*args):
        raise RuntimeError("Failed to find C compiler")

    cuda, empty = torch.device("cuda"), torch.empty
    monkeypatch.setattr(backends, "_triton_fault", functools.cache(backends._triton_fault.__wrapped__))
    monkeypatch.setattr(backends.module("triton").Kernel, "__call__", without_a_compiler)
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: empty(*shape, dtype=dtype))
    with pytest.warns(UserWarning, match="Failed to find C compiler.*run in torch"):
        assert backends.backend_for(cuda) is None
    assert noise_place(cuda) == ("numba", torch.device("cpu"))
    assert "Python.h" in backends.unavailable("triton", cuda)


@pytest.mark.parametrize("tier", ["step", "trajectory"])
def test_a_backward_kernel_that_does_not_compile_gives_way_to_torch(monkeypatch, tier):
    def broken(program):
        raise RuntimeError("LLVM ERROR")

    y0 = torch.rand(5, 2, requires_grad=True)
    sde = sdesolve.SDE(lambda t, y: y.atan().cos(), lambda t, y: y.erf())
    options = {"method": "euler", "dt": 0.25, "seed": 1}
    found, expected = (sdesolve.sdeint(sde, y0, [0, 1], **options, **x) for x in ({"tier": tier}, {"backend": "torch"}))
    monkeypatch.setattr(backends.module("numba"), "Kernel", broken)
    monkeypatch.setattr(backends, "_by_digest", {})
    monkeypatch.setattr(verify, "_verdicts", {})
    monkeypatch.setattr(backends.Kernels, "__call__", _only_noise(backends.Kernels.__call__))
    with pytest.warns(UserWarning, match="LLVM ERROR"):
        assert_close(*(torch.autograd.grad(ys.sum(), y0)[0] for ys in (found, expected)))


def _only_noise(lookup):
    """Forget every kernel but those that draw the noise."""
    return lambda self, *key: lookup(self if self is walk_kernels else backends.Kernels(self._build), *key)


def test_a_cache_that_others_can_write_to_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("SDESOLVE_CACHE", str(tmp_path))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    os.chmod(tmp_path / "kernels", 0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.read("key") is None


def test_importing_sdesolve_loads_no_compiler():
    loaded = "import sys, sdesolve; print([m for m in ('numba', 'llvmlite', 'triton', 'xarray') if m in sys.modules])"
    assert python(loaded) == "[]"


def test_the_solver_needs_no_triton_and_leaves_the_name_kernels_to_hugging_face(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("owner = 'Hugging Face'")
    code = f"""if True:
        import sys
        sys.modules['triton'] = None
        sys.path.append({str(tmp_path)!r})
        import torch, sdesolve, kernels
        sde, y0 = sdesolve.SDE(lambda t, y: -y, lambda t, y: 0), torch.ones(1)
        print(kernels.owner, round(sdesolve.sdeint(sde, y0, [0, 1], method='euler')[1].item(), 2))
        try:
            sdesolve.sdeint(sde, y0, [0, 1], backend='triton')
        except ValueError as error:
            print(error)"""
    solved, refused = python(code).splitlines()
    assert solved == "Hugging Face 0.37" and "pip install triton" in refused


@pytest.mark.parametrize("field", [False, True], ids=["members", "field"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_indexing_is_right_beyond_two_to_the_31_elements(backend, field):
    """Runs only the last tile. The rest of the output is never touched, so it takes no memory."""
    size, device = 7, device_of(backend)
    members = 2**31 // size + 1003
    lanes = backends.module(backend).lanes("f32")
    runs, tiles, layout = split_field(members, size, lanes)
    program = Program(lanes, narrow=not field)
    zero = program.integer("zero")
    if field:
        tile = FieldTile(program, program.integer("last"), False, runs)
        program.store_rows("out", tile.rows, tile.normals(zero, zero, "f32"))
    else:
        tile, tiles = MemberTile(program, program.integer("last"), False), -(-members // lanes)
        program.store_rows("out", tile.rows(size), tile.normals(zero, zero, size, "f32"))
    out = (
        torch.from_numpy(np.zeros((members, size), np.float32))
        if device == "cpu"
        else torch.zeros(members, size, device=device)
    )
    arguments = layout | {"out": out, "last": tiles - 1, "zero": 0, "key": 5, "first_member": 0}
    backends.module(backend).Kernel(program)(1, 1, arguments)
    assert_close(out[-1], sdesolve.wiener_paths([0, 1], (1, size), 5, first_member=members - 1)[1, 0], ulps=8)
