"""The settings of a training run."""

from dataclasses import dataclass, field

from .checks import check_count, check_number, check_seed

DEFAULT_MINUTES = 5.0


@dataclass(frozen=True)
class Network:
    """The shape of a U-Net.

    Args:
        widths: Channels at each level, from the finest to the coarsest.
        blocks: Residual blocks at each level, on the way down and again on the way up.
    """

    widths: tuple[int, ...] = (24, 48, 64)
    blocks: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        check_count("The number of widths", len(self.widths), most=8)
        check_count("blocks", self.blocks, most=16)
        for width in self.widths:
            check_count("A width", width, most=1024)


@dataclass(frozen=True)
class Config:
    """Training settings.

    Args:
        variables: The fields to forecast. By default, all that vary in time and space.
        valid_from: The first time of the validation period. By default, the last tenth before the test period.
        test_from: The first time of the test period, which training never reads. By default, the last tenth.
        minutes: The longest that training may take, validation included. 5 if steps is not given either.
        steps: The most optimiser steps to take. Given without minutes, it makes a run repeatable.
        seed: Seeds the weights, the order of the pairs and the noise.
        device: auto, cpu, cuda, cuda:1, ...
        periodic: Whether a y-x grid wraps on both axes. By default only SQG runs do.
        batch_size: Pairs of states in each step.
        learning_rate: The peak rate for the convolution kernels. Other parameters take 0.3 of it.
        observation_noise: The bridge's standard deviation at the data, over the typical change in one interval.
        steps_per_interval: Euler-Maruyama steps that a forecast takes for each interval of the data.
        drift: The drift's U-Net.
        posterior: The U-Net that corrects the bridge between two states. Only training uses it.
    """

    variables: list[str] | None = None
    valid_from: str | None = None
    test_from: str | None = None
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    periodic: bool | None = None
    batch_size: int = 4
    learning_rate: float = 0.01
    observation_noise: float = 0.1
    steps_per_interval: int = 12
    drift: Network = field(default_factory=Network)
    posterior: Network = field(default_factory=lambda: Network((16, 32, 48)))

    def __post_init__(self) -> None:
        if self.variables is not None:
            names = [self.variables] if isinstance(self.variables, str) else self.variables
            object.__setattr__(self, "variables", [name.strip() for text in names for name in text.split(",")])
        for name in "valid_from", "test_from":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for name in "drift", "posterior":
            if not isinstance(getattr(self, name), Network):
                object.__setattr__(self, name, Network(**getattr(self, name)))
        if self.minutes is not None:
            check_number("minutes", self.minutes, positive=True)
        if self.steps is not None:
            check_count("steps", self.steps)
        check_seed(self.seed)
        check_count("batch_size", self.batch_size, most=65_536)
        check_count("steps_per_interval", self.steps_per_interval, most=10_000)
        check_number("learning_rate", self.learning_rate, positive=True)
        check_number("observation_noise", self.observation_noise, positive=True)
