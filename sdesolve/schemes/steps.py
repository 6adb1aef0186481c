"""The step functions. Each is the definition, the torch tier, and the source of both fused tiers.

A step takes the equation, the `Step` and the state, and returns the new state: y, and whatever else it carries.
"""

from __future__ import annotations

from .equation import Equation, Step, Value

State = tuple[Value, ...]


def euler(sde: Equation, s: Step, y: Value) -> State:
    """Euler-Maruyama. One evaluation a step, for any Ito SDE."""
    f, noise = sde.f_and_g_prod(s.t, y, s.dW)
    return (y + f * s.dt + noise,)


def milstein(sde: Equation, s: Step, y: Value) -> State:
    """Euler-Maruyama plus the derivative of g along itself, which gains half an order."""
    if sde.additive:
        return euler(sde, s, y)
    f = sde.f(s.t, y)
    if not sde.grad_free:
        g, g_dg = sde.call("g_dg", s.t, y)
    elif sde.ito:
        g = sde.g(s.t, y)
        g_dg = (sde.g(s.t, y + f * s.dt + g * s.sqrt_dt) - g) / s.sqrt_dt
    else:  # dW^2 has a mean here, so the bias of a one-sided difference would cost half an order
        g = sde.g(s.t, y)
        g_dg = (sde.g(s.t, y + g * s.sqrt_dt) - sde.g(s.t, y - g * s.sqrt_dt)) / (s.sqrt_dt * 2)
    square = s.dW * s.dW - s.dt if sde.ito else s.dW * s.dW
    return (y + f * s.dt + g * s.dW + g_dg * square * 0.5,)


def srk(sde: Equation, s: Step, y: Value) -> State:
    """Roessler's (2010) stochastic Runge-Kutta schemes SRA1, for additive noise, and SRID2. For accurate paths."""
    mean_W = s.dW * 0.5 + s.H  # the time average of W over the step
    if sde.additive:
        f1, g1 = sde.f(s.t, y), sde.g(s.t1, y)
        f2 = sde.f(s.at(0.75), y + f1 * (s.dt * 0.75) + sde.prod(g1, mean_W) * 1.5)
        noise = sde.prod(g1, s.dW - mean_W) + sde.prod(sde.g(s.t, y), mean_W)
        return (y + (f1 + f2 * 2) * (s.dt / 3) + noise,)
    f1, g1 = sde.f_and_g(s.t, y)
    f2 = sde.f(s.t1, y + f1 * s.dt)
    g2 = sde.g(s.at(0.25), y + f1 * (s.dt * 0.25) - g1 * (s.sqrt_dt * 0.5))
    f3 = sde.f(s.at(0.5), y + (f1 + f2) * (s.dt * 0.25) + (g1 + g2 * 0.5) * mean_W)
    g3 = sde.g(s.t1, y + f1 * s.dt + g1 * s.sqrt_dt)
    g4 = sde.g(s.at(0.25), y + f3 * (s.dt * 0.25) + (g1 * 2 - g2 + g3 * 0.5) * s.sqrt_dt)
    z = s.normals[0]
    double, triple = (z * z - 1) * (s.sqrt_dt / 2), (z * z - 3) * z * (s.sqrt_dt / 6)  # I_11 / sqrt(dt), I_111 / dt
    d2, d3 = g2 - g1, g3 - g1  # the weights of each order sum to zero, so differences lose less to rounding
    noise = g1 * s.dW + (d2 * 2 + d3) * (s.dW - mean_W) * (2 / 3) + (d3 - d2 * 4) * double * (1 / 3)
    noise = noise + (g4 - g1 + d2 * (5 / 3) - d3 * (2 / 3)) * triple
    return (y + (f1 + f2 + f3 * 4) * (s.dt / 6) + noise,)


def _midpoint(sde: Equation, s: Step, y: Value) -> tuple[Value, Value]:
    f, noise = sde.f_and_g_prod(s.t, y, s.dW)
    middle = y + (f * s.dt + noise) * 0.5
    f, noise = sde.f_and_g_prod(s.at(0.5), middle, s.dW)
    return middle, y + f * s.dt + noise


def midpoint(sde: Equation, s: Step, y: Value) -> State:
    """The explicit midpoint rule. Two evaluations a step, for any Stratonovich SDE."""
    return (_midpoint(sde, s, y)[1],)


def log_ode(sde: Equation, s: Step, y: Value) -> State:
    """The midpoint rule plus the Levy area's term, which lowers the error for noise that does not commute."""
    middle, y1 = _midpoint(sde, s, y)
    if len(s.normals) < 3:
        return (y1,)
    area = s.normals[2] if sde.area_given else sde.call("area", s.dt, y, s.dW, s.H, s.normals[2])[0]
    return (y1 + sde.call("bracket", s.at(0.5), middle, area)[0],)


def heun(sde: Equation, s: Step, y: Value) -> State:
    """The explicit trapezoidal rule."""
    f0, noise0 = sde.f_and_g_prod(s.t, y, s.dW)
    f1, noise1 = sde.f_and_g_prod(s.t1, y + f0 * s.dt + noise0, s.dW)
    return (y + ((f0 + f1) * s.dt + noise0 + noise1) * 0.5,)


def euler_heun(sde: Equation, s: Step, y: Value) -> State:
    """Euler's rule for the drift and Heun's for the noise: for a Stratonovich SDE whose drift is costly."""
    f, noise0 = sde.f_and_g_prod(s.t, y, s.dW)
    noise1 = sde.g_prod(s.t1, y + noise0, s.dW)
    return (y + f * s.dt + (noise0 + noise1) * 0.5,)


def reversible_heun(sde: Equation, s: Step, y: Value, f0: Value, g0: Value, z: Value) -> State:
    """Kidger, Foster, Li and Lyons (2021). One evaluation a step, but unstable over long, strongly damped solves."""
    noise0 = sde.prod(g0, s.dW)
    z = y * 2 - z + f0 * s.dt + noise0
    f1, g1 = sde.f_and_g(s.t1, z)
    return y + ((f0 + f1) * s.dt + noise0 + sde.prod(g1, s.dW)) * 0.5, f1, g1, z


def shark(sde: Equation, s: Step, y: Value) -> State:
    """ShARK (Foster, dos Reis and Strange, 2024): srk's order for additive noise, usually with a smaller error."""
    g0, g1 = sde.g(s.t, y), sde.g(s.t1, y)
    shift = sde.prod(g0, s.H)
    noise = sde.prod(g0, s.dW * 0.5) + shift + sde.prod(g1, s.dW * 0.5 - s.H)
    f1 = sde.f(s.t, y + shift)
    f2 = sde.f(s.at(5 / 6), y + shift + (f1 * s.dt + noise) * (5 / 6))
    return (y + (f1 * 0.4 + f2 * 0.6) * s.dt + noise,)


def rk4(sde: Equation, s: Step, y: Value) -> State:
    """Classical Runge-Kutta, with additive noise spread evenly over the step. For long steps on advected fields."""
    noise = sde.g_prod(s.at(0.5), y, s.dW)
    f1 = sde.f(s.t, y)
    f2 = sde.f(s.at(0.5), y + (f1 * s.dt + noise) * 0.5)
    f3 = sde.f(s.at(0.5), y + (f2 * s.dt + noise) * 0.5)
    f4 = sde.f(s.t1, y + f3 * s.dt + noise)
    return (y + (f1 + (f2 + f3) * 2 + f4) * (s.dt / 6) + noise,)
