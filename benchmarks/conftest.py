"""`race` times us beside the peers, and the run ends with a table of the ratios."""

import json
import math
import os

import pytest
import torch

from .timing import finished, once, time_together

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or jax takes the card's memory from torch

LINES = []


def pytest_addoption(parser):
    parser.addoption("--all-peers", action="store_true", help="also time the peers that are far behind another")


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
    """Adds a line to the table. $BENCHMARK_LOG gets the figures at once, so that a stopped run keeps them."""

    def add(text):
        name = request.node.name.removeprefix("test_")
        LINES.append(f"{name:58}{text}")
        if path := os.environ.get("BENCHMARK_LOG"):
            with open(path, "a") as log:
                print(json.dumps({"name": name, **benchmark.extra_info}), file=log)

    return add


@pytest.fixture
def race(benchmark, report, all_peers):
    """Holds the fastest peer's time over ours to a target. `scale` multiplies the peers' times."""

    def run(ours, peers, target, scale=1, over_torchsde=0):
        ours = finished(ours)
        first = once(ours)
        if benchmark.disabled:  # a run that only fills the compilers' caches
            return [once(task) for task in peers.values()]
        mine, times = time_together(ours, peers, patient=all_peers or over_torchsde > 0)
        times = {name: scale * seconds for name, seconds in times.items()}
        benchmark.pedantic(ours, rounds=max(1, min(50, int(0.05 / mine))))
        mine = min(mine, benchmark.stats.stats.min)
        ratio = min(times.values()) / mine
        benchmark.extra_info.update(seconds=mine, first_call=first, peers=times, ratio=ratio, target=target)
        others = ", ".join(f"{name} {1e3 * times[name]:.4g}" for name in sorted(times, key=times.get))
        others = others.replace(" inf", " stopped")
        verdict = "met" if ratio >= target else "MISSED"
        report(f"{ratio:7.2f}x  {target:4.2g}x {verdict:7}{1e3 * mine:9.4g} ms  first {first:5.2f} s | {others}")
        assert ratio >= target, f"{ratio:.2f} times the fastest peer, but the target is {target}"
        assert times.get("torchsde", math.inf) >= over_torchsde * mine, f"less than {over_torchsde} times torchsde"

    return run


def pytest_terminal_summary(terminalreporter):
    if LINES:
        terminalreporter.section("ratio over the fastest peer, target, our time, our first call | the peers in ms")
        terminalreporter.write_line("\n".join(LINES))
