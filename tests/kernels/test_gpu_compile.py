import json

import pytest
import torch

import sdesolve
from tests.support import device_of, needs_triton, python

pytestmark = needs_triton


def spills(group, architecture):
    """The bytes that a thread of each kernel spills, or None for a kernel that `auto` would not use."""
    code = f"from tests.kernels.gpu_programs import main; main({group!r}, {architecture})"
    return json.loads(python(code, TRITON_INTERPRET="0"))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("group", ["fields", "closed_forms"])
def test_kernels_compile_without_spills(group, architecture):
    assert set(spills(group, architecture)) == {0}


@pytest.mark.parametrize("architecture", [80, 90])
def test_a_small_network_stays_on_the_chip(architecture):
    forward, backward = spills("networks", architecture)
    assert forward == 0 and backward is not None


def test_kernels_that_spill_badly_or_overflow_shared_memory_are_turned_down():
    assert spills("too_wide", 80) == [None, None]


def test_a_kernel_that_does_not_fit_gives_way_to_the_fused_step_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("sdekernels.gpu.kernel.Kernel.fits", lambda *_, may_spill: may_spill)
    sde = sdesolve.SDE(lambda t, y: y.cosh().atan(), lambda t, y: y)
    problem = sde, torch.ones(4, 2, device=device_of("triton")), [0, 1]
    how = sdesolve.explain(*problem, backend="triton")
    assert how.tier == "step" and "registers" in how.reason
    assert sdesolve.explain(*problem, backend="triton", tier="trajectory").tier == "trajectory"
