"""Bad input gets an error that names the cause."""

import math

import pytest
import torch

from sdesolve import matching

X = torch.linspace(-1, 1, 12, dtype=torch.float64).reshape(4, 3)
HOLED = X.index_fill(0, torch.tensor([2]), math.nan)


def bridge(corrections=lambda x0, x1, a: (0.0, 1.0), x0=X, x1=-X, **keywords):
    return matching.Bridge(corrections, x0, x1, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x1": X[:, :2]}, r"x1 has shape \(4, 2\), but the state has shape \(4, 3\)"),
        ({"x0": HOLED}, "x0 is not finite for member 2"),
        ({"x0": X.long()}, "x0 must be a floating-point tensor"),
        ({"x0": X[:0]}, "non-empty"),
        ({"t0": [0, 1, 0, 2]}, "t1 is not later than t0 for members 1, 3"),
        ({"t1": math.inf}, "t1 is not finite"),
        ({"t1": [1, 2]}, "t1 holds 2 times, but the state has 4 members"),
        ({"t1": torch.ones(4, 1)}, "t1 has shape"),
        ({"delta": 0.0}, "delta"),
        ({"corrections": None}, "corrections must be a function"),
        ({"corrections": lambda x0, x1, a: x0}, r"must return the pair \(mu, sigma\)"),
        ({"corrections": lambda x0, x1, a: (a, 1.0)}, r"mu has shape \(4,\)"),
        ({"corrections": lambda x0, x1, a: (HOLED, 1.0)}, "mu is not finite for member 2"),
        ({"corrections": lambda x0, x1, a: (0.0, -1.0)}, "sigma is negative"),
        ({"corrections": matching.Polynomial(X, X[:, None])}, r"mean has shape \(4, 3\), but needs \(4, terms, 3\)"),
        ({"corrections": matching.Polynomial(X[:, None], HOLED[:, None])}, "log_scale is not finite"),
        ({"corrections": matching.Polynomial(X[:, None], X[:, None] + 1e3), "delta": 0.1}, "log_scale"),
        ({"noise_operator": torch.neg}, r"\.inverse"),
    ],
)
def test_a_bad_bridge_is_refused(keywords, message, make_sde):
    with pytest.raises((ValueError, TypeError), match=message):
        matching.loss(make_sde(), bridge(**keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"g": lambda t, y: torch.tensor([1.0, 0.0, 1.0])}, "g is singular: it has a zero entry"),
        (
            {"g": lambda t, y: torch.ones(4, 3, 1), "noise_type": "scalar"},
            "g is singular: it drives 3 components with 1",
        ),
        (
            {"g": lambda t, y: torch.randn(4, 3, 2), "noise_type": "additive"},
            "g is singular: it drives 3 components with 2",
        ),
        ({"g": lambda t, y: torch.randn(4, 3, 2) @ torch.randn(2, 3), "noise_type": "general"}, "rank is below 3"),
        ({"g": lambda t, y: torch.zeros(4, 3, 5), "noise_type": "general"}, "rank is below 3"),
        ({"g": lambda t, y: torch.ones(4, 3, 3)}, "diagonal noise needs"),
        ({"noise_type": "general"}, r"general noise needs \(4, 3, m\)"),
        ({"g": lambda t, y: HOLED}, "g is not finite for member 2"),
        ({"g": lambda t, y: 1e-200}, "is not finite"),
        ({"f": lambda t, y: HOLED}, r"drift f\(t, y\) is not finite for member 2"),
        ({"f": lambda t, y: y[:, :1]}, r"f returned shape \(4, 1\)"),
        ({"noise_type": "white"}, "noise_type must be one of"),
        ({"sde_type": None}, "sde_type must be one of"),
    ],
)
def test_a_bad_sde_is_refused(keywords, message, make_sde):
    with pytest.raises(ValueError, match=message):
        matching.loss(make_sde(**keywords), bridge())


def test_a_matrix_g_in_very_different_units_is_not_singular(make_sde):
    scales, draw = torch.tensor([1e-20, 1.0, 1e3]), {"t": 0.5, "eps": X}
    dense = make_sde(g=lambda t, y: torch.diag(scales).expand(4, 3, 3), noise_type="additive")
    expected = matching.loss(make_sde(g=lambda t, y: scales), bridge(), **draw)
    torch.testing.assert_close(matching.loss(dense, bridge(), **draw), expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"t": 1.5}, "t lies outside"),
        ({"t": math.nan}, "t is not finite"),
        ({"eps": X[:, :2]}, "eps has shape"),
        ({"eps": HOLED}, "eps is not finite"),
        ({"weights": torch.ones(4)}, "weights have shape"),
        ({"weights": -torch.ones(3)}, "non-negative"),
        ({"draws": 0}, "draws"),
        ({"divergence": "fast"}, "divergence is 'fast'"),
    ],
)
def test_a_bad_option_is_refused(keywords, message, make_sde):
    with pytest.raises(ValueError, match=message):
        matching.loss(make_sde(), bridge(), **keywords)


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        (matching.Affine(lambda t: (0.0, X)), "scale is not positive for members 0, 1"),
        (matching.Flow(lambda eps, t: eps), "no inverse"),
        (matching.Flow(lambda eps, t: 2 * eps, lambda z, t: z), "does not invert F"),
        (matching.Flow(lambda eps, t: eps, lambda z, t: z, log_det=lambda eps, t: eps), "log_det returned shape"),
        (lambda eps, t: eps, "posterior must be"),
    ],
)
def test_a_bad_posterior_has_no_score(posterior, message):
    with pytest.raises((ValueError, TypeError), match=message):
        matching.score(posterior, X, 0.5)


def test_a_flow_that_is_not_invertible_is_refused(make_sde):
    with pytest.raises(ValueError, match="F is not invertible"):
        matching.loss(make_sde(), matching.Flow(lambda eps, t: eps[:, [0, 0, 1]], like=X))


def test_a_flow_of_unknown_shape_says_how_to_give_it(make_sde):
    with pytest.raises(ValueError, match="like="):
        matching.loss(make_sde(), matching.Flow(lambda eps, t: eps))


class Dropping:
    mask = torch.tensor([1.0, 0.0, 1.0])

    def __call__(self, x):
        return x * self.mask

    def inverse(self, x):
        return x / self.mask


def test_a_singular_noise_operator_is_refused(make_sde):
    with pytest.raises(ValueError, match="noise_operator is singular"):
        matching.loss(make_sde(noise_operator=Dropping()), bridge(noise_operator=Dropping()))


def test_a_noise_operator_needs_diagonal_noise(make_sde, mixing):
    with pytest.raises(ValueError, match="noise_operator needs diagonal noise"):
        matching.loss(make_sde(noise_type="general", noise_operator=mixing), bridge(noise_operator=mixing))


@pytest.mark.parametrize("name", ["jumps", "after_step"])
def test_an_sde_that_is_no_diffusion_is_refused(name, make_sde):
    with pytest.raises(ValueError, match=name):
        matching.loss(make_sde(**{name: lambda t, y: y}), bridge())


def test_a_value_that_is_not_finite_is_a_floating_point_error(make_sde):
    with pytest.raises(FloatingPointError):
        matching.loss(make_sde(f=lambda t, y: HOLED), bridge())


def test_a_large_flow_without_log_det_is_refused_with_advice(make_sde):
    with pytest.raises(ValueError, match=r"up to 512 components.*inverse and log_det"):
        matching.loss(make_sde(), matching.Flow(lambda eps, t: eps, like=torch.empty(2, 513)))
