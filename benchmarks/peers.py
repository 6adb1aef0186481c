"""Euler-Maruyama, and its gradient, by us and by each peer that is installed."""

import functools
from importlib.util import find_spec

import torch

import sdesolve

from .agreement import assert_same_gradient, assert_same_law
from .workloads import DT

HAS_JAX, HAS_DIFFRAX, HAS_TORCHSDE = (find_spec(name) is not None for name in ("jax", "diffrax", "torchsde"))


def agreement(paths, gradient):
    """The check for two results of `torch_task` or `jax_task`."""
    return functools.partial(assert_same_gradient, members=paths) if gradient else assert_same_law


def torch_task(solve, sde, gradient):
    """`solve()` returns the final state."""

    def run():
        with torch.set_grad_enabled(gradient):
            y = solve()
            return torch.autograd.grad(y.square().sum(), list(sde.parameters())) if gradient else y

    return run


def ours(workload, paths, steps, device, gradient=False, **options):
    sde, y0, ts = workload.sde(device), torch.tensor(workload.y0(paths), device=device), torch.tensor([0, steps * DT])
    return torch_task(lambda: sdesolve.sdeint(sde, y0, ts, dt=DT, method="euler", **options)[-1], sde, gradient)


def torch_peers(sde, y0, steps, gradient, noise=None, compiled=True):
    def step(t, y):
        if noise is None:
            return y + sde.f(t, y) * DT + sde.g(t, y) * (torch.randn_like(y) * DT**0.5)
        dW = torch.randn(len(y), 1, noise, device=y.device) * DT**0.5
        return y + sde.f(t, y) * DT + (sde.g(t, y) * dW).sum(-1)

    def loop(step):
        y = y0
        for t in times:
            y = step(t, y)
        return y

    times = [torch.tensor(n * DT, device=y0.device) for n in range(steps)]
    solvers = {"torch loop": lambda: loop(step)}
    if compiled:
        torch.compiler.reset()
        compiled_step = torch.compile(step, dynamic=False)
        solvers["compiled"] = lambda: loop(compiled_step)
    if HAS_TORCHSDE and y0.dim() == 2:
        import torchsde

        ts = torch.tensor([0, steps * DT], device=y0.device)
        solvers["torchsde"] = lambda: torchsde.sdeint(sde, y0, ts, dt=DT, method="euler")[-1]
    return {name: torch_task(solve, sde, gradient) for name, solve in solvers.items()}


def jax_task(solve, workload, paths, device, gradient):
    """`solve(p, y0, key)` returns the final state."""
    import jax

    function = jax.jit(jax.grad(lambda *args: (solve(*args) ** 2).sum()) if gradient else solve)
    args = jax.device_put((workload.parameters, workload.y0(paths), jax.random.key(0)), jax.devices(device)[0])

    def run():
        with jax.default_matmul_precision("float32"):
            return jax.block_until_ready(function(*args))

    return run


def scan(workload, steps):
    import jax
    import jax.numpy as jnp

    def solve(p, y0, key):
        def step(y, inputs):
            t, key = inputs
            shape = (len(y), 1, workload.noise) if workload.noise else y.shape
            noise = workload.g(jnp, p, t, y) * (jax.random.normal(key, shape) * DT**0.5)
            return y + workload.f(jnp, p, t, y) * DT + (noise.sum(-1) if workload.noise else noise), None

        return jax.lax.scan(step, y0, (jnp.arange(steps) * DT, jax.random.split(key, steps)))[0]

    return solve


def with_diffrax(workload, steps, solver="Euler", tree=False, area=False, **options):
    import diffrax
    import jax
    import jax.numpy as jnp
    import lineax

    def solve(p, y0, key):
        def diffusion(t, y, args):
            g = workload.g(jnp, p, t, y)
            return g if workload.noise else lineax.DiagonalLinearOperator(g)

        shape = jax.ShapeDtypeStruct((workload.noise,) if workload.noise else y0.shape, y0.dtype)
        kind = diffrax.SpaceTimeLevyArea if area else diffrax.BrownianIncrement
        if tree:
            path = diffrax.VirtualBrownianTree(0, steps * DT, DT / 2 if tree is True else tree, shape, key, kind)
        else:
            path = diffrax.UnsafeBrownianPath(shape, key, kind)
        drift = diffrax.ODETerm(lambda t, y, args: workload.f(jnp, p, t, y))
        terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(diffusion, path))
        settings = {"max_steps": steps + 1, "adjoint": diffrax.ForwardMode()} | options
        method = getattr(diffrax, solver)() if isinstance(solver, str) else solver
        return diffrax.diffeqsolve(terms, method, 0, steps * DT, DT, y0, **settings).ys[-1]

    def member_by_member(p, y0, key):
        return jax.vmap(solve, (None, 0, 0))(p, y0[:, None], jax.random.split(key, len(y0)))

    # A matrix g acts on one member's noise, and Milstein would form the Jacobian of the whole batch.
    return member_by_member if workload.noise or solver == "ItoMilstein" else solve


def peers(workload, paths, steps, device, gradient=False, everyone=True):
    """On few paths the compiled step and diffrax trail the scan, and take seconds to compile: `everyone` adds them."""
    everyone = everyone or paths > 100 or not HAS_JAX
    y0 = torch.tensor(workload.y0(paths), device=device)
    found = torch_peers(workload.sde(device), y0, steps, gradient, workload.noise, everyone)
    if HAS_JAX:
        found["jax scan"] = jax_task(scan(workload, steps), workload, paths, device, gradient)
    if HAS_DIFFRAX and everyone and not gradient:  # UnsafeBrownianPath cannot be differentiated in reverse
        found["diffrax"] = jax_task(with_diffrax(workload, steps), workload, paths, device, False)
    return found
