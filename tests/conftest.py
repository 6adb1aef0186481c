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
        interpreter.InterpreterBuilder.create_fma = _fma
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("SDESOLVE_CACHE", _cache.name)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
