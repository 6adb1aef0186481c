"""Whether contenders that draw their own noise computed the same thing."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def _array(values):
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values, np.float64)


def assert_finite(result, name):
    """Of every floating-point tensor or array in a nest of lists, tuples and dicts."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            assert leaf.isfinite().all(), f"{name} gave a result that is not finite"
        elif hasattr(leaf, "__array_namespace__"):
            assert np.isfinite(leaf).all(), f"{name} gave a result that is not finite"


def assert_same_law(found, expected):
    """Two samples, (members, ...), have one mean and variance within six standard errors. Few members show nothing."""
    found, expected = (_array(x).reshape(len(x), -1) for x in (found, expected))
    assert found.shape == expected.shape
    if len(found) < 32:
        return
    centre = (found.mean(0) + expected.mean(0)) / 2
    for power, moment in ((1, "means"), (2, "variances")):
        a, b = (found - centre) ** power, (expected - centre) ** power
        error = np.sqrt((a.var(0) + b.var(0)) / len(a))
        assert (np.abs(a.mean(0) - b.mean(0)) <= 6 * error).all(), f"the {moment} differ"


def assert_same_gradient(found, expected, members):
    """Gradients of a sum over members, as sequences in the order of the parameters' names, or as dicts."""

    def vector(gradients):
        ordered = [gradients[name] for name in sorted(gradients)] if isinstance(gradients, dict) else gradients
        return np.concatenate([_array(gradient).ravel() for gradient in ordered])

    found, expected = vector(found), vector(expected)
    assert np.linalg.norm(found - expected) < 3 * members**-0.5 * np.linalg.norm(expected), "the gradients differ"
