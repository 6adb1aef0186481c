"""Every drift and loss traces as one graph, and a model compiles only where that is right and repays."""

import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from torch.testing import assert_close

import sdecast
from sdecast.nets import compiling
from sdecast.nets.given import Context
from sdecast.training import losses
from sdesolve.tiers.cuda_graph.capture import frozen_state
from tests.cast.conftest import TINY, make_weather

SMALL = {"drift": {"widths": (4,)}, "posterior": {"widths": (4,)}, "terms": 2, "steps": 1, "steps_per_interval": 1}


def region():
    data = make_weather(24).isel(lon=slice(7))
    return data.assign(rain=(data.t850 - 270).clip(0).where(data.lon + data.lat > -60))


MODELS = {
    "globe": (make_weather, {"transport": True, "mirror": True, "memory": 1, "envelope": True, "spectral_weight": 0.1}),
    "torus": (
        lambda: sdecast.simulate_sqg(1, 4, spinup_days=0, size=8),
        {"transport": True, "drift": {"kind": "none"}},
    ),
    "region": (region, {"forcing": "z500", "boundary": 1}),
    "paper": (make_weather, {"drift": {"kind": "paper", "widths": (4,)}, "noise": "state"}),
    "flow": (region, {"forcing": "z500", "method": "flow"}),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(function):
    return torch.compile(function, fullgraph=True, backend="eager")


@pytest.mark.parametrize("name", MODELS)
def test_every_drift_and_loss_traces_as_one_graph(name):
    make, settings = MODELS[name]
    data = make()
    model = sdecast.fit(data, TINY, **SMALL | settings)
    dynamics, blueprint = model.dynamics, model.dynamics.blueprint
    pair = data.isel(time=[0, 1])
    fields = torch.from_numpy(model.layout.read(pair)[0])
    given = None
    if blueprint.driven:
        given = torch.cat([torch.from_numpy(blueprint.forcing.read(pair)[0]), fields], 2)
        given = given[:, :, : dynamics.given.features]
    past = fields[:, 1:] if blueprint.config.memory else None
    states, context = dynamics.started(fields, data.time.values[:1], given, past=past)
    batch = losses.Batch(states, context, [0], torch.from_numpy(blueprint.weights()).float())
    z, t = states[:, 0], torch.tensor(0.4)

    if dynamics.continuous:
        sde = dynamics.sde(context)
        functions = [(sde.f, t, z), (sde.g, t, z), (losses.matching_loss, dynamics, batch, None)]
        functions.append((losses.crps_of, dynamics, batch, torch.randn(1, losses.MEMBERS, *z.shape[1:])))
    else:
        functions = [(dynamics.velocity(z, context), t, z), (losses.flow_loss, dynamics, batch, None)]
    for function, *arguments in functions:
        function(*arguments)  # The first use of a loss audits the SDE, and draws numbers of its own for that.
        results = []
        for each in function, traced(function):
            torch.manual_seed(0)
            results.append(each(*arguments))
        assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.fixture
def graphs(monkeypatch):
    """Let the CPU compile, by a back end that only counts the inputs of each graph."""
    seen = []
    monkeypatch.setattr(compiling, "DEVICES", ("cpu",))
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, inputs: seen.append(len(inputs)) or graph.forward)
    return seen


def test_forecasts_compile_once_they_add_up_to_enough_work_and_then_never_again(model, weather, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "REPAYING_EVALUATIONS", 1.5 * 2 * 12 * 72)
    eager = model.forecast(weather.isel(time=0), "6h", 2)
    assert not graphs
    xr.testing.assert_allclose(model.forecast(weather.isel(time=0), "6h", 2), eager, rtol=1e-6, atol=0)
    model.forecast(weather.isel(time=3), "1h,2h", 2, seed=1)
    assert len(graphs) == 2
    with torch.no_grad():
        sde = model.dynamics.sde(Context(torch.zeros(2, 2)))
        frozen_state([sde], torch.device("cpu"))  # raises if a CUDA graph could not replay it


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_compiler_that_fails_or_is_wrong_gives_way_to_torch(model, weather, graphs, monkeypatch, fault):
    def backend(graph, inputs):
        if fault == "fails":
            raise OSError("no C compiler")
        return lambda *inputs: [x + 1 for x in graph(*inputs)]

    eager = model.forecast(weather.isel(time=0), "1h", 2)
    monkeypatch.setattr(compiling, "BACKEND", backend)
    model.dynamics.compiler.wanted = True
    with pytest.warns(UserWarning, match=r"without torch\.compile"):
        np.testing.assert_array_equal(model.forecast(weather.isel(time=0), "1h", 2).t850, eager.t850)
    with warnings.catch_warnings(action="error"):
        model.forecast(weather.isel(time=0), "1h", 2)


def test_a_long_run_trains_through_the_compiled_drift_to_the_same_weights(weather, graphs, monkeypatch):
    recipe = SMALL | {"matching_share": 0.5, "steps": [1, 1], "optimiser": "adamw", "learning_rate": 1e-4}
    eager = sdecast.fit(weather, TINY, **recipe)
    monkeypatch.setattr(compiling, "REPAYING_STEPS", 2)
    assert_close(sdecast.fit(weather, TINY, **recipe).dynamics.state_dict(), eager.dynamics.state_dict())
    assert graphs
