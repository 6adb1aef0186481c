"""Euler-Maruyama in diffrax, in its fastest setting."""

import diffrax
import jax
import lineax


def euler_task(f, g, y0, steps):
    """A task that returns the states at t = 1, for a diagonal g."""

    @jax.jit
    def solve(y0, key):
        drift = diffrax.ODETerm(lambda t, y, args: f(t, y))
        path = diffrax.UnsafeBrownianPath(y0.shape, key)
        noise = diffrax.ControlTerm(lambda t, y, args: lineax.DiagonalLinearOperator(g(t, y)), path)
        options = {"max_steps": steps + 1, "adjoint": diffrax.ForwardMode()}
        solution = diffrax.diffeqsolve(diffrax.MultiTerm(drift, noise), diffrax.Euler(), 0, 1, 1 / steps, y0, **options)
        return solution.ys[-1]

    key = jax.random.key(0)
    return lambda: [solve(y0, key).block_until_ready()]
