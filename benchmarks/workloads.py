"""The SDEs that are timed. Each is written once, over `xp`, which is torch or jax.numpy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

import sdesolve

DT = 2.0**-10  # dyadic, so that no peer adds a sliver of a last step


@dataclass(frozen=True)
class Workload:
    """`f(xp, p, t, y)` and `g(xp, p, t, y)`, with `p` the parameters by name."""

    name: str
    start: list[float]
    f: Callable
    g: Callable
    parameters: dict[str, np.ndarray] = field(default_factory=dict)
    noise: int | None = None  # how many Wiener processes drive a matrix g

    def y0(self, paths):
        spread = 1 + 0.01 * np.random.default_rng(0).standard_normal((paths, len(self.start)), np.float32)
        return np.array(self.start, np.float32) * spread

    def sde(self, device, sde_type="ito", noise_type=None):
        p = {name: torch.nn.Parameter(torch.tensor(x, device=device)) for name, x in self.parameters.items()}
        sde = sdesolve.SDE(
            lambda t, y: self.f(torch, p, t, y),
            lambda t, y: self.g(torch, p, t, y),
            noise_type or ("general" if self.noise else "diagonal"),
            sde_type,
        )
        sde.weights = torch.nn.ParameterDict(sorted(p.items()))
        return sde


def layers(prefix, *widths):
    rng, p = np.random.default_rng(sum(widths)), {}
    for n, (inputs, outputs) in enumerate(pairwise(widths)):
        p[f"{prefix}_w{n}"] = rng.uniform(-1, 1, (outputs, inputs)).astype(np.float32) / np.float32(inputs**0.5)
        p[f"{prefix}_b{n}"] = rng.uniform(-0.1, 0.1, outputs).astype(np.float32)
    return p


def network(xp, p, prefix, x, activation):
    depth = sum(name.startswith(f"{prefix}_w") for name in p)
    for n in range(depth):
        w, b = p[f"{prefix}_w{n}"], p[f"{prefix}_b{n}"]
        x = torch.nn.functional.linear(x, w, b) if xp is torch else x @ w.T + b
        x = activation(x) if n < depth - 1 else x
    return x


def sigmoid(xp, x):
    return torch.sigmoid(x) if xp is torch else 1 / (1 + xp.exp(-x))


def lorenz(xp, p, t, y):
    a, b, c = y[:, 0], y[:, 1], y[:, 2]
    return xp.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], 1)


def heston_f(xp, p, t, y):
    return xp.stack([0.03 * y[:, 0], 1.5 * (0.04 - y[:, 1])], 1)


def heston_g(xp, p, t, y):
    root = xp.sqrt(xp.clip(y[:, 1], 0, None))
    price = xp.stack([root * y[:, 0], xp.zeros_like(root)], 1)
    return xp.stack([price, xp.stack([-0.21 * root, 0.214 * root], 1)], 1)


def timed_mlp(xp, p, t, y):
    x = xp.concatenate([xp.broadcast_to(t, (len(y), 1)), y], 1)
    return network(xp, p, "f", x, lambda z: z * sigmoid(xp, z))


LORENZ = Workload("Lorenz", [1, 1, 20], lorenz, lambda xp, p, t, y: 0.1 * y)
GBM = Workload("three GBMs", [1, 1, 1], lambda xp, p, t, y: 0.05 * y, lambda xp, p, t, y: 0.2 * y)
MLP = Workload(
    "MLP",
    np.linspace(-1, 1, 16).tolist(),
    lambda xp, p, t, y: network(xp, p, "f", y, xp.tanh),
    lambda xp, p, t, y: sigmoid(xp, network(xp, p, "g", y, None)),
    layers("f", 16, 64, 64, 16) | layers("g", 16, 16),
)
OTHERS = [
    Workload("Heston", [100, 0.04], heston_f, heston_g, noise=2),
    Workload(
        "Cox-Ingersoll-Ross",
        [0.05],
        lambda xp, p, t, y: 2 * (0.04 - y),
        lambda xp, p, t, y: 0.2 * xp.sqrt(xp.abs(y)),
    ),
    Workload(
        "forced double well",
        [0.5] * 5,
        lambda xp, p, t, y: y - y**3 + 0.3 * xp.cos(2 * t),
        lambda xp, p, t, y: 0.4 * xp.ones_like(y),
    ),
    Workload(
        "Lorenz-96",
        np.linspace(7, 9, 13).tolist(),
        lambda xp, p, t, y: (xp.roll(y, -1, 1) - xp.roll(y, 2, 1)) * xp.roll(y, 1, 1) - y + 8,
        lambda xp, p, t, y: 0.05 * y,
    ),
    Workload(
        "time-dependent MLP",
        [0.3] * 7,
        timed_mlp,
        lambda xp, p, t, y: 0.2 * sigmoid(xp, y),
        layers("f", 8, 37, 7),
    ),
    Workload(
        "general noise",
        [0.3] * 5,
        lambda xp, p, t, y: xp.sin(y) - y,
        lambda xp, p, t, y: xp.tanh(network(xp, p, "g", y, None)).reshape(-1, 5, 3),
        layers("g", 5, 15),
        noise=3,
    ),
]
