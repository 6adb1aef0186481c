"""Each way in which a GPU holds values gives torch's values and gradients, on a card or in the interpreter."""

from unittest import mock

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn

import sdesolve
from benchmarks.gpu_programs import trajectory_programs
from sdekernels.gpu import layout
from tests.support import assert_like_torch, device_of, needs_triton

# A kernel that disagrees on first use gives way to torch with a warning, and would then pass.
pytestmark = [needs_triton, pytest.mark.filterwarnings("error:.*kernel")]
DEVICE = device_of("triton")
F32, F64 = torch.float32, torch.float64

MOVES = {
    "none": lambda y, table: y,
    "roll": lambda y, table: y.roll(1, 1) * y.flip(1),
    "halves": lambda y, table: torch.cat(y.chunk(2, 1)[::-1], 1),
    "pick": lambda y, table: y * y[:, -1:] + y.softmax(1),
    "lookup": lambda y, table: y * table[(y * 3).clamp(0, 4).long()],
}


class Model(nn.Module):
    """A layer of width `hidden`, unless that is 0, between moves of the state's components."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, width, hidden, move):
        super().__init__()
        self.move, self.table, self.scale = MOVES[move], nn.Parameter(torch.rand(5)), nn.Parameter(torch.rand(width))
        self.first = nn.Linear(width + 1, hidden) if hidden else None
        self.second = nn.Parameter(torch.randn(hidden, width) / max(hidden, 1) ** 0.5)

    def f(self, t, y):
        x = self.move(y, self.table)
        if self.first is None:
            return x
        return self.first(torch.cat([t.expand(len(y), 1), x], 1)).tanh() @ self.second

    def g(self, t, y):
        return self.scale * y.sigmoid()


def tiles_of(lanes):
    return mock.patch.dict(layout.TILES, {dtype: [layout.Tile(1000, lanes, lanes)] for dtype in layout.TILES})


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@example(13, 0, "roll", 32, F32, "drawn")  # components
@example(6, 19, "lookup", 32, F32, "drawn")  # small layers, one read four weights at a time; blocks in the gradient
@example(3, 70, "pick", 64, F32, "drawn")  # components beside blocks; an outer product in two patches
@example(32, 40, "halves", 32, F32, "mixed")  # columns that move in whole groups, and side steps
@example(70, 0, "lookup", 16, F32, "drawn")  # blocks without products
@example(17, 33, "roll", 16, F64, "drawn")  # products without tensor cores
@given(
    st.integers(2, 40),
    st.sampled_from([0, 5, 24, 50]),
    st.sampled_from(sorted(MOVES)),
    st.sampled_from([16, 64, 128]),
    st.sampled_from([F32, F64]),
    st.just("drawn"),
)
def test_every_layout_matches_torch_in_values_and_gradients(width, hidden, move, lanes, dtype, noise):
    torch.manual_seed(width)
    sde = Model(width, hidden, move).to(DEVICE, dtype)
    y0 = torch.randn(lanes + 3 if lanes == 16 else lanes - 5, width).to(sde.scale)
    ts = [0, 0.1] if noise == "drawn" else [0, 0.02, 0.05]
    with tiles_of(lanes):
        assert_like_torch(sde, y0, ts, list(sde.parameters()), backend="triton", tier="trajectory")


def test_weights_that_find_no_room_in_shared_memory_pass_through_it_in_parts(monkeypatch):
    monkeypatch.setattr("sdekernels.gpu.launch._PASSAGE", 1 << 20)
    sde = Model(70, 100, "none").to(DEVICE)
    y0 = torch.randn(9, 70, device=DEVICE)
    assert_like_torch(sde, y0, [0, 0.05], list(sde.parameters()), backend="triton", tier="trajectory")


@pytest.mark.parametrize(
    ("width", "hidden", "blocks"), [(40, 0, set()), (7, 37, set()), (3, 128, {128}), (12, 64, {12, 13, 64})]
)
def test_blocks_are_used_only_around_large_products_and_for_what_a_thread_cannot_hold(width, hidden, blocks):
    from sdekernels.gpu.launch import Kernel

    forward, _ = trajectory_programs(Model(width, hidden, "none"), torch.ones(2, width), 1000)
    assert {x.width for x in Kernel(forward).layout.blocks if x.width > layout.FEW} == blocks


def test_the_default_scheme_for_diagonal_noise_matches_torch():
    sde = sdesolve.SDE(lambda t, y: -y * y, lambda t, y: y.sin())
    y0 = torch.rand(5, 2, dtype=F64, device=DEVICE)
    for tier in ("trajectory", "step"):
        assert_like_torch(sde, y0, [0, 0.05], backend="triton", tier=tier, method="srk")


def test_infinities_and_nans_pass_through_a_large_layer_as_in_torch():
    layer, y0 = nn.Linear(24, 24).to(DEVICE), torch.randn(5, 24, device=DEVICE)
    y0[1, 3], y0[2, 0] = torch.inf, -torch.inf
    y0.view(torch.int32)[3, 5] = 0x7FFFFFFF  # a card's own NaN
    sde = sdesolve.SDE(lambda t, y: layer(y).tanh(), lambda t, y: 0.1)
    options = {"dt": 0.1, "method": "euler", "seed": 0, "on_nonfinite": "ignore"}
    with torch.no_grad():
        found = sdesolve.sdeint(sde, y0, [0, 0.1], backend="triton", tier="trajectory", **options)
        expected = sdesolve.sdeint(sde, y0, [0, 0.1], backend="torch", **options)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_the_sweep_runs_each_tile_that_it_names(monkeypatch):
    from benchmarks import gpu_sweep
    from sdekernels.gpu.launch import Kernel

    launch, used = Kernel.__call__, []
    monkeypatch.setattr(Kernel, "__call__", lambda self, *args: used.append(self.lanes) or launch(self, *args))
    row, results = gpu_sweep.Row("Lorenz", False, []), []
    for variant in (gpu_sweep.Variant(32), gpu_sweep.Variant(64)):
        seconds = gpu_sweep.seconds(row, variant, 8, DEVICE, steps=1)
        assert seconds > 0 and used[-1] == variant.lanes
        results.append(row._asdict() | variant._asdict() | {"members": 8, "seconds": 1 / variant.lanes})
    assert gpu_sweep.winners(results).split()[-4:] == ["64", "255", "15.62", "2.00x"]


def test_a_network_too_large_for_a_card_is_turned_down_without_a_compile():
    net = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 8)).to(DEVICE)
    sde, y0 = sdesolve.SDE(lambda t, y: net(y), lambda t, y: 0.1), torch.ones(4, 8, device=DEVICE)
    how = sdesolve.explain(sde, y0, [0, 1], method="euler", backend="triton")
    assert how.tier == "step" and "registers" in how.reason
