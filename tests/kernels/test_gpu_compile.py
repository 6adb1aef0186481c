"""What the compiled kernels cost, by the count of their instructions. `make test-oldest` counts on Triton 3.6."""

import json
from importlib.metadata import version

import torch

import sdesolve
from benchmarks.gpu_count import Count, loops
from benchmarks.gpu_programs import wiener_program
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


def compiled(call):
    return json.loads(python(f"from tests.kernels.gpu_programs import *; {call}", TRITON_INTERPRET="0"))


def test_time_loops_keep_to_their_budgets():
    found = compiled(f"print_counts({[*BUDGETS, 'gradient of MLP']}, 90)")
    counts = {name: Count(*figures) for name, figures in found.items()}
    for name, (instructions, barriers) in BUDGETS.items():
        assert 100 < counts[name].instructions <= instructions, name
        assert counts[name].barriers <= barriers, name
    assert counts["MLP"].instructions < counts["gradient of MLP"].instructions <= 4.5 * counts["MLP"].instructions


def test_every_kind_of_kernel_compiles_and_stays_on_the_chip():
    architecture = 80 if version("triton").startswith("3.6") else 90  # the older card with the older compiler
    found = compiled(f"print_compiled({architecture})")
    assert found["fit"] and found["compiled once"]
    assert found["quotients and roots"] == ["div.rn.f32", "sqrt.approx.ftz.f32", "sqrt.rn.f32"]  # the noise's is rough


def test_the_gradient_of_layers_128_wide_stays_on_the_chip():
    assert compiled("print_wide_fits(90)")


def test_a_kernel_is_fitted_to_the_card_that_holds_the_data(monkeypatch):
    from sdekernels.gpu import launch

    capabilities = {0: (7, 5), 1: (9, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
    monkeypatch.setattr(launch, "_architecture", launch._architecture.__wrapped__)  # without its cache
    monkeypatch.setattr(launch, "_is_compiled_to_ptx", lambda _: True)
    monkeypatch.setattr(launch.Printed, "fits", lambda self, _: self.architecture == 90)
    kernel = launch.Kernel(wiener_program())
    assert [kernel.fits(torch.device("cuda", n), False) for n in (0, 1)] == [False, True]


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
