"""A short simulation, training and forecast, in memory. `make gpu-check` runs this on the card."""

import numpy as np
import pytest
import torch

import sdecast


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_short_training_gives_a_spread_ensemble(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    data = sdecast.simulate_sqg(trajectories=1, days=6, spinup_days=1, device=device)
    model = sdecast.fit(data, steps=5, device=device)
    initial = data.isel(time=[-1])
    theta = model.forecast(initial, leads=["10min", "6h"], members=3)["theta"]
    assert np.isfinite(theta).all() and (theta.std("number") > 0).all()
    moved = ((theta - initial["theta"]) ** 2).mean([name for name in theta.dims if name != "prediction_timedelta"])
    assert 0 < moved[0] < moved[1]
