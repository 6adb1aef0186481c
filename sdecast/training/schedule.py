"""The learning rate of a stage, and how its minutes become a number of steps.

The rate warms up, holds, and falls linearly over the last DECAY_SHARE of the steps. While it holds, the number
of steps plays no part. So a stage can time itself first, and still equal a run that was given that number.
"""

import math
from collections.abc import Sequence

DECAY_SHARE = 0.7
PLATEAU = 1 - DECAY_SHARE
TIMED_SHARE = 0.25


def rate(step: int, total: int | None, warm_up: int) -> float:
    """The factor on the peak learning rate at `step`, which counts from 0."""
    return min(1.0, (step + 1) / warm_up, 1.0 if total is None else (total - step) / (DECAY_SHARE * total))


def within(share: float, step: int, total: int | None) -> bool:
    """Whether `step` is in the first `share` of the stage. Any share above 0 takes in all of the plateau."""
    return share > 0 and (total is None or step < max(share, PLATEAU) * total)


def total_steps(step: int, durations: Sequence[float], spent: float, allowed: float) -> int | None:
    """The stage's number of steps, once it has `spent` enough of its `allowed` seconds on `step` steps to tell."""
    if spent < TIMED_SHARE * allowed:
        return None
    least = 1 if step == 1 else math.ceil((step - 1) / PLATEAU) + 1  # The steps so far must lie on the plateau.
    return max(step + int((allowed - spent) / _pace(durations)), step, least)


def shortened(total: int, step: int, durations: Sequence[float], left: float, slack: float) -> int:
    """`total`, or the steps that fit in the seconds `left` if the machine has slowed by more than the `slack`."""
    pace = _pace(durations)
    if len(durations) < 3 or (total - step) * pace <= left + slack:
        return total
    return step + max(0, int(left / pace))


def _pace(durations: Sequence[float]) -> float:
    """The seconds of a step, over the last third of them."""
    recent = durations[max(2 * len(durations) // 3, len(durations) - 1000) :]
    return sum(recent) / len(recent)


def validation_steps(total: int, count: int) -> set[int]:
    """`count` steps that divide the fall of the rate evenly. The last is the stage's end."""
    return {math.ceil(total * (1 - DECAY_SHARE * index / count)) for index in range(count)}
