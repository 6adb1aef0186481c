"""The rest of the library, beside torchsde and diffrax where they have the same feature."""

import dataclasses

import numpy as np
import pytest
import torch

import sdesolve

from .agreement import assert_same_law
from .peers import HAS_DIFFRAX, agreement, jax_task, torch_task, with_diffrax
from .workloads import DT, LORENZ, MLP, layers, sigmoid

torchsde = pytest.importorskip("torchsde")

SIZES = pytest.mark.parametrize("paths", [64, 8192])
STEPS = 256
ADDITIVE = dataclasses.replace(
    LORENZ,
    g=lambda xp, p, t, y: xp.broadcast_to(p["g"], (len(y), 3, 3)),
    parameters={"g": np.eye(3, dtype="f")},
    noise=3,
)
GENERAL = dataclasses.replace(ADDITIVE, g=lambda xp, p, t, y: 0.1 * y[:, None, :] * (p["g"] + 0.1))
# torchsde's adjoint assumes that g_i depends on y_i alone. With the MLP's own g, its gradient is a fifth out.
ELEMENTWISE = dataclasses.replace(MLP, g=lambda xp, p, t, y: sigmoid(xp, y), parameters=layers("f", 16, 64, 64, 16))

# method: (workload, calculus, noise type, whether torchsde has it, diffrax's solver)
SCHEMES = {
    "milstein": (LORENZ, "ito", "diagonal", True, "ItoMilstein"),
    "srk": (LORENZ, "ito", "diagonal", True, None),
    "srk-additive": (ADDITIVE, "ito", "additive", True, "SRA1"),
    "midpoint": (LORENZ, "stratonovich", "diagonal", True, "Midpoint"),
    "heun": (LORENZ, "stratonovich", "diagonal", True, "Heun"),
    "euler_heun": (LORENZ, "stratonovich", "diagonal", True, "EulerHeun"),
    "reversible_heun": (LORENZ, "stratonovich", "diagonal", True, "ReversibleHeun"),
    "log_ode": (GENERAL, "stratonovich", "general", True, None),
    "shark": (ADDITIVE, "ito", "additive", False, "ShARK"),
    "rk4": (ADDITIVE, "ito", "additive", False, "Bosh3"),  # the nearest that diffrax has, with one stage fewer
}


def both(workload, paths, device, call, gradient=False, steps=STEPS, **kinds):
    """Our task and torchsde's, from `call(library, sde, y0, ts)`."""
    sde, y0 = workload.sde(device, **kinds), torch.tensor(workload.y0(paths), device=device)
    sde.h, ts = lambda t, y: -y, torch.tensor([0, steps * DT], device=device)
    tasks = [torch_task(lambda x=x: call(x, sde, y0, ts)[-1], sde, gradient) for x in (sdesolve, torchsde)]
    return tasks[0], {"torchsde": tasks[1]}


@SIZES
@pytest.mark.parametrize("name", SCHEMES)
def test_scheme(race, device, name, paths):
    workload, calculus, noise_type, in_torchsde, solver = SCHEMES[name]
    options = {"method": name.split("-")[0], "dt": DT}
    ours, peers = both(
        workload, paths, device, lambda x, *args: x.sdeint(*args, **options), sde_type=calculus, noise_type=noise_type
    )
    peers = peers if in_torchsde else {}
    if solver and HAS_DIFFRAX:
        solve = with_diffrax(workload, STEPS, solver, area=solver in ("SRA1", "ShARK"))
        peers["diffrax"] = jax_task(solve, workload, paths, device, False)
    if not peers:
        pytest.skip("no peer")
    race(ours, peers, 2, agree=assert_same_law)


@pytest.mark.parametrize("paths", [64, 1024])
def test_adjoint(race, device, paths):
    ours, peers = both(
        ELEMENTWISE,
        paths,
        device,
        lambda x, *args: x.sdeint_adjoint(*args, method="euler", adjoint_method="euler", dt=DT),
        True,
    )
    if HAS_DIFFRAX:
        import diffrax

        solve = with_diffrax(ELEMENTWISE, STEPS, tree=True, adjoint=diffrax.RecursiveCheckpointAdjoint())
        peers["diffrax"] = jax_task(solve, ELEMENTWISE, paths, device, True)
    race(ours, peers, 2, agree=agreement(paths, gradient=True))


@pytest.mark.parametrize("paths", [64, 4096])
def test_logqp(race, device, paths):
    ours, peers = both(MLP, paths, device, lambda x, *args: x.sdeint(*args, method="euler", dt=DT, logqp=True))
    race(ours, peers, 2, agree=lambda found, expected: assert_same_law(found[-1], expected[-1]))


@pytest.mark.parametrize("paths", [64, 4096])
def test_adaptive(race, device, paths):
    """The peers hold the batch's mean error to the tolerance, and we hold every member's."""
    options = {"method": "heun", "dt": DT, "adaptive": True, "rtol": 1e-4, "atol": 1e-4}
    ours, peers = both(LORENZ, paths, device, lambda x, *args: x.sdeint(*args, **options), sde_type="stratonovich")
    if HAS_DIFFRAX:
        import diffrax

        controller = diffrax.PIDController(1e-4, 1e-4, pcoeff=0.1, icoeff=0.3, dtmin=1e-5)
        solver = diffrax.HalfSolver(diffrax.Heun())
        settings = {"stepsize_controller": controller, "adjoint": diffrax.RecursiveCheckpointAdjoint()}
        solve = with_diffrax(LORENZ, STEPS, solver, tree=5e-6, max_steps=2**16, **settings)
        peers["diffrax"] = jax_task(solve, LORENZ, paths, device, False)
    race(ours, peers, 2, agree=assert_same_law)


@pytest.mark.parametrize("paths", [64, 16384])
def test_solve_on_a_tree(race, device, paths):
    """Our tree and diffrax's resolve half a step. torchsde's overflows its stack there, so it keeps its default."""

    def call(library, sde, y0, ts):
        tree = library.BrownianTree(ts[0], torch.zeros_like(y0), ts[1], tol=DT / 2 if library is sdesolve else 1e-6)
        return library.sdeint(sde, y0, ts, tree, "euler", DT)

    ours, peers = both(LORENZ, paths, device, call, steps=1000)
    if HAS_DIFFRAX:
        peers["diffrax"] = jax_task(with_diffrax(LORENZ, 1000, tree=True), LORENZ, paths, device, False)
    race(ours, peers, 10, agree=assert_same_law)


@pytest.mark.parametrize("shape", [(64, 3), (4, 4, 64, 64)], ids=str)
def test_tree_queries(race, device, shape):
    """A diffusion sampler's 30 steps, one call each, on a new tree."""
    sigmas = np.geomspace(14.6, 0.03, 31).tolist()
    steps = list(zip(sigmas[1:], sigmas, strict=False))

    def queries(library):
        tree = library.BrownianTree(0.0, torch.zeros(shape, device=device), 15.0, entropy=1)
        return [tree(*step) for step in steps]

    peers = {"torchsde": lambda: queries(torchsde)}
    if HAS_DIFFRAX:
        import diffrax
        import jax

        tree = diffrax.VirtualBrownianTree(0.0, 15.0, 1e-6, shape, jax.random.key(0))
        evaluate = jax.jit(lambda a, b: tree.evaluate(a, b))
        peers["diffrax"] = lambda: jax.block_until_ready([evaluate(*step) for step in steps])
    race(lambda: queries(sdesolve), peers, 10, agree=lambda a, b: assert_same_law(a[0].ravel(), b[0].ravel()))
