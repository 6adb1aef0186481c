"""Linear maps R that correlate white noise: none, a user's operator, a matrix, or the identity plus a low rank.

Each maps a batch of noise to a batch of states, and knows its transpose, its inverse and its determinant.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..equations.derivatives import transposed, unit_vectors
from .audit import is_due, require_inverse, require_linear
from .checks import NumericalError, require, same_shape
from .sampling import components

INFINITE_KL = "The path KL is infinite unless noise reaches every direction of the state"
MATRIX_UP_TO = 512
"""The most components for which a map that is known only by its action is written out as a matrix."""


class Correlation:
    """The identity, which leaves noise white, and the base of the other maps."""

    def apply(self, w: Tensor) -> Tensor:
        return w

    def apply_transposed(self, x: Tensor) -> Tensor:
        return x

    def solve(self, x: Tensor) -> Tensor:
        return x

    def solve_transposed(self, w: Tensor) -> Tensor:
        return w

    def log_det(self, like: Tensor) -> Tensor:
        """log|det R|, which broadcasts to (B,)."""
        return like.new_zeros(())

    def variance(self, like: Tensor) -> Tensor:
        """The diagonal of R R^T, which broadcasts to the state."""
        return like.new_ones(())

    def as_matrix(self, like: Tensor) -> Tensor:
        """R written out, (B or 1, d, m)."""
        columns = [self.apply(unit.expand_as(like)).reshape(len(like), -1) for unit in unit_vectors(like)]
        return torch.stack(columns, 2)


WHITE = Correlation()


class Operator(Correlation):
    """A user's `noise_operator`. Autograd supplies its transposes."""

    def __init__(self, operator: Any) -> None:
        if not (callable(operator) and callable(getattr(operator, "inverse", None))):
            raise TypeError(
                "For matching, noise_operator must be callable and have an .inverse(x) method: "
                "the path KL is finite only for an invertible operator."
            )
        self.operator, self._used = operator, False

    def _audit(self, like: Tensor) -> None:
        first, self._used = not self._used, True
        if first:
            with is_due(self.operator, self.operator.inverse) as due:
                if due:
                    self.solve(torch.ones_like(like))  # names a singular operator as such
                    require_linear("noise_operator", self.apply, like)
                    require_inverse("noise_operator", self.apply, self.solve, like)

    def apply(self, w: Tensor) -> Tensor:
        self._audit(w)
        return same_shape("noise_operator(x)", self.operator(w), w)

    def solve(self, x: Tensor) -> Tensor:
        self._audit(x)
        result = same_shape("noise_operator.inverse(x)", self.operator.inverse(x), x)
        require(
            result.isfinite() | ~x.isfinite().all(),
            "noise_operator is singular: its inverse is not finite",
            "Put a floor on its spectrum.",
            NumericalError,
        )
        return result

    def apply_transposed(self, x: Tensor) -> Tensor:
        return transposed("noise_operator", self.apply, x)

    def solve_transposed(self, w: Tensor) -> Tensor:
        return transposed("noise_operator.inverse", self.solve, w)

    def as_matrix(self, like: Tensor) -> Tensor:
        if components(like) > MATRIX_UP_TO:
            raise ValueError(
                f"This needs noise_operator as a matrix, which is built for up to {MATRIX_UP_TO} components, but the "
                f"state has {components(like)}. Use a posterior with a low-rank covariance."
            )
        return super().as_matrix(like)

    def log_det(self, like: Tensor) -> Tensor:
        return torch.linalg.slogdet(self.as_matrix(like)).logabsdet

    def variance(self, like: Tensor) -> Tensor:
        return self.as_matrix(like).square().sum(2).reshape(like.shape)


def correlation_of(operator: Any) -> Correlation:
    return WHITE if operator is None else Operator(operator)


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    """(B or 1, n, m) times each member of x, flattened: (B, n). Autocast would round a matrix product."""
    rows = x.reshape(len(x), -1)
    if len(matrix) > 1:
        return (matrix * rows[:, None]).sum(2)
    with torch.autocast(x.device.type, enabled=False):
        return rows @ matrix.squeeze(0).mT


class _Solve(torch.autograd.Function):
    """Solves A x = b, or A^T x = b, with LU factors that are at hand. Derivatives of any order use them too."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, b: Tensor, factors: tuple[Tensor, Tensor], transpose: bool) -> Tensor:
        x = torch.linalg.lu_solve(*factors, b, adjoint=transpose)
        ctx.save_for_backward(matrix, x)
        ctx.factors, ctx.transpose = factors, transpose
        return x

    @staticmethod
    def backward(ctx: Any, by_x: Tensor) -> tuple[Tensor | None, ...]:
        matrix, x = ctx.saved_tensors
        by_b = _Solve.apply(matrix, by_x, ctx.factors, not ctx.transpose)
        if not ctx.needs_input_grad[0]:
            return None, by_b, None, None
        by_matrix = x @ -by_b.mT if ctx.transpose else -by_b @ x.mT
        return by_matrix, by_b, None, None


class Matrix(Correlation):
    """A matrix for each member, (B, d, m), or one for all, (1, d, m). It is factored once, when first inverted.

    Its rows should be of like size, or it will look singular. `name` is for that message.
    """

    def __init__(self, name: str, matrix: Tensor, state: torch.Size) -> None:
        self.name, self.matrix, self._shape = name, matrix, (-1, *state)
        self.rows, self.columns = matrix.shape[1:]

    def apply(self, w: Tensor) -> Tensor:
        return _product(self.matrix, w).reshape(self._shape)

    def apply_transposed(self, x: Tensor) -> Tensor:
        return _product(self.matrix.mT, x)

    def solve(self, x: Tensor) -> Tensor:
        """The shortest w with R w = x. For a wide R, it is given in the coordinates of `triangular`."""
        return self._solve(x, transpose=False)

    def solve_transposed(self, w: Tensor) -> Tensor:
        return self._solve(w, transpose=True)

    def log_det(self, like: Tensor) -> Tensor:
        if self._square.requires_grad and torch.is_grad_enabled():
            return torch.linalg.slogdet(self._square).logabsdet
        return self._factors[0].diagonal(dim1=1, dim2=2).abs().log().sum(1)

    def variance(self, like: Tensor) -> Tensor:
        return self.matrix.square().sum(2).reshape(self._shape)

    def as_matrix(self, like: Tensor) -> Tensor:
        return self.matrix

    @cached_property
    def triangular(self) -> Tensor:
        """The Cholesky factor of R R^T, found without squaring R's condition."""
        upper = torch.linalg.qr(self.matrix.mT).R
        return upper.mT * upper.diagonal(dim1=1, dim2=2).sign()[:, None]

    @property
    def _square(self) -> Tensor:
        return self.matrix if self.rows == self.columns else self.triangular

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        square = self._square.detach()
        factors = torch.linalg.lu_factor_ex(square)[:2]
        # The inverse of a matrix that is singular to rounding stretches almost any vector by 1 / eps.
        probe = torch.arange(1, 2 * self.rows + 1, device=square.device).square().sin().to(square.dtype).view(-1, 2)
        stretch = torch.linalg.lu_solve(*factors, probe.expand(len(square), -1, -1)).square().mean((1, 2)).sqrt()
        require(
            stretch * torch.finfo(square.dtype).eps < 0.05,
            f"{self.name} is singular: its rank is below {self.rows}",
            f"{INFINITE_KL}: add a multiple of the identity.",
            NumericalError,
        )
        return factors

    def require_full_rank(self) -> None:
        if self.columns < self.rows:
            motions = "1 Brownian motion" if self.columns == 1 else f"{self.columns} Brownian motions"
            raise ValueError(
                f"{self.name} is singular: it drives {self.rows} components with {motions}. "
                f"{INFINITE_KL}: use diagonal noise, or a matrix of rank {self.rows}."
            )
        assert self._factors

    def _solve(self, x: Tensor, transpose: bool) -> Tensor:
        columns = x.reshape(len(self.matrix), -1, self.rows).mT  # a shared matrix takes all members at once
        return _Solve.apply(self._square, columns, self._factors, transpose).mT.reshape(x.shape)


class LowRank(Correlation):
    """A root of I + V V^T, for V of shape (B or 1, d, r), at a cost linear in d.

    With K K^T = I + V^T V, the root is I + V (I + K)^-1 V^T, and its inverse is I - V (K + K K^T)^-1 V^T
    (Ambikasaran, O'Neil and Singh, 2014).
    """

    def __init__(self, factor: Tensor) -> None:
        identity = torch.eye(factor.shape[2], dtype=factor.dtype, device=factor.device)
        with torch.autocast(factor.device.type, enabled=False):
            capacitance = identity + factor.mT @ factor
        self._factor, self._root = factor, torch.linalg.cholesky(capacitance)
        self._core = torch.linalg.inv(identity + self._root)
        self._inverse_core = -torch.linalg.inv(self._root + capacitance)

    def _updated(self, x: Tensor, core: Tensor) -> Tensor:
        return x + _product(self._factor, _product(core, _product(self._factor.mT, x)))

    def apply(self, w: Tensor) -> Tensor:
        return self._updated(w, self._core)

    def apply_transposed(self, x: Tensor) -> Tensor:
        return self._updated(x, self._core.mT)

    def solve(self, x: Tensor) -> Tensor:
        return self._updated(x, self._inverse_core)

    def solve_transposed(self, w: Tensor) -> Tensor:
        return self._updated(w, self._inverse_core.mT)

    def log_det(self, like: Tensor) -> Tensor:
        return self._root.diagonal(dim1=1, dim2=2).log().sum(1)

    def variance(self, like: Tensor) -> Tensor:
        return 1 + self._factor.square().sum(2)
