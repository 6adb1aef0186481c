"""From settings to an untrained model of either method."""

import torch

from ..config.settings import Config
from ..data.layout import Layout
from .dynamics import Dynamics
from .flow import Flow
from .forecaster import Forecaster


def build(layout: Layout, config: Config, interval_hours: float, static_fields: int) -> Forecaster:
    """The weights follow from `config.seed`. torch's own generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return (Flow if config.method == "flow" else Dynamics)(layout, config, interval_hours, static_fields)
