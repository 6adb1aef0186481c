"""One step of training: the gradient over all processes, and the update."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..config.stepping import EVALUATIONS, Stepping
from ..nets.forecaster import Forecaster
from ..storage import ranks
from .losses import Batch
from .period import Sample
from .stages import Stage

RETRIES = 3
FORGETFUL = 0.125  # the share of windows that have no past, and of those that have a part of it


def training_stepping(dynamics: Forecaster) -> Stepping:
    """The stepping that training and validation use: the one configured, or else one that is accurate."""
    config, method = dynamics.blueprint.config, dynamics.schemes[-1]
    if config.steps_per_interval is not None:
        return Stepping(config.scheme or method, dynamics.interval_hours / config.steps_per_interval)
    evaluations = int(dynamics.accurate_steps) * EVALUATIONS["rk4"]
    return Stepping(method, dynamics.interval_hours / (evaluations // EVALUATIONS[method]))


def batch_of(dynamics: Forecaster, sample: Sample, seeds: list[int], weights: Tensor) -> Batch:
    """The sample on the model's device.

    A window's seed decides whether it is seen in the mirror, how much of its past is known, and its subset.
    """
    states, context = dynamics.started(sample.fields, sample.times, sample.given, past=sample.past)
    context = replace(context, flipped=torch.tensor([seed % 2 == 1 for seed in seeds], device=dynamics.device))
    chances = [np.random.default_rng(seed) for seed in seeds]
    if context.known is not None:
        lags = context.known.shape[1]
        kept = context.known.new_tensor([_remembered(chance, lags) for chance in chances])
        context = replace(context, known=context.known * (torch.arange(lags, device=kept.device) < kept[:, None]))
    if dynamics.blueprint.config.subsets:
        options = dynamics.blueprint.hidden_channels()
        hidden = weights.new_tensor(np.stack([chance.choice(options) for chance in chances]))
        context = replace(context, hidden=hidden)
        weights = weights * ((1 - hidden) / (1 - hidden).mean(1, keepdim=True))[..., None, None]
    generators = [torch.Generator(dynamics.device).manual_seed(seed) for seed in seeds]
    return Batch(states, context, seeds, weights, generators)


def _remembered(chance: np.random.Generator, lags: int) -> int:
    """How many earlier states a window keeps. Some keep few or none, since a forecast may be given no more."""
    return int(chance.choice([lags, 0, int(chance.integers(lags))], p=[1 - 2 * FORGETFUL, FORGETFUL, FORGETFUL]))


def find_gradient(dynamics: Forecaster, stage: Stage, batch: Batch | None, step: int) -> float:
    """Give each parameter its gradient, and return the loss. `batch` is this process's share, which may be none."""
    trouble = f"{stage.name} diverged at step {step + 1}. Lower learning_rate."
    adapts = stage.solves and dynamics.blueprint.config.steps_per_interval is None
    for _ in range(1 + (RETRIES if adapts else 0)):
        try:
            loss, gradients = _backward(dynamics, stage, batch)
        except FloatingPointError as error:
            raise FloatingPointError(f"{trouble} {error}") from error
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if math.isfinite(loss + norm):
            # Chaos gives a solve's gradients a heavy tail. Matching's are left alone: their rare large values, from
            # the ends of a bridge, are what holds the diffusion down.
            if stage.solves:
                torch._foreach_div_(gradients, norm + 1e-12)
            return loss
        dynamics.accurate_steps += 1 + dynamics.accurate_steps // 4  # This weather may be faster than the typical.
    raise FloatingPointError(f"{trouble} The loss or its gradient is not finite.")


def _backward(dynamics: Forecaster, stage: Stage, batch: Batch | None) -> tuple[float, list[Tensor]]:
    dynamics.zero_grad()
    loss = torch.zeros((), device=dynamics.device)
    if batch is not None:
        loss = stage.loss(dynamics, batch, training_stepping(dynamics)).sum() / stage.batch
        loss.backward()
    gradients = []
    for parameter in dynamics.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    loss = loss.detach()
    ranks.add_up([loss, *gradients])
    return loss.item(), gradients
