"""Each float32 kernel against its float64 definition, and the definitions against closed forms."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from sdekernels.layers import filters, gating, gemm, norm, products
from sdesolve import fields
from sdesolve.fields import dispatch
from tests.support import torch_threads

Y, X = torch.meshgrid(*2 * [torch.arange(32).double() * torch.pi / 16], indexing="ij")
WRAPS = [(True, True), (False, True), (True, False), (False, False)]


def random(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def spectra(*grids):
    return torch.fft.rfft2(torch.stack(grids), norm="forward").cfloat()


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def result_and_gradients(layer, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = layer(*inputs)
    (seed,) = random(result.shape, dtype=torch.complex64 if result.is_complex() else torch.float32)
    return [result.detach(), *torch.autograd.grad(result, inputs, seed.to(result.dtype))]


def assert_close(ours, exact, tolerance=5e-6):
    assert ours.shape == exact.shape
    assert (ours - exact).abs().max() <= tolerance * exact.abs().max()


def assert_kernel_matches(layer, inputs):
    with pytest.MonkeyPatch.context() as patch:
        calls, apply = [], dispatch._Kernel.apply
        patch.setattr(dispatch._Kernel, "apply", lambda *arguments: calls.append(1) or apply(*arguments))
        ours = result_and_gradients(layer, inputs)
    assert calls
    for pair in zip(ours, result_and_gradients(layer, map(widened, inputs)), strict=True):
        assert_close(*pair)


@pytest.fixture
def three_threads():
    with torch_threads(3):
        yield


def test_the_product_of_two_waves_keeps_their_difference_and_drops_their_unresolved_sum():
    a, b = spectra((12 * X + Y).cos(), 0 * X), spectra((9 * X).cos(), 0 * X)
    product = torch.fft.irfft2(fields.dealiased_dot(a, b, (32, 32)), norm="forward")
    torch.testing.assert_close(product, (3 * X + Y).cos().float() / 2)


def test_advection_by_a_uniform_wind_is_a_derivative_in_cells():
    wind = spectra(2 + 0 * X, -5 + 0 * X)
    q = spectra((3 * X + Y).sin()).expand(3, -1, -1)
    tendency = torch.fft.irfft2(fields.advection(wind, q, (32, 32)), norm="forward")
    torch.testing.assert_close(tendency[2], (2 * 3 - 5) * torch.pi / 16 * (3 * X + Y).cos().float())


@pytest.mark.parametrize(("shape", "layer"), [((64, 64), fields.advection), ((48, 24), fields.dealiased_dot)])
def test_spectral_products_match(shape, layer):
    modes = 3, shape[0], shape[1] // 2 + 1
    a, b = random((2, *modes), modes if layer is fields.advection else (2, *modes), dtype=torch.complex64)
    assert_kernel_matches(lambda a, b: layer(a, b.conj(), shape), [a, b])


def test_filters_match():
    assert_kernel_matches(fields.apply_filters, random((4, 3, 31, 17), (5, 3, 31, 17), dtype=torch.complex64))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 18), st.integers(0, 3), st.sampled_from(WRAPS), st.sampled_from([1, 3]))
def test_convolutions_match_on_any_grid(batch, ny, extra, periodic, size):
    grid = ny, -(-128 // ny) + extra
    inputs = random((batch, 13, *grid), (32, 13, size, size), (32,), (1, 32, *grid))
    assert_kernel_matches(lambda x, w, b, residual: fields.convolve(x, w, b, periodic, residual), inputs)


@pytest.mark.parametrize("size", [1, 3])
def test_convolutions_match_on_several_threads_with_ragged_channels(three_threads, size):
    inputs = random((5, 24, 30, 9), (3, 24, size, size), (3,))
    assert_kernel_matches(lambda *inputs: fields.convolve(*inputs, (False, True)), inputs)


def test_wrapping_is_torchs_circular_padding():
    x, weight, bias = random((2, 16, 12, 13), (32, 16, 3, 3), (32,))
    expected = functional.conv2d(functional.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias)
    assert_close(fields.convolve(x, weight, bias, (True, True)), expected)


@pytest.mark.parametrize("layer", [fields.bound, fields.gate])
def test_gating_layers_match(layer):
    assert_kernel_matches(layer, random((3, 48, 11, 13)))


@pytest.mark.parametrize("gain", [1, 100])
def test_group_norm_and_silu_match_in_the_tails_too(gain):
    x, weight, bias = random((3, 48, 11, 13), (48,), (48,))
    assert_kernel_matches(lambda x, *affine: fields.group_norm_silu(x, 6, *affine), [x + 3, gain * weight, bias])


def test_group_norm_keeps_its_variance_beside_a_large_mean():
    x, weight, bias = random((1, 16, 16, 16), (16,), (16,))
    exact = fields.group_norm_silu(widened(x + 1000), 4, widened(weight), widened(bias))
    assert_close(fields.group_norm_silu(x + 1000, 4, weight, bias), exact, 1000 * torch.finfo().eps)


@pytest.mark.parametrize("shape", [(2, 48, 8, 17), (1, 192, 16, 16)])
def test_attention_matches_the_softmax_of_scaled_scores(shape):
    (projected,) = random(shape)
    q, k, v = widened(2 * projected).flatten(2).chunk(3, 1)
    expected = (v @ (k.mT @ q / q.shape[1] ** 0.5).softmax(1)).unflatten(2, shape[2:])
    assert_close(fields.attend(2 * projected), expected)
    assert_close(fields.attend(widened(2 * projected)), expected, 1e-12)


def test_kernels_for_narrower_registers_match(monkeypatch):
    for module in filters, gating, gemm, norm, products:
        monkeypatch.setattr(module, "native_lanes", lambda: 8)
    inputs = random((2, 16, 12, 13), (48, 16, 3, 3), (48,))
    assert_kernel_matches(lambda *inputs: fields.gate(fields.convolve(*inputs, (False, True))), inputs)


def block(x, weight, bias):
    x = fields.convolve(fields.bound(x), weight, bias, (False, True))
    return fields.gate(fields.group_norm_silu(x, 4, bias, bias))


def test_a_nan_spoils_its_own_member_and_no_other():
    x, weight, bias = random((3, 16, 12, 13), (32, 16, 3, 3), (32,))
    x[1, 0, 0, 0] = torch.nan
    result = block(x, weight, bias)
    assert result[1].isnan().any() and result[::2].isfinite().all()


def test_second_derivatives_and_torchs_transforms_work():
    def curvature(x, weight, bias):
        (slope,) = torch.autograd.grad(block(x, weight, bias).sum(), x, create_graph=True)
        return slope

    x, *rest = inputs = random((2, 16, 12, 13), (32, 16, 3, 3), (32,))
    for pair in zip(*(result_and_gradients(curvature, xs) for xs in (inputs, map(widened, inputs))), strict=True):
        assert_close(*pair, 2e-5)
    assert_close(torch.vmap(lambda one: block(one[None], *rest)[0])(x), block(x, *rest))


def test_mismatched_shapes_are_refused_before_a_kernel_reads_them():
    x, weight, bias = random((1, 16, 16, 16), (16, 24, 3, 3), (16,))
    with pytest.raises(ValueError, match=r"\(16, 24, 3, 3\)"):
        fields.convolve(x, weight, bias, (True, True))
    with pytest.raises(ValueError, match=r"need \(2, ..., 64, 33\)"):
        fields.dealiased_dot(*random((2, 32, 17), (2, 32, 17), dtype=torch.complex64), (64, 64))
    with pytest.raises(ValueError, match="filters and q"):
        fields.apply_filters(*random((2, 3, 32, 17), (1, 2, 32, 17), dtype=torch.complex64))
