"""Memory as the operating system counts it, which includes tensors, arrays and the kernels' scratch space."""

import json
import sys

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")

MEASURE = """
import json, pathlib, torch, sdesolve

def megabytes(key):
    return int(pathlib.Path("/proc/self/status").read_text().split(key)[1].split()[0]) / 1024

def growth(steps, members, outputs=2, **options):
    sde = sdesolve.SDE(lambda t, y: -y, lambda t, y: 2**0.5)

    def solve(steps):
        ts = torch.linspace(0, 8, min(outputs, steps + 1))
        ys = sdesolve.sdeint(sde, torch.zeros(members, 1), ts, dt=8 / steps, method="euler", seed=0, **options)
        assert 0.5 < ys[-1].var() < 1.6

    solve(steps // 8)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS:")
    solve(steps)
    return megabytes("VmHWM:") - before

print(json.dumps({
    "trajectory": growth(2**20, 64, tier="trajectory"),
    "step": growth(2**11, 2**15, tier="step"),
    "torch": growth(2**11, 2**15, backend="torch"),
    "every state": growth(2**11, 2**15, outputs=2**11 + 1, tier="trajectory"),
}))
"""


def test_a_solve_takes_constant_memory_on_every_tier():
    """All the states of each solve would take 256 MB. The solve that keeps them shows that they would be seen."""
    growth = json.loads(python(MEASURE))
    assert growth.pop("every state") > 200
    assert max(growth.values()) < 24, growth
