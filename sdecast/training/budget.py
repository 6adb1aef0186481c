"""The minutes of a run, and how they are shared between steps, validations and what follows training."""

import math
import time
from collections.abc import Sequence

from ..storage import ranks

LEAST_SLACK, SLACK_SHARE = 5.0, 0.05  # The time by which a run may end late, in seconds and as a share.
OVERHEAD_SHARE = 0.4  # of the time, beyond which validations are made smaller


class Budget:
    """The clock of a run that began at `started`, by time.monotonic(). With no `minutes`, time never runs out.

    Attributes:
        finishing: The work that follows training, counted in validations. Time is kept back for it.
        validation_seconds: What the last validation took.
    """

    def __init__(self, minutes: float | None, started: float):
        self.timed, self.origin = minutes is not None, started
        self.seconds = math.inf if minutes is None else 60 * minutes
        self.slack = max(LEAST_SLACK, SLACK_SHARE * self.seconds)
        self.finishing = self.validation_seconds = 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def resume_at(self, seconds: float) -> None:
        self.origin = time.monotonic() - seconds

    def is_spent(self, validations: float = 1) -> bool:
        """Whether so many more validations would make the run late. All processes get the first one's answer."""
        if not self.timed:
            return False
        return ranks.gathered(self.elapsed() + validations * self.validation_seconds > self.seconds + self.slack)[0]

    def allowance(self, began: float, shares: Sequence[float], validations: int) -> float:
        """The seconds for the steps of a stage that `began` then: its part of the `shares` left, less validations."""
        left = self.seconds - began
        left = max(left - self.finishing * self.validation_seconds, left / 2)
        seconds = left * shares[0] / sum(shares)
        return max(seconds - validations * self.validation_seconds, seconds / 2)

    def choose(self, overheads: dict[int, float], growth: float, least_training: float) -> int:
        """The most validation starts whose overhead in seconds, after its `growth`, leaves time to train.

        If not even the fewest fit, refuse.
        """
        fewest, left = min(overheads), max(0.0, self.seconds - self.elapsed())
        needed = overheads[fewest] + least_training
        if needed > self.seconds + self.slack:  # Time that is already spent, as on a first compile, is no reason.
            raise ValueError(
                f"This job cannot fit in {self.seconds / 60:g} min. A few steps, validation and calibration take about "
                f"{math.ceil((self.elapsed() + needed) / 60)} min here, and learning takes many times that. "
                "Give more minutes or a number of steps, or coarsen the data with `sdecast prepare`."
            )
        most = max(OVERHEAD_SHARE * left, self.slack)
        affordable = [starts for starts, cost in overheads.items() if growth * cost <= most]
        return max(affordable, default=fewest)
