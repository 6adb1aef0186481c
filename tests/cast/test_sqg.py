from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
from sdecast.__main__ import main
from sdecast.data.sqg import Physics
from sdecast.sqg.solver import SQG

CONSERVATIVE = Physics(size=16, relaxation_time=np.inf, hyperdiffusion_time=np.inf)


def smooth_state(size=16, trajectories=2):
    spectrum = torch.fft.rfft2(torch.randn(trajectories, 2, size, size, generator=torch.Generator().manual_seed(0)))
    spectrum[..., 5:-4, :] = 0
    spectrum[..., 5:] = 0
    return 10 * torch.fft.irfft2(spectrum.cdouble())


def test_simulator_follows_sqgturb_for_24_hours(real_data):
    reference = xr.load_dataset(real_data / "sqg/reference.nc")
    start, end = (torch.tensor(reference.theta.sel(time=time).values) for time in ("2000-01-01T00", "2000-01-02T00"))
    solver = SQG(Physics())
    assert (solver.advance(start, 72) - end).square().mean().sqrt() < 0.06
    np.testing.assert_allclose(solver.tendency(start), reference.tendency, atol=1e-4)


def test_two_crossed_waves_have_the_closed_form_tendency():
    p, k = CONSERVATIVE, 2 * np.pi / CONSERVATIVE.length
    y, x = np.meshgrid(*2 * [np.arange(16) * p.length / 16], indexing="ij")
    theta = np.stack([np.cos(k * x) + np.cos(2 * k * y), 0 * x])
    mu = np.array([k, 2 * k]) * p.buoyancy_frequency * p.depth / p.coriolis
    a, b = -p.depth / mu / np.tanh(mu) * p.gravity / (p.coriolis * p.reference_temperature)
    expected = -3600 * p.advection * (a - b) * 2 * k * k * np.sin(k * x) * np.sin(2 * k * y)
    tendency = SQG(p, dtype=torch.float64).tendency(torch.tensor(theta)[None])[0]
    np.testing.assert_allclose(tendency, [expected, 0 * x], atol=1e-12)


def test_advection_conserves_each_surfaces_mean_and_variance():
    theta = smooth_state()
    tendency = SQG(CONSERVATIVE, dtype=torch.float64).tendency(theta)
    assert tendency.abs().max() > 0.1
    assert tendency.mean((-2, -1)).abs().max() < 1e-12
    assert (theta * tendency).mean((-2, -1)).abs().max() < 1e-12


def test_rest_relaxes_to_the_jet_exponentially():
    physics = Physics(size=16, hyperdiffusion_time=np.inf)
    solver = SQG(physics, dtype=torch.float64)
    theta = solver.advance(torch.zeros(1, 2, 16, 16, dtype=torch.float64), 72)
    np.testing.assert_allclose(theta[0], solver.equilibrium * (1 - np.exp(-0.1)), atol=1e-10)


def test_time_stepping_is_fourth_order():
    def solve(steps):
        return SQG(replace(CONSERVATIVE, dt=9600 / steps), dtype=torch.float64).advance(smooth_state(), steps)

    coarse, fine = ((solve(steps) - solve(64)).norm() for steps in (4, 8))
    assert np.log2(float(coarse / fine)) == pytest.approx(4, abs=0.15)


def test_a_trajectory_depends_on_its_seed_and_number_but_not_on_its_batch():
    few, many, other = (
        sdecast.simulate_sqg(count, days=0.5, spinup_days=0.25, size=16, seed=seed, device="cpu")
        for count, seed in ((2, 0), (9, 0), (2, 1))
    )
    assert many.theta.sizes == {"trajectory": 9, "time": 3, "surface": 2, "y": 16, "x": 16}
    np.testing.assert_allclose(few.theta, many.theta[:2], atol=1e-5)
    assert (few.theta - other.theta).std() > 0.5
    assert (many.theta[0] - many.theta[8]).std() > 0.5


def test_saved_states_are_as_far_apart_as_their_times_say():
    """Without advection a saved state is the whole state, and each step of relaxation moves it by 0.005 K."""
    theta = sdecast.simulate_sqg(1, days=0.1, every="2h", spinup_days=20, size=8, device="cpu", advection=0).theta
    assert (np.diff(theta.time) == np.timedelta64(2, "h")).all()
    later = SQG(Physics(size=8, advection=0)).advance(torch.tensor(theta.values[:, 0]), 6)
    np.testing.assert_allclose(later, theta[:, -1], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"every": "25min"}, ValueError, "multiple of the time step, 20min"),
        ({"size": 30}, ValueError, "multiple of 4"),
        ({"days": -1}, ValueError, "days is -1"),
        ({"trajectories": 0}, ValueError, "trajectories is 0"),
        ({"trajectories": 10**8}, MemoryError, "GB"),
        ({"device": "abacus"}, ValueError, "device 'abacus'"),
        ({"advection": 1e6, "size": 8}, FloatingPointError, "blew up"),
    ],
)
def test_bad_simulations_are_refused_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        sdecast.simulate_sqg(**settings)


def test_the_command_writes_the_functions_runs_and_keeps_an_existing_file(tmp_path, capsys):
    settings = "--trajectories 2 --days 0.25 --every 3h --spinup-days 0 --size 8 --device cpu"
    line = ["simulate", "--out", str(file := tmp_path / "runs.nc"), *settings.split()]
    main(line)
    with pytest.raises(SystemExit):
        main([*line, "--seed", "1"])
    assert "already exists" in capsys.readouterr().err
    expected = sdecast.simulate_sqg(2, 0.25, "3h", spinup_days=0, size=8, device="cpu")
    xr.testing.assert_equal(xr.load_dataset(file), expected)


def test_a_run_does_not_depend_on_how_often_it_is_saved():
    often, seldom = (sdecast.simulate_sqg(1, 1, every, spinup_days=21, size=16) for every in ("1h", "12h"))
    np.testing.assert_array_equal(often.theta[:, ::12], seldom.theta)
