"""The settings of a training run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .checks import check_choice, check_count, check_number, check_seed
from .stepping import EVALUATIONS

DEFAULT_MINUTES = 10.0

CHOICES: dict[str, tuple[Any, ...]] = {
    "method": ("sde", "flow"),
    "noise": (None, "scalar", "cell", "field", "state"),
    "optimiser": ("matrix", "adamw"),
    "envelope": (None, True, False),
    "pretrained": (None, True, False),
    "precision": ("auto", "float32"),
    "scheme": (None, *EVALUATIONS),
}

UNRECORDED: dict[str, Any] = {"memory": 0, "envelope": False, "spectral_weight": 0.0, "pretrained": False}
"""What a stored run had, if its record lacks the setting, as those of version 0.1 do."""


@dataclass(frozen=True)
class Network:
    """The shape of a U-Net.

    Args:
        widths: Channels at each level, from the finest to the coarsest.
        blocks: Residual blocks at each level on the way down.
        kind: gated (small and quick), paper (the published design) or none. By default, chosen from the grid.
    """

    widths: tuple[int, ...] = (16, 32)
    blocks: int = 1
    kind: str | None = None

    def __post_init__(self) -> None:
        check_choice("A network's kind", self.kind, (None, "gated", "paper", "none"))
        object.__setattr__(self, "widths", tuple(self.widths))
        check_count("The number of widths", len(self.widths), most=8)
        check_count("blocks", self.blocks, most=16)
        for width in self.widths:
            check_count("A width", width, most=1024)


@dataclass(frozen=True)
class Config:
    """Training settings. Those left as None are chosen from the data, and a model stores the choices.

    Args:
        variables: The fields to forecast. By default, all that vary in time and space, apart from the forcing.
        forcing: Fields that the model reads at every lead, and never forecasts.
        boundary: How many rows and columns at each edge of a region follow given data, and are not forecast.
        bounds: Ranges such as siconc=0,100 or tp=0,inf, in place of those found from the metadata and the data.
        valid_from: The first time of the validation period. By default, the last tenth before the test period.
        test_from: The first time of the test period, which training never reads. By default, the last tenth.
        minutes: The time for the whole run, from reading the data to calibration. 10 if steps is not given either.
        steps: The optimiser steps to take in place of minutes: a total, or a list with a count for each stage.
        seed: Seeds the weights, the order of the data and the noise.
        device: auto, cpu, cuda, cuda:1, ...
        periodic: Whether a y-x grid wraps on both axes. By default only SQG runs do.
        method: sde, or flow for the baseline: autoregressive flow matching at the data's interval.
        transport: Give the drift a term for advection by a learned flow.
        pairs: Its stream functions, unless both axes wrap. By default four for each channel, and at most 32.
        drift: The U-Net that adds to the transport term, or is the whole drift.
        mirror: On a globe, let the drift's U-Net learn each hemisphere from the other too.
        memory: How many earlier states a forecast may use. By default 4 on a globe, and else 0.
        envelope: Keep the energy at each scale, and global means, within the range of the data. By default, unless
            both axes wrap or the model is driven.
        pretrained: Start from the packaged model globe, if no other is given. By default, where it suits the data.
        subsets: For a model that others will start from: groups of variables, such as z500,t850. Each sample shows
            one of them, or all the variables.
        posterior: The U-Net that corrects the bridge between two states. With kind none the bridge is linear.
        terms: The length of the bridge's polynomials in time.
        observation_noise: The bridge's standard deviation at the data, over the typical change in one interval.
        noise: What the diffusion depends on: scalar (the variable), cell (and the cell), field (position, static
            fields and time), or state (those and the state). By default scalar if both axes wrap, and else field.
        correlated: Learn the noise's spectrum in space. If not, it is white.
        hold_noise: The part of SDE Matching for which the diffusion keeps its small starting value. Left free, it
            grows to explain whatever the drift has yet to learn, and then hides that from the drift.
        deterministic: Forecast without noise.
        matching_share: The part of the time spent on SDE Matching. The rest trains on CRPS through the solver.
        spectral_weight: The weight, beside the CRPS, of the members' error in log power. By default, 0.1 on a globe.
        horizon: The number of intervals that validation, and the last stage of CRPS training, forecast.
        validation_starts: The forecasts in one validation. By default 12, or fewer if the minutes are short.
        calibrate: End by fitting the noise to the validation period's errors.
        scheme: euler, shark or rk4. By default, training ends by finding the cheapest that is accurate.
        steps_per_interval: The solver's steps for each interval of the data. By default, found likewise.
        batch_size: Pairs of states in a matching step, and members in a CRPS step, over all processes.
        optimiser: matrix (Muon for convolutions and SOAP for dense layers) or adamw.
        learning_rate: The peak rate.
        warm_up: The steps over which the rate rises at the start of each stage.
        precision: auto uses bfloat16 inside U-Nets where the hardware has it and the scores hold. Or float32.
    """

    variables: list[str] | None = None
    valid_from: str | None = None
    test_from: str | None = None
    minutes: float | None = None
    steps: int | list[int] | None = None
    seed: int = 0
    device: str = "auto"
    periodic: bool | None = None
    method: str = "sde"
    transport: bool = True
    drift: Network = field(default_factory=Network)
    mirror: bool = True
    posterior: Network = field(default_factory=lambda: Network((16, 32, 48)))
    terms: int = 3
    observation_noise: float = 0.1
    noise: str | None = None
    correlated: bool = True
    hold_noise: float = 0.0
    deterministic: bool = False
    matching_share: float | None = None
    horizon: int = 4
    calibrate: bool = True
    scheme: str | None = None
    steps_per_interval: int | None = None
    batch_size: int = 4
    optimiser: str = "matrix"
    learning_rate: float = 0.01
    warm_up: int = 30
    precision: str = "auto"
    forcing: list[str] | None = None
    boundary: int = 0
    bounds: dict[str, list[float | None]] | None = None
    validation_starts: int | None = None
    pairs: int | None = None
    memory: int | None = None
    envelope: bool | None = None
    spectral_weight: float | None = None
    subsets: list[str] | None = None
    pretrained: bool | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Config":
        return cls(**(UNRECORDED | record))

    def __post_init__(self) -> None:
        for name in "variables", "forcing":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _names(getattr(self, name)) or None)
        if self.subsets is not None:
            groups = [self.subsets] if isinstance(self.subsets, str) else self.subsets
            object.__setattr__(self, "subsets", [",".join(_names(group)) for group in groups] or None)
        if self.bounds is not None:
            object.__setattr__(self, "bounds", _ranges(self.bounds))
        for name in "valid_from", "test_from":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for name in "drift", "posterior":
            if not isinstance(getattr(self, name), Network):
                object.__setattr__(self, name, Network(**getattr(self, name)))
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        self._check_numbers()
        if self.drift.kind == "none" and (self.method == "flow" or not self.transport):
            raise ValueError("drift.kind is none, which leaves nothing to learn without an SDE's transport term.")
        if self.noise == "state" and self.scheme not in (None, "euler"):
            raise ValueError(f"scheme is {self.scheme!r}, but noise that depends on the state needs euler.")

    def _check_numbers(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise ValueError("Both minutes and steps are given. Give one of them.")
        if self.minutes is not None:
            check_number("minutes", self.minutes, positive=True)
        if isinstance(self.steps, list | tuple):
            object.__setattr__(self, "steps", list(self.steps))
            for count in self.steps:
                check_count("A stage's steps", count, least=0)
            check_count("The sum of steps", sum(self.steps))
        elif self.steps is not None:
            check_count("steps", self.steps)
        if self.matching_share is not None:
            check_number("matching_share", self.matching_share, most=1)
        if self.steps_per_interval is not None:
            check_count("steps_per_interval", self.steps_per_interval, most=10_000)
        check_number("hold_noise", self.hold_noise, most=1)
        if self.validation_starts is not None:
            check_count("validation_starts", self.validation_starts, most=10_000)
        if self.pairs is not None:
            check_count("pairs", self.pairs, most=1024)
        if self.memory is not None:
            check_count("memory", self.memory, least=0, most=64)
        if self.spectral_weight is not None:
            check_number("spectral_weight", self.spectral_weight)
        check_count("boundary", self.boundary, least=0)
        check_seed(self.seed)
        for name, most in {"batch_size": 65_536, "terms": 32, "horizon": 100, "warm_up": 10**6}.items():
            check_count(name, getattr(self, name), most=most)
        check_number("learning_rate", self.learning_rate, positive=True)
        check_number("observation_noise", self.observation_noise, positive=True)


def _names(given: str | Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    return [name.strip() for text in texts for name in text.split(",")]


def _ranges(given: Any) -> dict[str, list[float | None]]:
    """Each variable's [low, high], with None at an open end, from a mapping or from texts such as siconc=0,100."""
    if isinstance(given, Mapping):
        entries = list(given.items())
    else:
        texts = [given] if isinstance(given, str) else given
        entries = [(name, ends.split(",")) for name, _, ends in (str(text).rpartition("=") for text in texts)]
    ranges = {}
    for name, ends in entries:
        try:
            low, high = (None if end is None or not str(end).strip() else float(end) for end in ends)
            low, high = -math.inf if low is None else low, math.inf if high is None else high
            if not name or not low < high:
                raise ValueError
        except (TypeError, ValueError):
            raise ValueError(
                f"bounds is {given!r}, but must give variables a low and a higher end, as in siconc=0,100 or tp=0,inf."
            ) from None
        ranges[name.strip()] = [end if math.isfinite(end) else None for end in (low, high)]
    return ranges
