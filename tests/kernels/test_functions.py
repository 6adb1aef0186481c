import math

import numpy as np
import pytest
import torch

from sdekernels.ir.functions import FUNCTIONS, call
from tests.kernels.harness import run
from tests.support import BACKENDS

BOUND = 8
"""Relative error, in units of the dtype's epsilon. docs/fusion.md states it."""

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -0.5, math.inf, -math.inf, math.nan]


def whole_range(dtype, count):
    """Every magnitude, subnormals included, with more points where the functions bend."""
    bits = torch.randint(-(2**31), 2**31, (count * dtype.itemsize // 4,), dtype=torch.int32).view(dtype)
    dense = [(2 * torch.rand(count, dtype=dtype) - 1) * scale for scale in (1, 10, 110, 760, 1e5)]
    near_one = 1 + torch.randn(count // 4, dtype=dtype) * 10 ** -(7 * torch.rand(count // 4, dtype=dtype))
    poles = torch.arange(count // 4, dtype=torch.float64).mul(math.pi / 2).to(dtype)
    return torch.cat([bits, *dense, near_one, poles, torch.tensor(SPECIAL, dtype=dtype)])


def reference(name, *args):
    """NumPy's extended precision where it has the function, or else torch's float64."""
    if name == "softplus":
        return reference("logaddexp", *args, torch.zeros_like(args[0]))
    name = {"sigmoid": "", "erf": "", "pow": "power"}.get(name, name.replace("a", "arc", name[0] == "a")) or name
    if not hasattr(np, name):
        return getattr(torch, name)(*(x.double() for x in args))
    with np.errstate(all="ignore"):
        return torch.from_numpy(getattr(np, name)(*(x.numpy().astype(np.longdouble) for x in args)).astype(float))


def assert_within(found, exact, bound):
    info, rounded = torch.finfo(found.dtype), exact.to(found.dtype)
    assert torch.equal(found.isnan(), exact.isnan())
    error = (found.double() - exact).abs() / (exact.abs() + 4 * info.tiny / info.eps) / info.eps
    overflowed = (found == rounded) | (found.isinf() & (exact.abs() * (1 + bound * info.eps) > info.max))
    assert (error / bound).masked_fill(overflowed | exact.isnan(), 0).nan_to_num(math.inf).max() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_hold_their_error_bound_over_the_whole_range(backend, dtype):
    names = sorted(FUNCTIONS.keys() - {"pow", "atan2"})
    x = whole_range(dtype, 40_000 if backend == "numba" else 200)
    for name, found in zip(names, run(backend, lambda x: [call(each, x) for each in names], x), strict=True):
        # A GPU's exponential rounds x log2(e) first.
        rough = name in ("sigmoid", "softplus") or torch.cuda.is_available()
        hardware = backend == "triton" and dtype == torch.float32 and rough
        try:
            assert_within(found, reference(name, x), BOUND + hardware * x.abs().nan_to_num().clamp(max=104).double())
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_of_two_arguments_hold_their_bound_and_their_special_cases(backend, dtype):
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2)
    a = torch.cat([pairs[:, 0], whole_range(dtype, 200)])
    b = torch.cat([pairs[:, 1], (torch.randn(len(a) - len(pairs), dtype=dtype) * 8).round() / 4])
    power, angle = run(backend, lambda a, b: [call("pow", a, b), call("atan2", a, b)], a, b)
    exponent = (b.double() * a.double().abs().log()).abs().nan_to_num(0, 0, 0)
    assert_within(power, reference("pow", a, b), BOUND + 2 * exponent)
    assert_within(angle, reference("atan2", a, b), BOUND)
