"""The examples, for a few steps."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_latent_lorenz_learns_from_series_with_gaps_and_draws_a_picture(tmp_path):
    torch.set_default_dtype(torch.float32)
    picture = tmp_path / "lorenz.png"
    bounds = runpy.run_path(str(EXAMPLES / "latent_lorenz.py"))["main"](["--steps", "5", "--out", str(picture)])
    assert bounds[-1] < bounds[0]
    assert imread(picture).std() > 0


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    torch.set_default_dtype(torch.float32)
    return runpy.run_path(str(EXAMPLES / "irregular_series.py"))


def test_the_noise_of_a_long_trend_is_recovered(example, tmp_path):
    walk = (0.5 + np.random.default_rng(0).normal(size=2000)).cumsum()
    pd.DataFrame({"time": range(2000), "x": walk}).to_csv(tmp_path / "trend.csv", index=False)
    noise, _, _ = example["main"](tmp_path / "trend.csv", 150, tmp_path / "forecast.png")
    assert noise[0] == pytest.approx(1, rel=0.05)


@pytest.fixture
def table():
    values = np.random.default_rng(0).normal(size=(60, 2)).round(3)
    return pd.DataFrame({"date": pd.date_range("2021-01-01", periods=60), "x": values[:, 0], "y": values[:, 1]})


PLAIN = {"index": False}


@pytest.mark.parametrize(
    ("writing", "title", "reading", "message"),
    [
        ({}, "", {}, None),
        (PLAIN | {"date_format": "%Y%m%d"}, "", {}, None),
        (PLAIN | {"date_format": "%Y%m%d%H%M"}, "", {}, None),
        (PLAIN | {"sep": ";"}, "", {}, None),
        (PLAIN | {"sep": "\t"}, "", {}, None),
        (PLAIN | {"sep": ";", "decimal": ","}, "", {"decimal": ","}, "--decimal"),
        (PLAIN | {"decimal": ","}, "", {"decimal": ","}, "--decimal"),
        (PLAIN | {"date_format": "%d/%m/%Y"}, "", {"date_format": "%d/%m/%Y"}, "--date-format"),
        (PLAIN, "Prices at the close\n", {"skip_rows": 1}, "--skip-rows"),
        (PLAIN, "Prices,,\n", {"skip_rows": 1}, "--skip-rows"),
        ({"index_label": "row"}, "", {"columns": ["x", "y"]}, "--columns"),
        ({"header": ["day", "x", "y"]}, "", {"time": "day"}, "--time"),
    ],
)
def test_a_file_reads_as_the_clean_one_or_names_the_option_it_needs(
    writing, title, reading, message, example, table, tmp_path
):
    path = tmp_path / "series.csv"
    path.write_text(title + table.to_csv(**writing))
    if message:
        with pytest.raises(ValueError, match=message):
            example["read"](path)
    found = example["read"](path, **reading)
    assert list(found) == ["x", "y"] and (found.index.tz_localize(None) == table["date"]).all()
    np.testing.assert_allclose(found, table[["x", "y"]])


def test_unquoted_decimal_commas_are_refused(example, table, tmp_path):
    (tmp_path / "series.csv").write_text(table.to_csv(index=False).replace(".", ","))
    with pytest.raises(ValueError, match="decimal commas"):
        example["read"](tmp_path / "series.csv")
