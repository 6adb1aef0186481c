"""Users' programs with default settings, beside torchsde, and beside diffrax where that is the faster."""

import pytest
import torch

import sdesolve

from .agreement import assert_same_law
from .peers import HAS_DIFFRAX, ours, peers, torch_task
from .programs import PROGRAMS
from .programs.program import assert_as_torchsde, with_options
from .workloads import DT, OTHERS

torchsde = pytest.importorskip("torchsde")


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(race, device, name):
    program = PROGRAMS[name]
    run = program.load(device)
    assert_as_torchsde(run)
    others = {"torchsde": lambda: run(torchsde)}
    if program.diffrax and HAS_DIFFRAX and device == "cpu":
        others["diffrax"] = program.diffrax()
        assert_same_law(run(sdesolve)[0], others["diffrax"]()[0])
    race(lambda: run(sdesolve), others, program.target)


@pytest.mark.parametrize("options", [{"tier": "step"}, {"backend": "torch"}], ids=["step", "torch"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_on_a_lower_tier(race, all_peers, name, options):
    if not all_peers:
        pytest.skip("needs --all-peers")
    run, library = PROGRAMS[name].load(), with_options(**options)
    assert_as_torchsde(run, library)
    race(lambda: run(library), {"torchsde": lambda: run(torchsde)}, 1)


@pytest.mark.parametrize("workload", OTHERS[:3], ids=lambda workload: workload.name)
def test_one_prepared_path(race, workload):
    """One path of a tiny SDE in an inner loop, where the call's own time counts most."""
    sde, y0 = workload.sde("cpu"), torch.tensor(workload.y0(1))
    solve = sdesolve.compile(sde, y0, [0, 1000 * DT], dt=DT, method="euler")
    torch.testing.assert_close(solve(y0, seed=1)[-1], ours(workload, 1, 1000, "cpu", seed=1)())
    race(torch_task(lambda: solve(y0, seed=1), sde, False), peers(workload, 1, 1000, "cpu", everyone=False), 2)
