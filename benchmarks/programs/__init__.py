"""Programs as their users write them, each with its target: how many times as fast as its peers it should run."""

from . import energies, examples, lookups, public, wide
from .program import Program

PROGRAMS = {
    program.build.__name__: program
    for program in [
        Program(examples.latent_sde, 6),
        Program(examples.latent_lorenz, 3),
        Program(examples.sde_gan, 5),
        Program(lookups.score_sampler, 4),
        Program(lookups.score_sampler_with_table, 4),
        Program(lookups.controlled, 4),
        Program(lookups.local_volatility, 5, lookups.local_volatility_in_diffrax),
        Program(energies.langevin_by_autograd, 10, energies.langevin_in_diffrax),
        Program(energies.langevin_by_func, 10, energies.langevin_in_diffrax),
        Program(energies.energy_network, 3),
        Program(wide.gru_cell, 4),
        Program(wide.particles, 4),
        Program(wide.basket, 4),
        Program(wide.general_noise, 2),
        Program(wide.state_of_200, 2),
        Program(wide.state_of_1000, 2),
        Program(wide.residual_512, 1.3),
        Program(public.path_integral_sampler, 2),
        Program(public.stable_neural_sde, 2),
        Program(public.market_model, 2),
    ]
}
