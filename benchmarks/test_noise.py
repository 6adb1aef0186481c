import pytest
import torch

import sdesolve

from .peers import HAS_JAX


@pytest.mark.parametrize("shape", [(4096, 64), (1, 262144), (26214, 10)], ids=str)
def test_wiener_paths_against_as_many_normals(race, device, shape):
    """16.8 million normals, or 64 times as many on a GPU. We also sum them into paths; the peers only draw them.

    A member of 10 numbers wastes half of its last Philox block, and its rows do not fill whole vectors.
    """
    shape = (64 * shape[0], shape[1]) if device == "cuda" else shape
    ts, full = torch.linspace(0, 1, 65), (64, *shape)
    if device == "cuda":
        source = torch.empty(full, device=device)
        peers, target = {"device copy": source.clone}, 2 * 0.8  # a copy reads and writes; we only write
    else:
        peers, target = {"torch.randn": lambda: torch.randn(full)}, 2 if shape[1] % 4 else 6
        if HAS_JAX:
            import jax

            draw, key = jax.jit(lambda key: jax.random.normal(key, full)), jax.random.key(0)
            peers["jax scan"] = lambda: draw(key).block_until_ready()
    race(lambda: sdesolve.wiener_paths(ts, shape, device=device), peers, target)
