"""The accuracy that docs/gpu.md states. Without a card, the interpreter is given a card's rounding and worst errors."""

import numpy as np
import pytest
import torch

from sdekernels.ir.functions import call, sqrt
from sdekernels.ir.graph import dense
from sdekernels.ir.program import Program
from sdekernels.programs.layout import MemberTile
from sdekernels.runtime import backends
from tests.kernels.harness import run
from tests.kernels.test_functions import BOUND, assert_within, reference, whole_range
from tests.support import device_of, needs_triton

pytestmark = needs_triton
DEVICE = device_of("triton")
EPSILON = 2.0**-23


@pytest.fixture
def builder():
    from triton.runtime.interpreter import InterpreterBuilder

    return InterpreterBuilder


def like(handle, values):
    return type(handle)(values.astype(np.float32), handle.dtype.scalar)


@pytest.fixture
def tensor_cores(builder, monkeypatch):
    """A tensor core drops the last 13 bits of each factor, and after every 8 terms cuts its sum off towards zero."""

    def dot(self, a, b, total, precision, _):
        assert precision.name == "TF32"
        left, right = ((x.data.view(np.int32) & -0x2000).view(np.float32).astype(float) for x in (a, b))
        sums = total.data.astype(float)
        for k in range(0, len(right), 8):
            sums = ((sums + left[:, k : k + 8] @ right[k : k + 8]).view(np.int64) & -(1 << 29)).view(float)
        return like(total, sums)

    monkeypatch.setattr(builder, "create_dot", dot)


@pytest.fixture
def matmul_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def errors_of_products(draw):
    """The largest errors of x W^T and of x^T x, in epsilons of the sum of the terms' sizes."""
    x, weights, program = draw(64, 64, device=DEVICE), draw(64, 64, device=DEVICE), Program(64)

    def body(number):
        rows = MemberTile(program, number, "one").rows(64)
        inputs = program.load_rows("x", "f32", rows, 64)
        program.store_rows("layer", rows, dense(inputs, program.load("weights", "f32", 0, 64 * 64), 64, False))
        program.add_outer("outer", program.worker, inputs, inputs)

    program.tiles(body)
    found = {"layer": torch.empty_like(x), "outer": torch.zeros_like(x)}
    backends.module("triton").Kernel(program)(1, 1, {"x": x, "weights": weights, "members": 64} | found)
    factors = {"layer": (x.double(), weights.double().T), "outer": (x.double().T, x.double())}
    return [float(((found[k] - a @ b).abs() / (a.abs() @ b.abs())).max()) / EPSILON for k, (a, b) in factors.items()]


@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["mixed signs", "one sign"])
def test_split_products_have_the_accuracy_of_float32_on_triton(tensor_cores, draw):
    errors = errors_of_products(draw)
    assert max(errors) < 16  # float32 itself promises 32 for 64 terms


def test_plain_tf32_is_used_on_triton_only_where_torch_allows_it(tensor_cores, matmul_precision):
    matmul_precision("high")
    errors = errors_of_products(torch.randn)
    assert all(200 < error < 2.0**-10 / EPSILON for error in errors)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)], ids=str)
def test_functions_on_triton_hold_their_bound_at_the_worst_errors_of_a_card(builder, monkeypatch, signs):
    def off_by(exact, error):
        """The float32 number furthest from `exact` in the direction of `error`, and no further than that."""
        wrong = exact + np.where(np.isfinite(error), error, 0)
        rounded = wrong.astype(np.float32)
        return np.where(abs(rounded - exact) > abs(error), np.nextafter(rounded, exact.astype(np.float32)), rounded)

    def exp2(self, x):
        exact = np.exp2(x.data.astype(float))
        return like(x, off_by(exact, signs[0] * 2 * np.spacing(exact.astype(np.float32))))

    def log2(self, x):
        exact = np.log2(x.data.astype(float))
        return like(x, off_by(exact, signs[0] * 2.0**-22 * np.maximum(abs(exact), 1)))

    def reciprocal(self, one, x):
        exact = one.data / x.data.astype(float)
        return like(x, off_by(exact, signs[1] * np.spacing(exact.astype(np.float32))))

    for name, function in {"exp2": exp2, "log2": log2, "fdiv": reciprocal}.items():
        monkeypatch.setattr(builder, f"create_{name}", function)
    names = ["tanh", "sigmoid", "softplus", "log", "log1p"]
    x = torch.cat([whole_range(torch.float32, 100), torch.linspace(-0.7, 1.7, 1500)])
    for name, found in zip(names, run("triton", lambda x: [call(each, x) for each in names], x), strict=True):
        bound = BOUND + (name in ("sigmoid", "softplus")) * x.abs().nan_to_num().clamp(max=104).double()
        assert_within(found, reference(name, x), bound)


def test_quotients_and_roots_on_triton_are_correctly_rounded_down_to_subnormal_numbers():
    a = torch.cat([whole_range(torch.float32, 50), torch.arange(1.0, 200) * 7, torch.tensor([1e-40, 3e-45])])
    b = torch.cat([whole_range(torch.float32, 50), torch.arange(1.0, 200), torch.tensor([3.0, 1e-44])])
    quotient, root = run("triton", lambda a, b: [a / b, sqrt(a)], a, b)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(quotient, (a.double() / b.double()).float(), **exact)
    torch.testing.assert_close(root, a.double().sqrt().float(), **exact)


def test_a_card_that_draws_wrong_noise_is_not_used(builder, monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the fault is put into the interpreter")
    assert backends._triton_fault.__wrapped__(torch.device(DEVICE)) is None
    monkeypatch.setattr(builder, "create_sqrt", lambda self, x: x)
    with pytest.warns(UserWarning, match="wrong noise.*run in torch"):
        assert backends._triton_fault.__wrapped__(torch.device(DEVICE))
