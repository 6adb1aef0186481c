"""Seeded solves and paths whose numbers every release keeps.

data/seeded.json is what `python -m tests.solve.seeded` printed with version 0.1 (commit 3685840).
"""

import functools
import json

import torch

import sdesolve

F64 = torch.float64
TS, DT = [0.25, 0.5, 1.0], 0.125
NOISE_TYPES = ["diagonal", "scalar", "additive", "general"]
METHODS = {
    ("euler", "ito"): NOISE_TYPES,
    ("milstein", "ito"): NOISE_TYPES[:3],
    ("milstein", "stratonovich"): NOISE_TYPES[:3],
    ("srk", "ito"): NOISE_TYPES[:3],
    ("midpoint", "stratonovich"): NOISE_TYPES,
    ("heun", "stratonovich"): NOISE_TYPES,
    ("euler_heun", "stratonovich"): NOISE_TYPES,
    ("reversible_heun", "stratonovich"): NOISE_TYPES,
    ("log_ode", "stratonovich"): NOISE_TYPES,
    ("shark", "ito"): ["additive"],
    ("rk4", "ito"): ["additive"],
    (None, "ito"): NOISE_TYPES,
    (None, "stratonovich"): NOISE_TYPES,
}
MIXING = torch.tensor([[0.3, -0.1, 0.2], [0.05, 0.4, -0.25]], dtype=F64)
DIFFUSIONS = {
    "diagonal": lambda t, y: 0.3 * (y + t).cos() + 0.5,
    "scalar": lambda t, y: (0.3 * (y + t).cos() + 0.5)[..., None],
    "additive": lambda t, y: (MIXING * (1 + t)).expand(len(y), 2, 3),
    "general": lambda t, y: MIXING * y.flip(1).cos()[..., None],
}


def drift(t, y):
    return y.flip(1).sin() - y * t


def solve(method="euler", calculus="ito", noise_type="diagonal", ts=TS, shape=(2, 2), dtype=F64, **options):
    sde = sdesolve.SDE(drift, DIFFUSIONS[noise_type], noise_type, calculus)
    y0 = torch.linspace(-0.5, 1, torch.Size(shape).numel(), dtype=dtype).view(shape)
    seed = {} if "bm" in options else {"seed": 7}
    return sdesolve.sdeint(sde, y0, ts, method=method, dt=DT, **seed | options)[1:]


def interval(area="none", **options):
    return sdesolve.BrownianInterval(-1, 2, (2, 2), F64, entropy=5, levy_area_approximation=area, **options)


def resumed(**options):
    sde = sdesolve.SDE(drift, DIFFUSIONS["diagonal"])
    first, state = sdesolve.sdeint(sde, torch.ones(2, 2, dtype=F64), TS[:2], dt=DT, seed=7, extra=True, **options)
    return sdesolve.sdeint(sde, first[-1], TS[1:], dt=DT, extra_solver_state=state, **options)[-1]


def unseeded(**options):
    torch.manual_seed(3)
    return solve(seed=None, **options)


SOLVES = {
    f"{method or 'default'} {calculus} {noise_type}": functools.partial(solve, method, calculus, noise_type)
    for (method, calculus), noise_types in METHODS.items()
    for noise_type in noise_types
}
SOLVES |= {
    "grad-free milstein": functools.partial(solve, "milstein", options={"grad_free": True}),
    "float32": functools.partial(solve, dtype=torch.float32),
    "a field": functools.partial(solve, shape=(2, 2, 3)),
    "falling times": functools.partial(solve, ts=TS[::-1]),
    "a seed for each member": functools.partial(solve, seed=[2**63 + 1, -4]),
    "a later first member": functools.partial(solve, first_member=2**31),
    "a given path": lambda **options: solve("srk", bm=interval("space-time"), **options),
    "resumed": resumed,
    "torch's generator": unseeded,
}
"""Each takes `backend` and `tier`."""

ONES = torch.ones(2, 2, dtype=F64)
OTHERS = {
    "own times": lambda: solve(ts=[[0, 0.25], [0.5, 1]]),
    "wiener paths": lambda: sdesolve.wiener_paths([0.25, 0.5, 0.6, 2], (2, 5), 7, first_member=3, dtype=F64),
    "falling wiener paths": lambda: sdesolve.wiener_paths([1, 0.5, 0], 2, [1, 2], dtype=F64),
    "interval": lambda: torch.stack([interval()(-1, 2), interval()(0.1, 0.7), interval()(1.3)]),
    "interval with a tolerance": lambda: interval(tol=0.01, first_member=9)(0.1, 0.7),
    "space-time area": lambda: torch.stack(interval("space-time")(0.1, 0.7, return_U=True)),
    "davie area": lambda: interval("davie")(0.1, 0.7, return_A=True)[1],
    "foster area": lambda: interval("foster")(0.1, 0.7, return_A=True)[1],
    "conditioned interval": lambda: torch.stack(interval("space-time", W=ONES, H=-ONES)(0.1, 0.7, return_U=True)),
    "reversed interval": lambda: sdesolve.ReverseBrownian(interval())(-0.7, -0.1),
    "tree": lambda: sdesolve.BrownianTree(0.03, ONES.float(), 14.6, entropy=[11, 12])(7.0, 9.5),
    "pinned tree": lambda: sdesolve.BrownianTree(0, ONES, 2, -ONES, entropy=1)(0.3),
    "large tree": lambda: sdesolve.BrownianTree(0.03, ONES.new_zeros(2, 4096), 14.6, entropy=1)(7.0, 9.5)[:, -2:],
    "path": lambda: sdesolve.BrownianPath(1.0, ONES, entropy=2)(50.5),
}

if __name__ == "__main__":
    results = {name: case(backend="torch") for name, case in SOLVES.items()}
    results |= {name: case() for name, case in OTHERS.items()}
    lines = [f"{json.dumps(name)}: {json.dumps(result.tolist())}" for name, result in results.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
