"""From settings to an untrained model of either method."""

import torch

from .blueprint import Blueprint
from .dynamics import Dynamics
from .flow import Flow
from .forecaster import Forecaster

METHODS: dict[str, type[Forecaster]] = {"sde": Dynamics, "flow": Flow}


def build(blueprint: Blueprint) -> Forecaster:
    """The weights follow from the config's seed. torch's own generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(blueprint.config.seed)
        return METHODS[blueprint.config.method](blueprint)
