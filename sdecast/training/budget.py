"""How much of a run is left, by steps and by the clock, and the learning rate that follows."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WARM_UP_STEPS = 30
DECAY_SHARE = 0.7


class Budget:
    """Ends at `steps` or after `minutes`, whichever is first. The clock is read anew at each step, so the
    learning rate reaches zero on time even if the machine's speed changes."""

    def __init__(self, minutes: float | None, steps: int | None, clock: Callable[[], float] = time.monotonic):
        self.seconds, self.steps = 60 * (minutes or math.inf), steps or math.inf
        self._clock, self._start = clock, clock()
        self._reserve = 0.0  # seconds kept back for the last validation

    def elapsed(self) -> float:
        return self._clock() - self._start

    def used(self, step: int) -> float:
        """The share that is spent after `step` steps, from 0 to 1."""
        return min(1.0, max(step / self.steps, self.elapsed() / max(self.seconds - self._reserve, self.seconds / 2)))

    def rate(self, step: int) -> float:
        """The factor on the peak learning rate for the step that follows: warm-up, a plateau, then a linear fall."""
        used = self.used(step)
        return min(1.0, max((step + 1) / WARM_UP_STEPS, 10 * used), (1 - used) / DECAY_SHARE)

    def affords_validation(self) -> bool:
        """Whether one more validation would leave time for training and for the last one."""
        return self.elapsed() + 4 * self._reserve < self.seconds

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Time a validation, and keep time back for the last. The fastest counts, so a stall costs only itself."""
        before = self._clock()
        yield
        self._reserve = min(self._reserve or math.inf, 1.25 * (self._clock() - before))
