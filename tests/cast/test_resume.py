"""A run gives the same weights however it is broken, timed or split."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sdecast
from sdecast.storage import checkpoint
from sdecast.training import loop

STAGED = {"transport": True, "mirror": True, "matching_share": 0.4, "horizon": 2, "steps_per_interval": 2}


def assert_same(first, second, **tolerances):
    assert_close(first.dynamics.state_dict(), second.dynamics.state_dict(), **tolerances or {"rtol": 0, "atol": 0})


@pytest.fixture
def stop_at(monkeypatch):
    """Checkpoint after every step, and make the given write of a checkpoint fail halfway."""
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    write = Path.write_bytes

    def arm(count, error):
        writes = iter(range(count, -99999, -1))

        def failing(path, data):
            if next(writes) == 0:
                write(path, data[:100])
                raise error
            return write(path, data)

        monkeypatch.setattr(Path, "write_bytes", failing)

    return arm


@pytest.mark.parametrize("optimiser", ["matrix", "adamw"])
def test_a_run_broken_at_every_step_resumes_to_the_same_weights(weather, tiny, tmp_path, stop_at, optimiser):
    settings = STAGED | {"steps": [3, 3, 2], "optimiser": optimiser, "warm_up": 2}
    whole, resumed, tries = sdecast.fit(weather, tiny, **settings), None, 0
    while resumed is None and (tries := tries + 1) < 20:
        stop_at(2, KeyboardInterrupt if tries % 2 else OSError(errno.ENOSPC, "No space left on device"))
        try:
            resumed = sdecast.fit(weather, tiny, checkpoints=tmp_path, **settings)
        except (KeyboardInterrupt, OSError):
            assert [file.name for file in tmp_path.iterdir()] == [checkpoint.NAME]
    assert tries > 8
    assert_same(whole, resumed)
    assert [record["validation_crps"] for record in whole.history] == [r["validation_crps"] for r in resumed.history]


def test_a_timed_run_stores_the_steps_that_repeat_it(weather, tiny):
    timed = sdecast.fit(weather, tiny, minutes=0.02, **STAGED)
    assert timed.config.minutes is None and len(timed.config.steps) == 3
    assert_same(timed, sdecast.fit(weather, timed.config))


def test_resuming_refuses_other_settings_other_data_and_damage(weather, tiny, tmp_path):
    sdecast.fit(weather, tiny, checkpoints=tmp_path)
    with pytest.raises(ValueError, match="has seed 0, so it cannot resume with 1"):
        sdecast.fit(weather, tiny, checkpoints=tmp_path, seed=1)
    with pytest.raises(ValueError, match="other data"):
        sdecast.fit(weather.assign(t850=weather.t850 + 1), tiny, checkpoints=tmp_path)
    (tmp_path / checkpoint.NAME).write_bytes(b"short")
    with pytest.raises(ValueError, match="damaged"):
        sdecast.fit(weather, tiny, checkpoints=tmp_path)


def test_two_processes_train_as_one_does(weather, tmp_path):
    weather.to_netcdf(tmp_path / "data.nc")
    flags = "--steps [2,1,1] --batch-size 5 --horizon 2 --drift.widths [8] --posterior.widths [8] --optimiser adamw"
    flags += " --warm-up 1 --learning-rate 1e-3 --scheme rk4 --steps-per-interval 1 --device cpu"
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 -m sdecast.train"
    command = [sys.executable, *launch.split(), "--data", tmp_path / "data.nc", "--out", tmp_path / "two"]
    result = subprocess.run([*command, *flags.split()], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.count("Saved the model") == 1, result.stderr
    two = sdecast.load(tmp_path / "two", "cpu")
    one = sdecast.fit(weather, two.config)
    ours, theirs = (torch.nn.utils.parameters_to_vector(model.dynamics.parameters()) for model in (one, two))
    # Adam's first steps have the size of the rate whatever the gradient's, so a gradient of rounding alone can differ.
    assert (ours - theirs).abs().quantile(0.99) < 1e-6
    assert [record["loss"] for record in two.history] == pytest.approx([r["loss"] for r in one.history], rel=1e-5)
