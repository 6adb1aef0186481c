"""The latent Lorenz example, for a few steps."""

import runpy
from pathlib import Path

import torch
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "latent_lorenz.py"


def test_latent_lorenz_trains_both_ways_and_draws_a_picture(tmp_path):
    torch.set_default_dtype(torch.float32)
    picture = tmp_path / "lorenz.png"
    runs = runpy.run_path(str(EXAMPLE))["main"](["--steps", "8", "--out", str(picture)])
    assert len(runs) == 2
    for run in runs.values():
        assert run.steps == 8
        assert run.history[-1][1] < run.history[0][1]
    assert imread(picture).std() > 0
