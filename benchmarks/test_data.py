"""Random batches from a store of the paper's size: 40 hourly years of five fields at 5.625 degrees."""

import multiprocessing
import os
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import sdecast
from sdecast.data import series as states
from sdecast.data.axes import times_of
from sdecast.data.fingerprint import fingerprint
from sdecast.data.layout import Layout

NAMES, HOURS, BATCH = ("z500", "t850", "t2m", "u10", "v10"), 350_640, 32
TIMES = np.datetime64("1979-01-01", "ns") + np.arange(HOURS) * np.timedelta64(1, "h")


@pytest.fixture
def store(tmp_path):
    """One year is prepared, and the chunks of the other 39 are hard links to its chunks."""
    values = np.random.default_rng(0).random((8784, 32, 64), np.float32)
    coords = {"time": TIMES[: len(values)], "lat": np.arange(-87.1875, 90, 5.625), "lon": np.arange(0, 360, 5.625)}
    sdecast.prepare_data(xr.Dataset(dict.fromkeys(NAMES, (tuple(coords), values)), coords), path := tmp_path / "a.zarr")
    for name in NAMES:
        (array := zarr.open_array(path / name)).resize((HOURS, 32, 64))
        whole = len(values) // array.chunks[0]
        for chunk in range(whole, array.cdata_shape[0]):
            (path / name / f"{chunk}.0.0").unlink(missing_ok=True)
            (path / name / f"{chunk}.0.0").hardlink_to(path / name / f"{chunk % whole}.0.0")
    (hours := zarr.open_array(path / "time")).resize((HOURS,))
    hours[:] = np.arange(HOURS)
    yield path
    shutil.rmtree(path)


def measure(path):
    """What training does with its data, in a process of its own. Times are in seconds."""
    start = time.process_time()
    data = sdecast.open_data(path)
    series = states.Series.open(data, layout := Layout.of(data), times_of(data, layout.calendar))
    windows = series.windows(series.interval(), 1, "training")
    states.statistics(series, windows, layout)
    fingerprint(series)
    figures = {"start_cpu": time.process_time() - start}
    batches = np.random.default_rng(0).choice(windows, (20, BATCH))
    files = {file.stat().st_ino: file for file in path.glob("*/*.0.0")}.values()

    def seconds(batch, clock):
        start = clock()
        series.take(batch, 1)
        return clock() - start

    def from_disk(batch):
        for file in files:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return seconds(batch, time.perf_counter)

    figures["batch_cpu"] = statistics.median(seconds(batch, time.process_time) for batch in batches)
    figures["batch_from_disk"] = statistics.median(map(from_disk, batches))
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return figures | {"peak_bytes": 1024 * int(peak)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's page cache controls")
def test_batches_of_14_gb_take_little_memory_and_time(store, benchmark, report):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = benchmark.pedantic(lambda: pool.submit(measure, store).result(), rounds=1)
    benchmark.extra_info.update(figures)
    met = figures["peak_bytes"] < 1e9 and figures["batch_cpu"] < 0.02
    report(", ".join(f"{name} {value:.3g}" for name, value in figures.items()), met)
