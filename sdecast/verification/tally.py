"""Running sums by name. They are all that scoring keeps, so neither order nor sharding can change a result."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from ..storage import ranks


@dataclass
class Tally:
    sums: dict[Hashable, np.ndarray] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)

    def add(self, key: Hashable, value: np.ndarray, count: int = 1) -> None:
        self.sums[key] = self.sums[key] + value if key in self.sums else np.array(value)
        self.counts[key] += count

    def mean(self, key: Hashable) -> np.ndarray:
        return self.sums[key] / self.counts[key]

    def __contains__(self, key: Hashable) -> bool:
        return key in self.sums


def tally_on_all_ranks(work: Callable[[Tally], None]) -> Tally:
    """The sum of what `work` adds in each process."""

    def own() -> Tally:
        work(tally := Tally())
        return tally

    total = Tally()
    for part in ranks.on_all(own):
        for key, value in part.sums.items():
            total.add(key, value, part.counts[key])
    return total
