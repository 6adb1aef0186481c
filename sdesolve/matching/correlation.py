"""The linear operator L that correlates noise in space, with its inverse and their transposes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..equations.derivatives import transposed
from .checks import require, same_shape


@dataclass(frozen=True)
class Correlation:
    """Wraps a user's `noise_operator`. None stands for white noise, L = I."""

    operator: Any = None

    def __post_init__(self) -> None:
        if not self.white and not (callable(self.operator) and callable(getattr(self.operator, "inverse", None))):
            raise TypeError(
                "For matching, noise_operator must be callable and have an .inverse(x) method: "
                "the path KL is finite only for an invertible operator."
            )

    @property
    def white(self) -> bool:
        return self.operator is None

    def apply(self, x: Tensor) -> Tensor:
        return x if self.white else same_shape("noise_operator(x)", self.operator(x), x)

    def solve(self, x: Tensor) -> Tensor:
        if self.white:
            return x
        result = same_shape("noise_operator.inverse(x)", self.operator.inverse(x), x)
        require(
            result.isfinite() | ~x.isfinite().all(),
            "noise_operator is singular: its inverse is not finite",
            "Put a floor on its spectrum.",
        )
        return result

    def apply_transposed(self, x: Tensor) -> Tensor:
        return x if self.white else transposed("noise_operator", self.apply, x)

    def solve_transposed(self, x: Tensor) -> Tensor:
        return x if self.white else transposed("noise_operator.inverse", self.solve, x)
