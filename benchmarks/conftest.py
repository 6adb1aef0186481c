"""`race` times us beside the peers, and the run ends with a table of the ratios."""

import json
import math
import os

import pytest
import torch

from .agreement import assert_finite
from .timing import finished, once, time_together, use_cpu_time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or jax takes the card's memory from torch

LINES = []
VERDICTS = {True: "met", False: "MISSED"}


def pytest_addoption(parser):
    parser.addoption("--all-peers", action="store_true", help="also time the peers that are far behind another")
    parser.addoption("--check-targets", action="store_true", help="fail the benchmarks that miss their targets")
    parser.addoption("--cpu-time", action="store_true", help="count CPU time on one thread, for a busy machine")


def pytest_configure(config):
    if config.getoption("--cpu-time"):
        use_cpu_time()


@pytest.fixture
def all_peers(request):
    return request.config.getoption("--all-peers")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(params=["cuda"])
def cuda(request):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def report(request, benchmark):
    """Adds a line to the table, marked by whether it `met` its target. A miss fails only with --check-targets.

    $BENCHMARK_LOG gets the figures at once, so that a stopped run keeps them.
    """

    def add(text, met=None):
        name = request.node.name.removeprefix("test_")
        verdict = "" if met is None else VERDICTS[bool(met)]
        LINES.append(f"{name:58}{verdict:7}{text}")
        if path := os.environ.get("BENCHMARK_LOG"):
            with open(path, "a") as log:
                print(json.dumps({"name": name, "verdict": verdict, **benchmark.extra_info}), file=log)
        if verdict == "MISSED" and request.config.getoption("--check-targets"):
            pytest.fail(f"missed its target: {text}", pytrace=False)

    return add


def _keeping(results, name, task):
    def run():
        results.pop(name, None)  # so that a contender can reuse its memory
        results[name] = task()

    return run


@pytest.fixture
def race(benchmark, report, all_peers):
    """Reports the fastest peer's time over ours, beside a target. `scale` multiplies the peers' times.

    Every contender's result must be finite, and `agree(ours, theirs)` must pass for each peer that finished.
    """

    def run(ours, peers, target, scale=1, over_torchsde=0, agree=None):
        results = {}
        ours = finished(_keeping(results, "sdesolve", ours))
        peers = {name: _keeping(results, name, task) for name, task in peers.items()}
        first = once(ours)
        if benchmark.disabled:  # a run that only fills the compilers' caches
            return [once(task) for task in peers.values()]
        mine, times = time_together(ours, peers, patient=all_peers or over_torchsde > 0)
        times = {name: scale * seconds for name, seconds in times.items()}
        benchmark.pedantic(ours, rounds=max(1, min(50, int(0.05 / mine))))
        mine = min(mine, benchmark.stats.stats.min)

        for name, result in results.items():
            assert_finite(result, name)
            if agree and name in peers:
                agree(results["sdesolve"], result)

        ratio = min(times.values()) / mine
        benchmark.extra_info.update(seconds=mine, first_call=first, peers=times, ratio=ratio, target=target)
        others = ", ".join(f"{name} {1e3 * times[name]:.4g}" for name in sorted(times, key=times.get))
        others = others.replace(" inf", " stopped")
        met = ratio >= target and times.get("torchsde", math.inf) >= over_torchsde * mine
        report(f"{ratio:7.2f}x  {target:4.2g}x {1e3 * mine:9.4g} ms  first {first:5.2f} s | {others}", met)

    return run


def pytest_terminal_summary(terminalreporter):
    if LINES:
        terminalreporter.section("ratio over the fastest peer, target, our time, our first call | the peers in ms")
        terminalreporter.write_line("\n".join(LINES))
