"""The root of a covariance, S w = scale * R(w). It serves for an SDE's noise and for a Gaussian posterior alike."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .correlation import WHITE, Correlation, Matrix, Operator
from .sampling import EXACT_UP_TO, Generators, components, probes, total


@dataclass(frozen=True)
class Root:
    """`scale` broadcasts to the state, and `correlation` is R."""

    scale: Tensor
    correlation: Correlation

    @classmethod
    def of_matrix(cls, name: str, matrix: Tensor, state: torch.Size) -> Root:
        """From (B or 1, d, m). R gets rows of unit length, so that components in unlike units do not look singular."""
        largest = matrix.detach().abs().amax(2, keepdim=True)
        largest = largest.masked_fill(largest == 0, 1)
        lengths = largest * torch.linalg.vector_norm(matrix / largest, dim=2, keepdim=True)  # squares could overflow
        lengths = lengths.masked_fill(lengths == 0, 1)
        return cls(lengths.reshape(-1, *state), Matrix(name, matrix / lengths, state))

    def apply(self, w: Tensor) -> Tensor:
        return self.scale * self.correlation.apply(w)

    def apply_transposed(self, x: Tensor) -> Tensor:
        return self.correlation.apply_transposed(self.scale * x)

    def solve(self, x: Tensor) -> Tensor:
        return self.correlation.solve(x / self.scale)

    def solve_transposed(self, w: Tensor) -> Tensor:
        return self.correlation.solve_transposed(w) / self.scale

    def variance(self, like: Tensor) -> Tensor:
        """The diagonal of S S^T, like the state."""
        return (self.scale.square() * self.correlation.variance(like)).expand_as(like)

    def as_matrix(self, like: Tensor) -> Tensor:
        """S written out, (B, d, m)."""
        return self.scale.expand_as(like).reshape(len(like), -1, 1) * self.correlation.as_matrix(like)

    def log_det(self, like: Tensor) -> Tensor:
        """log|det S|, (B,)."""
        return total(self.scale.abs().log().expand_as(like)) + self.correlation.log_det(like)

    def weighted_log_det(self, like: Tensor, weights: Tensor | None, generator: Generators) -> Tensor:
        """The normaliser that goes with a weighted sum of the squares of S^-1 x. Its differential is tr(W S^-1 dS).

        That is log|det S| if there are no weights. For an operator on a large state the trace is estimated without
        bias, and the value leaves out the operator's own determinant.
        """
        value = total(self.scale.abs().log().expand_as(like), weights)
        if self.correlation is WHITE:
            return value
        small = components(like) <= EXACT_UP_TO
        if small or not isinstance(self.correlation, Operator):
            if weights is None:
                return value + self.correlation.log_det(like)
            value = value + self.correlation.log_det(like) * total(weights.expand_as(like)) / components(like)
        trace = torch.zeros_like(value)
        for v in probes(like, small, generator):
            with torch.no_grad():
                dual = self.solve_transposed(v if weights is None else weights * v)
            trace = trace + total(dual * self.apply(v))
        return value.detach() + (trace - trace.detach())
