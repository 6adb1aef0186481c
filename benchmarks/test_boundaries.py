"""Reflection, a barrier and Merton's jumps, beside the loops that users write for them. Each takes 1,000 steps."""

import math

import pytest
import torch

import sdesolve

from .agreement import assert_same_law
from .peers import HAS_DIFFRAX, HAS_JAX
from .workloads import DT

STEPS = 1000
DRIFT, VOLATILITY, BARRIER = 0.03, 0.25, 1.3
JUMP_RATE, JUMP_MEAN, JUMP_SPREAD = 2.0, -0.1, 0.15


def solved(name, y0, steps):
    """The final states, and with a barrier the times of stopping beside them."""
    options = {"dt": DT, "method": "euler"}
    ts = [0, steps * DT]
    if name == "reflection":
        sde = sdesolve.SDE(lambda t, y: -y, lambda t, y: 1.0, after_step=lambda t, y: y.abs())
        return lambda: sdesolve.sdeint(sde, y0, ts, **options)[-1]
    sde = sdesolve.SDE(lambda t, y: DRIFT * y, lambda t, y: VOLATILITY * y)
    if name == "merton":
        sde.jumps = sdesolve.Jumps(lambda t, y: JUMP_RATE, lambda t, y, z: y * torch.expm1(JUMP_MEAN + JUMP_SPREAD * z))
        return lambda: sdesolve.sdeint(sde, y0, ts, **options)[-1]

    def with_barrier():
        ys, when = sdesolve.sdeint(sde, y0, ts, stop=lambda t, y: BARRIER - y, **options)
        return torch.stack([ys[-1], when.clamp(max=ts[1])], 1)

    return with_barrier


def step(name, xp, y, lived, draws):
    """One step in torch or JAX. `draws` gives normal, uniform and Poisson numbers like y."""
    dW = draws.normal() * DT**0.5
    if name == "reflection":
        return xp.abs(y - y * DT + dW), lived
    following = y + DRIFT * y * DT + VOLATILITY * y * dW
    if name == "merton":
        count = draws.poisson(JUMP_RATE * DT)
        return following * xp.exp(count * JUMP_MEAN + xp.sqrt(count) * JUMP_SPREAD * draws.normal()), lived
    running = y < BARRIER
    chance = xp.exp(-2 * (BARRIER - y) * (BARRIER - following) / ((VOLATILITY * y) ** 2 * DT))
    goes_on = running & (draws.uniform() > chance)
    return xp.where(goes_on, following, BARRIER), lived + running * DT


class TorchDraws:
    def __init__(self, like):
        self.like = like

    def normal(self):
        return torch.randn_like(self.like)

    def uniform(self):
        return torch.rand_like(self.like)

    def poisson(self, mean):
        return torch.poisson(torch.full_like(self.like, mean))


def torch_loop(name, y0, steps):
    def run():
        y, lived, draws = y0, torch.zeros_like(y0), TorchDraws(y0)
        for _ in range(steps):
            y, lived = step(name, torch, y, lived, draws)
        return torch.stack([y, lived], 1) if name == "barrier" else y

    return run


def jax_scan(name, y0, steps):
    import jax
    import jax.numpy as jnp

    class Draws:
        def __init__(self, keys):
            self.keys = iter(keys)

        def normal(self):
            return jax.random.normal(next(self.keys), y0.shape)

        def uniform(self):
            return jax.random.uniform(next(self.keys), y0.shape)

        def poisson(self, mean):
            return jax.random.poisson(next(self.keys), mean, y0.shape).astype(jnp.float32)

    @jax.jit
    def solve(y, key):
        def advance(carried, keys):
            return step(name, jnp, *carried, Draws([keys[0], keys[1], keys[2]])), None

        y, lived = jax.lax.scan(advance, (y, jnp.zeros_like(y)), jax.random.split(key, (steps, 3)))[0]
        return jnp.stack([y, lived], 1) if name == "barrier" else y

    arguments = jax.device_put((y0.cpu().numpy(), jax.random.key(0)), jax.devices(y0.device.type)[0])
    return lambda: solve(*arguments).block_until_ready()


@pytest.mark.parametrize("paths", [1000, 100_000])
@pytest.mark.parametrize("name", ["reflection", "barrier", "merton"])
def test_boundary(race, device, name, paths):
    y0 = torch.full((paths,), 1.0, device=device)
    peers = {"torch loop": torch_loop(name, y0, STEPS)}
    if HAS_JAX:
        peers["jax scan"] = jax_scan(name, y0, STEPS)
    race(solved(name, y0, STEPS), peers, 5, agree=assert_same_law)


@pytest.mark.skipif(not HAS_DIFFRAX, reason="needs diffrax")
@pytest.mark.parametrize("paths", [1000, 100_000])
def test_barrier_beside_an_event(race, paths):
    """diffrax looks only at the steps. Its barrier is moved in by 0.5826 sigma sqrt(dt), to make up for that."""
    import diffrax
    import jax
    import jax.numpy as jnp

    inner = BARRIER * math.exp(-0.5826 * VOLATILITY * DT**0.5)

    def solve(y0, key):
        noise = diffrax.ControlTerm(lambda t, y, args: VOLATILITY * y, diffrax.UnsafeBrownianPath((), key))
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, args: DRIFT * y), noise)
        event = diffrax.Event(lambda t, y, args, **_: y >= inner)
        options = {"event": event, "max_steps": STEPS + 1, "adjoint": diffrax.ForwardMode()}
        solution = diffrax.diffeqsolve(terms, diffrax.Euler(), 0, STEPS * DT, DT, y0, **options)
        return jnp.stack([jnp.where(solution.ys[-1] >= inner, BARRIER, solution.ys[-1]), solution.ts[-1]])

    task = jax.jit(jax.vmap(solve))
    arguments = jax.device_put((jnp.ones(paths), jax.random.split(jax.random.key(0), paths)), jax.devices("cpu")[0])
    peers = {"diffrax": lambda: task(*arguments).block_until_ready()}
    race(solved("barrier", torch.ones(paths), STEPS), peers, 5, agree=assert_same_law)


@pytest.mark.parametrize(("cells", "members"), [(32, 1000), (512, 64)])
def test_heat_equation(race, device, cells, members):
    """skrock, which finds its own stages, at 100 times the longest step at which Euler-Maruyama is stable."""
    sde = sdesolve.SDE(lambda t, u: u.roll(1, 1) - 2 * u + u.roll(-1, 1), lambda t, u: 1.0, additive=True)
    u0 = torch.zeros(members, cells, device=device)

    def task(method, dt):
        return lambda: sdesolve.sdeint(sde, u0, [0, 3200], dt=dt, method=method)[-1].mean(1)

    race(task("skrock", 50), {"method=euler": task("euler", 0.5)}, 5, agree=assert_same_law)
