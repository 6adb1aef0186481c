"""The trajectory kernels on bare graphs, against plain loops in torch."""

import pytest
import torch
from torch import nn

import sdesolve
from sdekernels import CheckFailed, Events, Keys, Run, Table, Trajectory, call, checked, dense, slot, solve
from tests.support import BACKENDS, assert_close, assert_like_torch, device_of, needs_triton

MEMBERS, EVENTS, WIDTH = 37, 7, 11
STATE = slot("state", 0, "f64", WIDTH)


def run(backend, trajectory, state, tables=(), rows=None):
    """Every event is a whole step with an output."""
    count = torch.arange(EVENTS, device=state.device)
    index = torch.stack([count, count, torch.full_like(count, -1), torch.ones_like(count)], 1)
    events = Events(state.new_ones(EVENTS, 4), index, 0)
    variant, unused = trajectory.variant(backend, MEMBERS, "one", "drawn"), state.new_zeros(1)
    launch = Run(backend, variant, Keys(1), events, EVENTS, False, 3, unused, list, rows)
    return solve(trajectory, launch, state, unused, unused, tables)[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_event_reads_its_own_rows_of_the_tables_and_gradients_reach_them(backend):
    shapes = (MEMBERS, WIDTH), (4, WIDTH + WIDTH**2), (5, MEMBERS, WIDTH)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device_of(backend)) for shape in shapes]
    inputs = [(x * 0.6).requires_grad_() for x in inputs]  # larger weights make the recurrence chaotic
    state, shared, own = inputs
    rows = torch.tensor([[0, 4], [0, 1], [3, 1], [1, 1], [1, 0], [1, 2], [3, 4]], device=state.device)
    bias, weights = slot("table0", 0, "f64", WIDTH), slot("table0", WIDTH, "f64", WIDTH**2)
    step = call("sin", dense(STATE, weights, WIDTH, False) + bias) * slot("table1", 0, "f64", WIDTH)
    trajectory = Trajectory(step, WIDTH, (), 0, (Table(shared.shape[1], False), Table(WIDTH, True)))
    found = run(backend, trajectory, state, [shared, own], rows)
    states = [state]
    for i, j in rows.tolist():
        states.append((states[-1] @ shared[i, WIDTH:].view(WIDTH, WIDTH).T + shared[i, :WIDTH]).sin() * own[j])
    expected = torch.stack(states[1:])
    assert_close(found, expected, 5000)
    for pair in zip(*(torch.autograd.grad(ys.cos().sum(), inputs) for ys in (found, expected)), strict=True):
        assert_close(*pair, 5000)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_member_that_fails_a_check_on_one_step_voids_the_run(backend):
    trajectory = Trajectory(checked(STATE + 1, STATE[0].ne(0)), WIDTH, (), 0)
    state = torch.ones(MEMBERS, WIDTH, dtype=torch.float64, device=device_of(backend))
    assert (run(backend, trajectory, state)[-1] == 1 + EVENTS).all()
    state[-1] = -3
    with pytest.raises(CheckFailed):
        run(backend, trajectory, state)


@pytest.mark.parametrize(
    ("backend", "method"), [("numba", "euler"), ("numba", "srk"), pytest.param("triton", "euler", marks=needs_triton)]
)
def test_side_steps_share_the_evaluations_at_the_start_of_their_step(backend, method, monkeypatch):
    seen, parts = [], Trajectory.parts
    monkeypatch.setattr(Trajectory, "parts", lambda *args: seen.append(parts(*args)) or seen[-1])
    device = device_of(backend)
    net = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 3)).to(device, torch.float64)
    own = torch.rand(5, 3, dtype=torch.float64, device=device, requires_grad=True)
    table = torch.rand(9, dtype=torch.float64, device=device, requires_grad=True)
    sde = sdesolve.SDE(lambda t, y: net(y + t) * own + table[y.tanh().mul(4).long()], lambda t, y: own * y.cos())
    ts = [0, 0.01, 0.02, 0.04, 0.05, 0.12, 0.13, 0.14, 0.21]  # a stretch of events ends among one step's side steps
    inputs = [own, table, *net.parameters()]
    assert_like_torch(sde, own.detach(), ts, inputs, method=method, backend=backend, tier="trajectory")
    assert seen and all(x.opening is not None for x in seen)
