"""`minutes` bounds the whole run. The clock here is a stand-in, which only steps and validations advance."""

import types

import pytest

import sdecast
from sdecast.training import budget, finishing, fit, loop
from sdecast.training.validation import Validation

AUTOMATIC = {"calibrate": True, "scheme": None, "steps_per_interval": None, "drift": {"widths": (4,)}}


@pytest.fixture
def clock(monkeypatch):
    """A step takes `step` seconds, and a validation `unit` for each start and interval, times `slowness(now)`."""
    clock = types.SimpleNamespace(now=0.0, step=3.0, unit=0.1, slowness=lambda now: 1)
    for module in budget, finishing, fit, loop:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    step, validate = loop.Trainer._step, Validation.__call__

    def timed_step(*arguments):
        clock.now += clock.step * clock.slowness(clock.now)
        return step(*arguments)

    def timed_validation(self, *arguments, **options):
        clock.now += clock.unit * self.size() * clock.slowness(clock.now)
        return validate(self, *arguments, **options)

    monkeypatch.setattr(loop.Trainer, "_step", timed_step)
    monkeypatch.setattr(Validation, "__call__", timed_validation)
    return clock


def test_validations_shrink_so_that_a_short_run_ends_on_time_and_can_be_repeated(weather, tiny, clock):
    model = sdecast.fit(weather, tiny, minutes=1, valid_from="2021-01-06", **AUTOMATIC)
    assert 40 < clock.now <= 65 and model.config.validation_starts < 12
    again = sdecast.fit(weather, model.config)
    assert again.stepping == model.stepping and again.history[-1]["loss"] == model.history[-1]["loss"]


def test_a_run_ends_on_time_if_the_machine_slows_down(weather, tiny, clock):
    clock.step, clock.slowness = 1.0, lambda now: 1 if now < 20 else 4
    sdecast.fit(weather, tiny, minutes=1, **AUTOMATIC)
    assert clock.now <= 66


def test_the_first_stage_through_the_solver_takes_the_time_of_the_next_if_its_steps_slow_down(weather, tiny, clock):
    clock.step, clock.unit, clock.slowness = 1.0, 0.001, lambda now: 1 if now < 16 else 2
    model = sdecast.fit(weather, tiny, minutes=1, matching_share=0.1, horizon=2)
    assert model.config.steps[1] > 22 and clock.now <= 66  # Its own 27 s would hold only 19 of the planned steps.


def test_a_job_that_cannot_fit_is_refused_at_once(weather, tiny, clock, tmp_path):
    clock.unit = 2.0
    with pytest.raises(ValueError, match=r"cannot fit in 1 min.* about \d+ min here"):
        sdecast.fit(weather, tiny, minutes=1, checkpoints=tmp_path, **AUTOMATIC)
    assert clock.now < 15 and not list(tmp_path.iterdir())
