"""What the compiled kernels cost, by the count of their instructions, on the installed Triton and on the oldest."""

import json
import os
import sys

import pytest
import torch

import sdesolve
from benchmarks.gpu_count import Count, loops
from tests.support import device_of, needs_triton, python

pytestmark = needs_triton

# The most instructions a member-step, and barriers a step.
BUDGETS = {
    "Lorenz": (160, 0),
    "Lorenz-96": (700, 0),
    "general noise": (1200, 0),
    "time-dependent MLP": (2200, 0),
    "MLP": (5500, 4),
    "Wiener": (160, 0),  # one draw of four normals takes about 110, so a second would not fit
}


def compiled(call, triton):
    paths = sys.path
    if triton == "oldest":
        folder = os.environ.get("OLDEST_TRITON", "")
        if not os.path.isdir(folder):
            pytest.skip("`make test` installs the oldest Triton, and names its folder in $OLDEST_TRITON")
        paths = [folder, *paths]
    code = f"from tests.kernels.gpu_programs import *; {call}"
    return json.loads(python(code, TRITON_INTERPRET="0", PYTHONPATH=os.pathsep.join(paths)))


@pytest.mark.parametrize("triton", ["installed", "oldest"])
def test_time_loops_keep_to_their_budgets(triton):
    found = compiled(f"print_counts({[*BUDGETS, 'gradient of MLP']}, 90)", triton)
    counts = {name: Count(*figures) for name, figures in found.items()}
    for name, (instructions, barriers) in BUDGETS.items():
        assert 100 < counts[name].instructions <= instructions, name
        assert counts[name].barriers <= barriers, name
    assert counts["MLP"].instructions < counts["gradient of MLP"].instructions <= 4.5 * counts["MLP"].instructions


@pytest.mark.parametrize(("triton", "architecture"), [("installed", 90), ("oldest", 80)])
def test_every_kind_of_kernel_compiles_and_stays_on_the_chip(triton, architecture):
    assert set(compiled(f"print_fits({architecture})", triton)) == {True}


def test_the_count_takes_the_innermost_loops_with_their_branches():
    code = ["MOV", "MOV", "FFMA", "@P0 BRA 0x60", "IMAD", "@P1 BRA 0x40", "STG", "@P2 BRA 0x20", "@P3 BRA 0x10", "EXIT"]
    listing = "\n".join(f"/*{16 * n:04x}*/  {text} ;" for n, text in enumerate([*code, "FMUL", "BRA 0x30"]))
    assert [len(body) for body in loops(listing)] == [6]


def test_a_kernel_that_does_not_fit_gives_way_to_the_fused_step_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("sdekernels.gpu.launch.Kernel.fits", lambda self, device, may_spill: may_spill)
    sde = sdesolve.SDE(lambda t, y: y.cosh().atan(), lambda t, y: y)
    problem = sde, torch.ones(4, 2, device=device_of("triton")), [0, 1]
    how = sdesolve.explain(*problem, backend="triton", method="euler")
    assert how.tier == "step" and "registers" in how.reason
    assert sdesolve.explain(*problem, backend="triton", method="euler", tier="trajectory").tier == "trajectory"
