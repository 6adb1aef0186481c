import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdesolve
from sdekernels.programs.layout import Keys
from sdekernels.programs.tree import Tree
from sdesolve.noise.bridge import bridge_terms
from tests.support import assert_close, device_of, needs_triton

F64, N = torch.float64, 200_000


def interval(size=(3, 5), area="foster", **options):
    return sdesolve.BrownianInterval(-1.0, 2.0, size, F64, levy_area_approximation=area, **{"entropy": 5} | options)


def covariance(times):
    """Of W and then of its integral over time, at some times after the start."""
    s, t = np.meshgrid(times, times, indexing="ij")
    low, high = np.minimum(s, t), np.maximum(s, t)
    cross = low * t - low**2 / 2
    return np.block([[low, cross], [cross.T, low**2 * (3 * high - low) / 6]])


def assert_gaussian(samples, mean, expected):
    """Within five standard errors."""
    samples, spread = torch.stack([x.flatten() for x in samples]).numpy(), np.sqrt(np.diag(expected))
    assert (np.abs(samples.mean(1) - mean) < 5 * spread / samples.shape[1] ** 0.5).all()
    assert (np.abs(np.cov(samples) - expected) < 5 * np.outer(spread, spread) * (2 / samples.shape[1]) ** 0.5).all()


@given(st.lists(st.floats(-30, 30), min_size=3, max_size=3).map(sorted))
def test_increments_and_space_time_areas_add_up(times):
    bm, (a, b, c) = interval(), times
    (W1, U1), (W2, U2), (W, U) = (bm(*ends, return_U=True) for ends in ((a, b), (b, c), (a, c)))
    torch.testing.assert_close((W1 + W2, U1 + U2 + (c - b) * W1), (W, U), rtol=0, atol=1e-12)


def test_answers_do_not_depend_on_the_order_of_queries_or_on_batching():
    ends = np.sort(np.random.default_rng(0).uniform(-1, 2, (12, 2)))
    ends[5, 0] = ends[4, 1] = 0.0
    ends = np.sort(ends)
    forward, backward = (
        [bm(*pair, True, True) for pair in order] for bm, order in ((interval(), ends), (interval(), ends[::-1]))
    )
    torch.testing.assert_close(forward, backward[::-1], rtol=0, atol=0)
    W, _, A = interval().increments(*ends.T, 3)
    assert torch.equal(W[7], forward[7][0]) and torch.equal(A[7], forward[7][2])


@pytest.mark.parametrize("area", ["none", "space-time"])
def test_the_path_has_the_joint_law_of_brownian_motion(area):
    bm, times = interval((N // 4, 4), area), np.array([0.001, 0.75, 1.3, 1.31, 3])
    if area == "none":
        assert_gaussian([bm(t - 1) for t in times], 0, covariance(times)[:5, :5])
    else:
        Ws, Us = zip(*(bm(-1, t - 1, return_U=True) for t in times), strict=True)
        assert_gaussian(Ws + Us, 0, covariance(times))


@pytest.mark.parametrize(("t0", "t1"), [(-1, 2), (0.5, 0.5), (1.7e9, 1.7e9 + 3)])
def test_beyond_its_ends_the_path_goes_on_as_brownian_motion(t0, t1):
    bm = sdesolve.BrownianInterval(t0, t1, (10_000, 4), F64, entropy=1, levy_area_approximation="space-time")
    start, times = t0 - 20, np.array([0.25, 14, 19.5, 21, 23.25, 40, 300])
    Ws, Us = zip(*(bm(start, start + t, return_U=True) for t in times), strict=True)
    assert_gaussian(Ws + Us, 0, covariance(times))
    assert_gaussian([bm(t0 - 0.25, t0), bm(t1, t1 + 0.25), bm(t1 + 100, t1 + 100.25)], 0, np.eye(3) / 4)


def test_a_query_beyond_the_ends_leaves_the_inside_as_it_is():
    ends = np.array([[-7, -1], [0.1, 0.7], [-1, 2], [1, 9], [5, 5]])
    together = interval().increments(*ends.T, 3)
    for row in range(len(ends)):
        alone = interval().increments(*ends[row : row + 1].T, 3)
        assert all(torch.equal(x[row], y[0]) for x, y in zip(together, alone, strict=True))
    own = interval().increments(ends[None, :3, 0], ends[None, :3, 1], 2)
    for member in range(3):
        assert_close(own[0][0, member], together[0][member, member])
        assert_close(own[1][0, member], together[1][member, member])


def test_a_pinned_tree_goes_on_freely_from_both_ends():
    w0 = torch.ones(N, dtype=F64)
    tree = sdesolve.BrownianTree(1, w0, 3, 5 * w0, entropy=0)
    assert_gaussian([tree(-1), tree(2), tree(7)], np.array([1, 3, 5]), np.diag([2, 0.5, 4]))


def test_one_time_before_the_start_gives_the_interval_backwards():
    W, U, A = interval()(-4, -1, return_U=True, return_A=True)
    torch.testing.assert_close(interval()(-4, return_U=True, return_A=True), (-W, 3 * W - U, -A))


def test_a_bound_rounded_to_float32_is_the_bound():
    tree = sdesolve.BrownianTree(0.7, torch.zeros(5, dtype=F64), 14.6)
    assert torch.equal(tree(*torch.tensor([0.7, 14.6])), tree(0.7, 14.6))


def test_a_solve_may_run_beyond_the_ends_of_its_path():
    bm, sde = interval(), sdesolve.SDE(lambda t, y: 0, lambda t, y: 1)
    ys = sdesolve.sdeint(sde, torch.zeros(3, 5, dtype=F64), [-3, 4], bm, dt=0.25, backend="torch")
    assert_close(ys[-1], bm(-3, 4))


def test_given_the_whole_increment_and_area_the_path_has_the_conditional_law():
    bm = interval(None, "space-time", W=torch.full((N,), 1.5, dtype=F64), H=torch.full((N,), -0.4, dtype=F64))
    whole = torch.tensor([1.5, 3 * (-0.4 + 0.75)], dtype=F64)
    assert_close(torch.stack(bm(-1, 2, return_U=True))[:, 0], whole)
    joint, inner, outer = covariance([0.4, 2.2, 3]), [0, 1, 3, 4], [2, 5]
    gain = joint[np.ix_(inner, outer)] @ np.linalg.inv(joint[np.ix_(outer, outer)])
    Ws, Us = zip(*(bm(-1, t, return_U=True) for t in (-0.6, 1.2)), strict=True)
    assert_gaussian(Ws + Us, gain @ whole.numpy(), joint[np.ix_(inner, inner)] - gain @ joint[np.ix_(outer, inner)])


@pytest.mark.parametrize("area", ["davie", "foster"])
def test_levy_areas_have_the_conditional_moments_and_join_to_the_right_variance(area):
    bm, h = interval((N, 2), area), 0.7
    W, U, A = bm(0.1, 0.8, return_U=True, return_A=True)
    H = U / h - W / 2
    assert torch.equal(A, -A.mT)
    residual = A[:, 0, 1] - (H[:, 0] * W[:, 1] - W[:, 0] * H[:, 1])
    variance = h**2 / 12 if area == "davie" else h**2 / 20 + h / 5 * H.square().sum(1)
    z = residual / variance**0.5
    assert_gaussian([z, W[:, 0] / h**0.5, H[:, 1] * (12 / h) ** 0.5], 0, np.eye(3))
    assert torch.corrcoef(torch.stack([z * z, H.square().sum(1)]))[0, 1].abs() < 5 / N**0.5
    W2, A2 = bm(0.8, 1.3, return_A=True)
    joined = A[:, 0, 1] + A2[:, 0, 1] + (W[:, 0] * W2[:, 1] - W2[:, 0] * W[:, 1]) / 2  # Chen's relation
    assert joined.var() == pytest.approx(1.2**2 / 4, rel=0.025)


def test_side_steps_have_the_joint_law_of_the_path_and_its_integral():
    """srk is exact for a free particle, so its outputs are W and the integral of W."""
    sde = sdesolve.SDE(lambda t, y: y.flip(1) * torch.tensor([0, 1]), lambda t, y: torch.eye(2, 1)[None], "additive")
    times = [0.1, 0.45, 0.5, 0.99, 1, 1.3, 1.5]
    ys = sdesolve.sdeint(sde, torch.zeros(N, 2).double(), [0, *times], dt=1, seed=0, backend="torch")[1:]
    assert_gaussian([*ys[..., 0], *ys[..., 1]], 0, covariance(times))


@pytest.mark.parametrize("parts", [1, 2])
def test_the_weights_of_side_steps_give_the_exact_covariance(parts):
    def error(times):
        owners, nodes, weights = bridge_terms(np.array(times), parts)
        distinct, columns = np.unique(nodes, return_inverse=True)
        unit = np.zeros((len(times), len(distinct), parts, parts))
        unit[owners, columns] = weights
        u = np.array(times)[:, None, None]
        W = unit[:, :, 0] * u**0.5
        paths = [W, u * W / 2 + unit[:, :, -1] * u**1.5 / 12**0.5][:parts]
        root = np.concatenate(paths).reshape(parts * len(times), -1)
        exact = np.asarray(covariance(times))[: len(root), : len(root)]
        return np.abs((root @ root.T - exact) / np.sqrt(np.outer(*[exact.diagonal()] * 2))).max()

    assert error([1e-20, 1e-9, 1.001e-9, 0.1, 0.25, 1 / 3, 0.3336, 0.5, 0.9999, 1]) < 1e-9
    assert error([0.25 + n * 2.0**-17 for n in range(20)]) < 2.0**-14


def test_a_tree_serves_a_diffusion_sampler():
    w0, seeds = torch.zeros(3, 2, 5, 5), [2**63 - 1, 0, 12345678901234567]
    low, high, a, b = torch.tensor([0.0292, 14.614643, 3.3, 7.0])
    noise = sdesolve.BrownianTree(low, w0, high, entropy=seeds)(a, b)
    assert noise.shape == w0.shape and noise.dtype == w0.dtype
    for row, seed in zip(noise, seeds, strict=True):
        assert torch.equal(row, sdesolve.BrownianTree(low, w0[:1], high, entropy=seed)(a, b)[0])
    assert sdesolve.BrownianTree(0, torch.zeros((), dtype=torch.float16))(0.5).dtype == torch.float16


def test_a_large_tree_that_remembers_its_last_ends_is_the_same_path():
    small, large = (sdesolve.BrownianTree(0, torch.zeros(members, 3), 7, entropy=1) for members in (2, 5000))
    for ends in ((3.3, 6.1), (1.2, 3.3), (1.2, 6.1), (3.3, 6.1)):
        assert torch.equal(large(*ends)[:2], small(*ends))


def test_trees_and_paths_start_and_end_where_they_are_told():
    w0, w1 = torch.randn(2, 4, 3).double()
    tree, path = sdesolve.BrownianTree(1, w0, 3, w1), sdesolve.BrownianPath(2.0, w0.new_ones(N))
    assert_close(torch.stack([tree(1), tree(3)]), torch.stack([w0, w1]))
    assert_gaussian([path(2.001), path(50.0)], 1, covariance([0.001, 48])[:2, :2])
    like = sdesolve.brownian_interval_like(w0, t1=4.0)
    assert (like.shape, like.size(), like.dtype, like.t1) == (w0.shape, w0.shape, F64, 4.0)


def test_a_reversed_path_is_consistent_in_its_own_time():
    bm = sdesolve.ReverseBrownian(interval())
    (W1, U1), (W2, U2), (W, U) = (bm(*ends, return_U=True) for ends in ((-1.5, -1), (-1, 0.25), (-1.5, 0.25)))
    assert torch.equal(W, interval()(-0.25, 1.5))
    assert_close(U1 + U2 + 1.25 * W1, U)
    assert_close(W1 + W2, bm(-1.5, 0.25))


@needs_triton
@pytest.mark.parametrize(("parts", "own_times"), [(1, False), (2, True)])
def test_both_back_ends_walk_the_same_tree(parts, own_times):
    times, results = torch.rand((2, 7) if own_times else 2).double(), []
    for backend in ("numba", "triton"):
        tables = [x.to(device_of(backend)) for x in (times, torch.tensor([[0, 1]]), torch.ones(3).double())]
        results.append(
            torch.cat(Tree(backend, Keys(9), (7, 6), 6, parts, tables[2], torch.float32)(*tables[:2], (7, 6)))
        )
    assert_close(*results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interval()(1.0, 0.5), "ta <= tb"),
        (lambda: interval(area="none")(0, 1, return_U=True), "space-time"),
        (lambda: interval(area="levy"), "levy_area_approximation must be one of"),
        (lambda: interval(None), "needs a size"),
        (lambda: interval()(0, float("nan")), "cannot reach t=nan"),
        (lambda: interval()(-float("inf"), 0), "cannot reach t=-inf"),
        (lambda: interval(entropy=[1, 2]), "3 members"),
        (lambda: sdesolve.BrownianTree(1, torch.zeros(1), 0), "t0 <= t1"),
        (lambda: sdesolve.BrownianTree(1, torch.zeros(1), 1, torch.ones(1)), "cannot move in no time"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
