import copy
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sdecast
from tests.support import torch_threads

TINY = sdecast.Config(
    steps=4,
    device="cpu",
    drift=sdecast.Network((8, 8)),
    posterior=sdecast.Network((8,)),
    transport=False,
    mirror=False,
    memory=0,
    spectral_weight=0,
    envelope=False,
    matching_share=1,
    horizon=1,
    calibrate=False,
    scheme="euler",
    steps_per_interval=12,
)


def make_weather(count=40, seed=0):
    """Two waves on a small globe that move east one cell in 6 h, with no symmetry in latitude or longitude."""
    random = np.random.default_rng(seed)
    lat, lon = np.linspace(-75, 75, 6), np.arange(12) * 30.0
    phase = np.deg2rad(lon - 30 * np.arange(count)[:, None, None] + 40 * np.arange(6)[:, None])
    z = 54_000 + 20 * lat[:, None] + 900 * np.sin(phase) + random.normal(0, 30, phase.shape)
    t = 270 + lat[:, None] / 9 + 4 * np.cos(phase) + random.normal(0, 0.2, phase.shape)
    dims = ("time", "lat", "lon")
    return xr.Dataset(
        {"z500": (dims, z.astype("f4"), {"units": "m**2 s**-2"}), "t850": (dims, t.astype("f4"), {"units": "K"})},
        {"time": np.datetime64("2021-01-01", "ns") + np.arange(count) * np.timedelta64(6, "h"), "lat": lat, "lon": lon},
    )


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """These tensors are too small to gain from threads, and lose much to them on a busy machine."""
    with torch_threads(1):
        yield


@pytest.fixture
def weather():
    return make_weather()


@pytest.fixture
def tiny():
    return TINY


@functools.cache
def _trained():
    return sdecast.fit(make_weather(), TINY, steps=150, test_from="2021-01-09")


@pytest.fixture
def model():
    """Trained on `weather` for long enough to have learned its motion. Each test gets its own copy."""
    return copy.deepcopy(_trained())


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("SDECAST_TEST_DATA")):
        pytest.skip("SDECAST_TEST_DATA does not name the folder of real weather files")
    return Path(folder)
