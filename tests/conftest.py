import gc
import os
import tempfile
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
if find_spec("triton") and not torch.cuda.is_available():
    import triton
    from triton.runtime import interpreter

    def _fma(self, x, y, z):
        """Before 3.9 the interpreter rounds the product too, so its float32 normals are not a card's."""
        result = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(result.astype(z.data.dtype), z.dtype.scalar)

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
        builder = interpreter.InterpreterBuilder
        builder.create_fma = _fma
        builder.create_minnumf = lambda self, x, y: self.binary_op(x, y, np.fmin)  # A card's skip a NaN.
        builder.create_maxnumf = lambda self, x, y: self.binary_op(x, y, np.fmax)
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("SDESOLVE_CACHE", _cache.name)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and Numba have imported
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
