"""The linear SDE that stands in for the user's between each member's times, found by Gauss-Newton sweeps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..equations.derivatives import pull_back, recording, unit_vectors, watched
from ..equations.layers import PrimitiveLayers, leaves, require_sound_graph
from .checks import require_finite
from .correlation import WHITE
from .prior import Prior
from .root import Root
from .smoother import Belief, Evidence, Linear, smooth

SETTLED = 0.02  # nats a stretch: a member whose linear SDE is this close to the true one needs no more sweeps


@dataclass(frozen=True)
class Blocks:
    """The smoother's layout. A full covariance is one block of d components, and a diagonal one is d blocks of one."""

    full: bool
    size: int
    dtype: torch.dtype

    def vector(self, x: Tensor) -> Tensor:
        """From (..., d)."""
        return x.to(self.dtype).reshape(-1, self.size if self.full else 1, 1)

    def matrix(self, matrix: Tensor) -> Tensor:
        """From (..., d, d)."""
        if self.full:
            return matrix.to(self.dtype).reshape(-1, self.size, self.size)
        return self.vector(matrix.diagonal(dim1=-2, dim2=-1))

    def diagonal_matrix(self, diagonal: Tensor) -> Tensor:
        """From (..., d)."""
        return self.matrix(diagonal.diag_embed()) if self.full else self.vector(diagonal)

    def number(self, x: Tensor) -> Tensor:
        """From one number for each state to one for each block."""
        return x.flatten() if self.full else x.flatten().repeat_interleave(self.size)


class Linearisation:
    """`times` is (T, B). A path is its states at those times, (T, B, d), and is taken as straight between them."""

    def __init__(self, prior: Prior, times: Tensor, blocks: Blocks) -> None:
        self._prior, self._times, self._blocks = prior, times, blocks
        self._middles, self._gaps = ((times[:-1] + times[1:]) / 2).flatten(), times.diff(dim=0)

    @torch.no_grad()
    def best_path(self, first: Belief, evidence: Evidence, like: Tensor, sweeps: int) -> Tensor:
        """Where to linearise, out of at most `sweeps` tries. The first is the mean under the noise alone."""

        def mean_under(sde: Linear) -> Tensor:
            _, marginals = smooth(sde, self._blocks.number(self._times), first, evidence)
            return marginals.mean.reshape(-1, *like.shape).to(like.dtype)

        path = first.mean.reshape(like.shape).to(like.dtype).expand(len(self._times), -1, -1)
        D = self._covariance(path)
        path = mean_under(Linear(torch.zeros_like(D), torch.zeros_like(D[..., :1]), D))
        if sweeps == 1:
            return path
        best, least = path, torch.full_like(self._times[0], torch.inf)
        share = torch.ones_like(like[:, :1])
        for _ in range(sweeps):
            sde = self.about(path)
            mean = mean_under(sde)
            mean = torch.where(mean.isfinite(), mean, path)
            misfit = self._misfit(sde, mean)
            better = (misfit < least) & (least > SETTLED)
            best = torch.where(better[:, None], path, best)
            least = torch.where(better, misfit, least)
            if (least <= SETTLED).all():
                break
            share = torch.where(better[:, None], share, share / 2)  # a member that overshoots takes shorter steps
            path = torch.lerp(path, mean, share)
        return best

    def _covariance(self, path: Tensor) -> Tensor:
        """D."""
        z = _middles(path)
        noise = self._prior.noise(self._prior.diffusion(self._middles, z), z)
        noise = Root(noise.scale.to(self._blocks.dtype), noise.correlation)
        if not self._blocks.full or noise.correlation is WHITE:
            return self._blocks.diagonal_matrix(noise.variance(z))
        G = noise.as_matrix(z)
        return self._blocks.matrix(G.bmm(G.mT))

    def about(self, path: Tensor) -> Linear:
        """The linear SDE about a path. It has a graph, so that training sees how the SDE moves its own posterior."""
        since = torch.autograd._get_sequence_nr()
        with recording(), PrimitiveLayers():
            z = watched(_middles(path))
            f = self._prior.drift(self._middles, z)
        require_finite("The drift f(t, y)", f.unflatten(0, self._gaps.shape).transpose(0, 1))
        learns = torch.is_grad_enabled() and any(leaf is not z for leaf in leaves(f))
        with torch.set_grad_enabled(learns and self._blocks.full):  # a diagonal's graph would be as large as J's
            rows = _jacobian_rows(f, z)
            if self._blocks.full:
                A = self._blocks.matrix(torch.stack(list(rows), 1))
                require_sound_graph("f", [f], A, since)
            else:
                A = self._blocks.vector(torch.stack([row[:, i].clone() for i, row in enumerate(rows)], 1))
        b = self._blocks.vector(f if learns else f.detach()) - A.bmm(self._blocks.vector(z.detach()))
        return Linear(A, b, self._covariance(path))

    def _misfit(self, sde: Linear, path: Tensor) -> Tensor:
        """Roughly, the KL divergence between the linear SDE and the true one along a path, for each stretch: (B,)."""
        z = _middles(path)
        f, z = (self._blocks.vector(x) for x in (self._prior.drift(self._middles, z), z))
        variance = sde.D.diagonal(dim1=-2, dim2=-1)
        error, gaps = (f - sde.A.bmm(z) - sde.b)[..., 0], self._blocks.number(self._gaps)[:, None]
        terms = gaps * error.square() / (2 * variance)
        if not self._prior.sde.additive:
            terms = terms + (self._covariance(path).diagonal(dim1=-2, dim2=-1) / variance).log().square() / 4
        counted = self._gaps > 0
        return terms.reshape(*counted.shape, -1).sum(2).masked_fill(~counted, 0).sum(0) / counted.sum(0)


def _middles(path: Tensor) -> Tensor:
    return ((path[:-1] + path[1:]) / 2).flatten(0, 1)


def _jacobian_rows(f: Tensor, z: Tensor) -> Iterator[Tensor]:
    for unit in unit_vectors(z):
        row = pull_back([f], z, [unit.expand_as(z)])
        yield torch.zeros_like(z) if row is None else row.nan_to_num(0, 0, 0)  # any slope gives a valid posterior
