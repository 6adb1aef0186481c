"""Euler-Maruyama in float32, through `sdeint` with its default back end."""

import functools
import os
import subprocess
import sys

import pytest
import torch

import sdesolve

from .agreement import assert_same_law
from .peers import agreement, ours, peers, torch_peers, torch_task
from .workloads import DT, GBM, LORENZ, MLP, OTHERS

HEADLINE = {
    "lorenz-16384x1000": (LORENZ, 16384, 1000, False, 12),
    "lorenz-64x1000": (LORENZ, 64, 1000, False, 3),
    "mlp-4096x200": (MLP, 4096, 200, False, 4),
    "mlp-64x200": (MLP, 64, 200, False, 3),
    "mlp_gradient-4096x200": (MLP, 4096, 200, True, 3),
    "mlp_gradient-64x200": (MLP, 64, 200, True, 2),
}
LARGE = {
    "lorenz-1048576x1000": (LORENZ, 2**20, 1000, False),
    "mlp-131072x200": (MLP, 2**17, 200, False),
    "mlp_gradient-131072x200": (MLP, 2**17, 200, True),
}


def gpu_targets(workload):
    """An SDE in closed form should gain more than a network."""
    return {"target": 3 if workload.parameters else 6, "over_torchsde": 50}


@pytest.mark.parametrize("row", HEADLINE)
def test_headline(race, device, all_peers, row):
    workload, paths, steps, gradient, target = HEADLINE[row]
    task = workload, paths, steps, device, gradient
    targets = {"target": target} if device == "cpu" else gpu_targets(workload)
    race(ours(*task), peers(*task, all_peers), agree=agreement(paths, gradient), **targets)


@pytest.mark.parametrize("row", LARGE)
def test_large(race, cuda, row):
    """Ensembles that fill a GPU."""
    workload, paths, steps, gradient = LARGE[row]
    task = workload, paths, steps, cuda, gradient
    race(ours(*task), peers(*task), agree=agreement(paths, gradient), **gpu_targets(workload))


@pytest.mark.parametrize("paths", [1, 100, 100_000])
@pytest.mark.parametrize("workload", OTHERS, ids=lambda workload: workload.name)
def test_other(race, device, all_peers, workload, paths):
    """On 100,000 paths a CPU peer needs minutes, so it takes a twentieth of the steps and its time is scaled."""
    scale = 20 if paths > 100 and device == "cpu" else 1
    others = peers(workload, paths, 1000 // scale, device, everyone=all_peers)
    as_short = ours(workload, paths, 1000 // scale, device)()
    target = 2
    if device == "cuda":
        target = gpu_targets(workload)["target"]
    elif paths == 1:
        target = 0.6  # one path is mostly the call's own time, which `sdesolve.compile` saves
    race(ours(workload, paths, 1000, device), others, target, scale, agree=lambda _, y: assert_same_law(as_short, y))


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("shape", [(64, 200), (8, 4096), (256, 8192)], ids=str)
def test_fused_step(race, device, shape, gradient):
    """States too wide for one kernel, with cheap f and g, so that the step itself is what is timed.

    In a gradient, and on a small state, most of the time is torch's own, in f and g. There we only have to keep up.
    """
    rate = torch.nn.Parameter(torch.full(shape[1:], -0.5, device=device))
    sde = sdesolve.SDE(lambda t, y: rate * y, lambda t, y: 0.1 * y)
    sde.rate, y0, steps = rate, torch.ones(shape, device=device), 32
    task = torch_task(lambda: sdesolve.sdeint(sde, y0, [0, steps * DT], dt=DT, method="euler")[-1], sde, gradient)
    target = 2 if device == "cuda" or (shape[1] > 200 and not gradient) else 1
    race(task, torch_peers(sde, y0, steps, gradient, compiled=False), target, agree=agreement(shape[0], gradient))


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize(("paths", "steps"), [(1, 4), (1, 50), (1, 64), (100, 50), (10_000, 50)])
def test_auto_against_our_torch_tier(race, device, paths, steps, gradient):
    task = OTHERS[4], paths, steps, device, gradient
    plain = {"backend=torch": ours(*task, seed=0, backend="torch")}
    race(ours(*task, seed=0), plain, 1 / 1.1, agree=functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3))


def test_fused_step_bandwidth(race, cuda):
    """f and g cost nothing, so a step reads two fields and writes one: as much traffic as a copy and a half."""
    y0, drift, g = *torch.randn(2, 64, 4, 512, 512, device=cuda), torch.ones((), device=cuda)
    sde, steps = sdesolve.SDE(lambda t, y: drift, lambda t, y: g), 128
    options = {"dt": DT, "method": "euler", "tier": "step"}
    copies = {"device copy": lambda: [y0.clone().shape for _ in range(steps * 3 // 2)]}
    race(lambda: sdesolve.sdeint(sde, y0, [0, steps * DT], **options), copies, 0.8)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_graph_replay(race, cuda, method):
    """A small convolutional drift, whose steps are bound by their launches, with an output at every fourth step."""
    layers = [x for _ in range(8) for x in (torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.SiLU())]
    net, y0 = torch.nn.Sequential(*layers).to(cuda), torch.randn(8, 16, 32, 64, device=cuda)
    sde, ts = sdesolve.SDE(lambda t, y: net(y), lambda t, y: 0.1, additive=True), torch.arange(65) * 4 * DT

    @torch.no_grad()
    def solve(**options):
        for _ in sdesolve.trajectory(sde, y0, ts, dt=DT, method=method, on_nonfinite="ignore", **options):
            pass

    race(solve, {"backend=torch": lambda: solve(backend="torch")}, 1.5)


def test_path_steps_per_second(benchmark, report, cuda):
    task = ours(GBM, 2**23, 256, cuda)
    if benchmark.disabled:
        task()
        return
    benchmark.pedantic(lambda: task().sum().item(), rounds=5, warmup_rounds=1)
    rate = benchmark.extra_info["path_steps_per_second"] = 2**31 / benchmark.stats.stats.min
    report(f"{rate:.3g} path-steps/s, target 1.7e11", rate >= 1.7e11)


def in_fresh_process(code, cache=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | ({"SDESOLVE_CACHE": cache} if cache else {})
    prelude = "from time import perf_counter; from benchmarks.peers import *; from benchmarks.workloads import *\n"
    return float(subprocess.check_output([sys.executable, "-c", prelude + code], env=environment))


@pytest.mark.parametrize(("name", "gradient", "limit"), [("LORENZ", False, 5), ("MLP", True, 15)])
def test_first_call(benchmark, report, tmp_path, name, gradient, limit):
    code = f"run = ours({name}, 4096, 200, 'cpu', {gradient}); t = perf_counter(); run(); print(perf_counter() - t)"
    cold = benchmark.pedantic(in_fresh_process, (code, str(tmp_path)))
    cached = in_fresh_process(code, str(tmp_path))
    benchmark.extra_info.update(cold=cold, cached=cached)
    report(f"{cold:.2f} s with an empty cache (target {limit} s), {cached:.2f} s in a later process", cold < limit)


def peak_growth(warm_up, task):
    """How many MB the peak resident memory grows by during a task (Linux)."""
    return in_fresh_process(f"""
def status(key): return int(open('/proc/self/status').read().split(key)[1].split()[0]) / 1024
run = {task}; {warm_up}()
open('/proc/self/clear_refs', 'w').write('5'); before = status('VmRSS:'); run(); print(status('VmHWM:') - before)""")


def test_gradient_memory(benchmark, report):
    mine = benchmark.pedantic(peak_growth, ("ours(MLP, 64, 200, 'cpu', True)", "ours(MLP, 4096, 200, 'cpu', True)"))
    loop = "torch_peers(MLP.sde('cpu'), torch.tensor(MLP.y0({})), 200, True, compiled=False)['torch loop']"
    theirs = peak_growth(loop.format(64), loop.format(4096))
    report(f"{mine:.1f} MB against the torch loop's {theirs:.0f} MB, target a tenth", mine < theirs / 10)


def test_memory_of_ten_million_steps(benchmark, report):
    growth = benchmark.pedantic(peak_growth, ("ours(LORENZ, 64, 10**5, 'cpu')", "ours(LORENZ, 64, 10**7, 'cpu')"))
    report(f"{growth:.1f} MB more than at 100,000 steps, target 32", growth < 32)
