"""Each command and public function of sdecast at a usual size and at ten times that, with its peak memory."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import weather_jobs

LINEAR = 10 * 1.5
"""The most that ten times the job may cost. The margin is for timing noise, and for data that outgrow the cache."""
LARGEST_DATA = 82
"""Megabytes in the largest input."""
STREAMED = ("forecast-members", "forecast-leads", "evaluate")
"""Jobs whose memory must not grow."""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    in_new_process(weather_jobs.fill, folder := tmp_path_factory.mktemp("commands"))
    return folder


@pytest.mark.parametrize("name", ["", "simulate", "prepare", "train", "forecast", "evaluate"], ids="sdecast {}".format)
def test_help(benchmark, report, name):
    line = [sys.executable, "-m", "sdecast", *name.split(), "--help"]
    benchmark.pedantic(subprocess.run, [line], {"check": True, "capture_output": True}, rounds=3)
    seconds = benchmark.stats.stats.min
    report(f"{seconds:7.2f} s", met=seconds < 1)


def test_start_up(benchmark, report, folder):
    """A new process's smallest forecast: the imports, the model, the data and the cached kernels."""
    forecast = f"forecast {folder}/model --data {folder}/data1.nc --out {folder}/first.nc --members 1 --leads 6h"
    line = [sys.executable, "-m", "sdecast", *forecast.split(), "--overwrite"]
    benchmark.pedantic(subprocess.run, [line], {"check": True, "capture_output": True}, rounds=2)
    report(f"{benchmark.stats.stats.min:7.2f} s")


@pytest.mark.parametrize("name", weather_jobs.JOBS)
def test_growth(benchmark, report, folder, name):
    results = benchmark.pedantic(in_new_process, [weather_jobs.measure, name, folder], rounds=1)
    (first, usual_peak), (usual, _), (large, large_peak) = results
    benchmark.extra_info.update(first_call=first, seconds=[usual, large], megabytes=[usual_peak, large_peak])
    most_memory = 1.2 * usual_peak if name in STREAMED else usual_peak + 3 * LARGEST_DATA
    report(
        f"{usual:7.2f} s {usual_peak:5.0f} MB | tenfold {large:6.2f} s {large_peak:5.0f} MB | first {first:5.2f} s",
        met=large <= LINEAR * max(usual, 0.02) and large_peak <= most_memory,
    )
