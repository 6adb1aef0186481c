"""The exact posterior of a linear SDE, dz = (A z + b) dt + G dW, given Gaussian evidence at a series of times.

Vectors are columns, (..., d, 1). Time is axis 0, and is walked as a tree, in about log2(T) batched steps (after
Sarkka and Garcia-Fernandez, 2021). No covariance is inverted, so noise and evidence may both be singular.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Group = TypeVar("Group", bound=tuple)

TAYLOR_ORDER, TAYLOR_REACH = 8, 0.5  # the series is good to 1e-6 while |A| dt is below its reach


class Belief(NamedTuple):
    mean: Tensor
    covariance: Tensor


class Evidence(NamedTuple):
    """The likelihood exp(pull . z - z . precision z / 2)."""

    pull: Tensor
    precision: Tensor


class Linear(NamedTuple):
    """The drift A z + b, and D = G G^T."""

    A: Tensor
    b: Tensor
    D: Tensor


class Transition(NamedTuple):
    """From z to N(matrix z + shift, covariance)."""

    matrix: Tensor
    shift: Tensor
    covariance: Tensor


class Link(NamedTuple):
    """A stretch of time: what the evidence in it says of its first state, and the transition given that evidence."""

    evidence: Evidence
    transition: Transition


class Stretch(NamedTuple):
    """All that the posterior between two neighbouring times depends on. Its leading axes are (member, block)."""

    t0: Tensor
    t1: Tensor
    sde: Linear
    before: Belief  # at t0, given the evidence up to there
    step: Transition  # from t0 to t1
    after: Evidence  # at t1, of the evidence from there on

    def at(self, t: Tensor) -> tuple[Belief, Evidence]:
        """The marginal at t, and the evidence there of all that comes later."""
        steps = transition(self.sde, torch.stack([t[:, None] - self.t0, self.t1 - t[:, None]]).clamp_min(0))
        since, until = each(lambda x: x[0], steps), each(lambda x: x[1], steps)
        later = retreat(self.after, until)
        return condition(advance(self.before, since), later), later


def each(function: Callable[..., Any], first: Group, *others: Group) -> Group:
    """`function` of every tensor in one of the tuples above, and of its counterparts in `others`."""
    parts = [
        function(*group) if isinstance(group[0], Tensor) else each(function, *group)
        for group in zip(first, *others, strict=True)
    ]
    return getattr(first, "_make", tuple)(parts)


def _identity(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def transition(sde: Linear, duration: Tensor) -> Transition:
    """A Taylor series over a short step, which is then doubled. Unlike Van Loan's exponential, it suits a stiff A."""
    duration = duration[..., None, None]
    reach = float((sde.A.detach() * duration.detach()).abs().sum(-1).max())
    if reach == 0 and not sde.A.requires_grad:
        return Transition(_identity(sde.A).expand_as(sde.A), sde.b * duration, sde.D * duration)
    doublings = math.ceil(math.log2(max(1, reach / TAYLOR_REACH)))
    A, b, D = (part * (duration / 2**doublings) for part in sde)
    identity = _identity(A).expand_as(A)
    integral, covariance = identity, D
    for order in range(TAYLOR_ORDER, 1, -1):
        integral = torch.add(identity, A @ integral, alpha=1 / order)
        moved = A @ covariance
        covariance = torch.add(D, moved + moved.mT, alpha=1 / order)
    step = Transition(identity + A @ integral, integral @ b, covariance)
    for _ in range(doublings):
        step = Transition(step.matrix @ step.matrix, *advance(Belief(step.shift, step.covariance), step))
    return step


def advance(belief: Belief, step: Transition) -> Belief:
    covariance = step.matrix @ belief.covariance @ step.matrix.mT + step.covariance
    return Belief(step.matrix @ belief.mean + step.shift, covariance)


def _damping(covariance: Tensor, precision: Tensor) -> Tensor:
    """(I + covariance precision)^-1, the share of a belief that survives some evidence."""
    matrix = _identity(covariance) + covariance @ precision
    return 1 / matrix if matrix.shape[-1] == 1 else torch.linalg.inv_ex(matrix).inverse


def condition(belief: Belief, evidence: Evidence, damping: Tensor | None = None) -> Belief:
    damping = _damping(belief.covariance, evidence.precision) if damping is None else damping
    covariance = damping @ belief.covariance
    return Belief(damping @ belief.mean + covariance @ evidence.pull, covariance)


def retreat(evidence: Evidence, step: Transition, damping: Tensor | None = None) -> Evidence:
    """What evidence at the end of a transition says of its start."""
    damping = _damping(step.covariance, evidence.precision) if damping is None else damping
    back = (damping @ step.matrix).mT
    return Evidence(back @ (evidence.pull - evidence.precision @ step.shift), back @ evidence.precision @ step.matrix)


def path_kl(start: Belief, step: Transition, evidence: Evidence) -> Tensor:
    """The mean KL divergence from the paths that are steered by evidence at the end of a step, to the SDE's own.

    Given both ends they are the same, so it is that between the two laws of the end, given the start.
    """
    damping = _damping(step.covariance, evidence.precision)
    weight = damping @ step.covariance @ damping.mT
    pull = evidence.pull - evidence.precision @ (step.matrix @ start.mean + step.shift)
    sensitivity = evidence.precision @ step.matrix
    second_moment = pull @ pull.mT + sensitivity @ start.covariance @ sensitivity.mT
    shrinking = (damping.diagonal(dim1=-2, dim2=-1) - 1).sum(-1) - torch.linalg.slogdet(damping).logabsdet
    return (shrinking + (weight * second_moment).sum((-2, -1))) / 2


def _through(belief: Belief, link: Link, damping: Tensor | None = None) -> Belief:
    return advance(condition(belief, link.evidence, damping), link.transition)


def _back_through(evidence: Evidence, link: Link, damping: Tensor | None = None) -> Evidence:
    return each(torch.add, link.evidence, retreat(evidence, link.transition, damping))


def _join(first: Link, second: Link) -> Link:
    matrix, shift, covariance = first.transition
    damping = _damping(covariance, second.evidence.precision)
    moved = _through(Belief(shift, covariance), second, damping)
    step = Transition(second.transition.matrix @ damping @ matrix, *moved)
    return Link(_back_through(second.evidence, first, damping), step)


def messages(links: Link, first: Belief, last: Evidence) -> tuple[Belief, Evidence]:
    """For each link, the belief at its start given all before, and the evidence at its end of all after.

    `first` and `last` are those of the whole chain, with one entry on axis 0.
    """
    count = len(links.evidence.pull)
    if count == 1:
        return first, last
    paired = count - count % 2
    left, right = each(lambda x: x[0:paired:2], links), each(lambda x: x[1:paired:2], links)
    joined = _join(left, right)
    if count % 2:
        joined = each(lambda pairs, x: torch.cat([pairs, x[paired:]]), joined, links)
    before, after = messages(joined, first, last)
    before_left, after_right = each(lambda x: x[: paired // 2], (before, after))
    lefts = before_left, _back_through(after_right, right)
    rights = _through(before_left, left), after_right

    def interleave(left: Tensor, right: Tensor, coarse: Tensor) -> Tensor:
        pairs = torch.stack([left, right], 1).flatten(0, 1)
        return torch.cat([pairs, coarse[-1:]]) if count % 2 else pairs

    return each(interleave, lefts, rights, (before, after))


def smooth(sde: Linear, times: Tensor, first: Belief, evidence: Evidence) -> tuple[Stretch, Belief]:
    """The stretches between times (T, B), as (T - 1, B, ...), and the marginals at those times, (T, B, ...)."""
    times = times[..., None]
    own, last = each(lambda x: x[:-1], evidence), each(lambda x: x[-1:], evidence)
    steps = transition(sde, times.diff(dim=0))
    predicted, after = messages(Link(own, steps), first, last)
    before = condition(predicted, own)
    start = condition(each(lambda x: x[:1], before), retreat(*each(lambda x: x[:1], (after, steps))))
    marginals = each(lambda head, tail: torch.cat([head, tail]), start, condition(advance(before, steps), after))
    return Stretch(times[:-1], times[1:], sde, before, steps, after), marginals
