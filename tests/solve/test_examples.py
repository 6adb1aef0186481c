import runpy
from pathlib import Path

import pandas as pd
import pytest


def test_an_sde_is_learned_from_a_shuffled_csv_with_dates_and_blanks(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/irregular_series.py"))
    table = 100 + 10 * example["double_well"]()
    table.index = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.index, "D")
    table.iloc[::50] = None
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "series.csv", encoding="utf-8-sig")
    noise, unit, covered = example["main"](tmp_path / "series.csv", 300, tmp_path / "forecast.png")
    assert noise[0] / (unit / pd.Timedelta("1D")) ** 0.5 == pytest.approx(7, rel=0.05)
    assert covered == pytest.approx(0.9, abs=0.045)
