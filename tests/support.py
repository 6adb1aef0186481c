"""What the solver's and the kernels' tests share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

import sdesolve

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
BACKENDS = ["numba", pytest.param("triton", marks=needs_triton)]


def device_of(backend):
    """Without a GPU, Triton's interpreter runs on the CPU."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def assert_close(found, expected, ulps=200):
    """Equal to rounding, relative to the largest finite value, with NaN and infinity in the same places."""
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    tolerance = ulps * torch.finfo(expected.dtype).eps * scale
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, equal_nan=True, check_device=False)


def assert_mean(samples, expected):
    """Within four standard errors."""
    samples = samples.detach().double().flatten()
    assert float(samples.mean()) == pytest.approx(expected, abs=4 * float(samples.std()) / len(samples) ** 0.5)


def values_and_gradients(sde, y0, ts, inputs, solver=sdesolve.sdeint, **options):
    ys = solver(sde, y0, ts, **options)
    weights = torch.arange(ys.numel(), dtype=ys.dtype, device=ys.device).view(ys.shape).cos()
    return ys, *torch.autograd.grad((ys * weights).sum(), inputs, materialize_grads=True)


def assert_like_torch(sde, y0, ts, inputs=(), ulps=200, **options):
    """The values, and the gradients for y0 and `inputs`, are those of backpropagation through the torch tier."""
    y0 = y0.detach().requires_grad_()
    options = {"seed": 1, "method": "euler", "dt": 0.05} | options
    plain = options | {"backend": "torch", "tier": None, "solver": sdesolve.sdeint}
    results = (values_and_gradients(sde, y0, ts, [y0, *inputs], **x) for x in (options, plain))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, ulps)


def python(code, **environment):
    """What a fresh interpreter prints."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
