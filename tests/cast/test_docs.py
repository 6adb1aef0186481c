"""The weather code of the README and the manual, run in order on small files, with its sizes cut."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from sdecast.__main__ import main
from tests.cast import trees

ROOT = Path(__file__).parents[2]
SMALLER = {
    "--minutes 10": "--steps 2 --calibrate false --steps-per-interval 1",
    "minutes=10": "steps=2, calibrate=False, steps_per_interval=1",
    "1h..5d": "1h..2h",
    "1000": "3",
    "24 ": "2 ",
    "resolution=5.625": "resolution=45",
}


def code(language, *pages):
    text = "\n".join((ROOT / page).read_text() for page in pages)
    blocks = "\n".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for large, small in SMALLER.items():
        blocks = blocks.replace(large, small)
    return blocks


@pytest.fixture(autouse=True)
def analyses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = trees.era5(years=[2021], count=130, hours=6, resolution=45)
    data = data.assign_coords(time=data.time + np.timedelta64(100, "D"))
    data[["z500", "t850"]].to_netcdf("analyses.nc")
    data[["orography", "lsm"]].to_netcdf("constants.nc")
    return data


@pytest.mark.parametrize("pages", [["README.md"], ["docs/weather.md", "docs/forecasting.md"]])
def test_the_commands_run(pages):
    lines = re.findall(r"^(?:sdecast |python -m sdecast\.)(.*analyses\.nc.*)$", code("sh", *pages), re.MULTILINE)
    for line in lines:
        main([*shlex.split(line, comments=True), "--overwrite"])
    assert len(lines) >= 3 and np.isfinite(xr.load_dataset("forecast.nc").t850).all()
    assert len(list(Path().rglob("report.html"))) == 1


def test_the_python_runs(analyses, tmp_path):
    trees.weatherbench1(tmp_path, count=12).rename("5.625deg")
    Path("downloads").mkdir()
    analyses[["z500"]].assign(msl=(1e5 + analyses.u10).assign_attrs(units="Pa")).to_netcdf("downloads/all.nc")
    scope = {"six_hourly": analyses.sel(time="2021-05-02")}
    exec(code("python", *(f"docs/{page}.md" for page in ("weather", "forecasting", "verification", "data"))), scope)
    assert scope["hourly"].sizes["time"] == 19 and np.isfinite(scope["scores"].crps).all()
