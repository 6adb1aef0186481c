"""The exact posterior of a linear SDE, dz = (A z + b) dt + G dW, given Gaussian evidence at a series of times.

Matrices are (N, d, d) and vectors are columns, (N, d, 1). For a series, axis 0 holds every chain at the first time,
then every chain at the second, and so on. These matrices are small, so the count of operations sets the cost: that is
why products are spelled `bmm`, and why time is walked as a tree, in about log2(T) batched steps (after Sarkka and
Garcia-Fernandez, 2021). No covariance is inverted, so noise and evidence may both be singular.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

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
    """All that the posterior between two neighbouring times depends on."""

    t0: Tensor
    t1: Tensor
    sde: Linear
    before: Belief  # at t0, given the evidence up to there
    step: Transition  # from t0 to t1
    after: Evidence  # at t1, of the evidence from there on
    start: Belief  # at t0, given all the evidence

    def at(self, t: Tensor) -> tuple[Belief, Evidence]:
        """The marginal at t, (N,), and the evidence there of all that comes later."""
        twice = each(lambda x: torch.cat([x, x]), self.sde)
        since, until = _parts(transition(twice, torch.cat([t - self.t0, self.t1 - t]).clamp_min(0)), len(t))
        later = retreat(self.after, until)
        return condition(advance(self.before, since), later), later

    def path_kl(self) -> Tensor:
        """The KL divergence from the posterior's paths over this stretch to the SDE's own, given their start.

        Given the end too they are the same, so it is that between the two laws of the end.
        """
        step, after = self.step, self.after
        damping = _damping(step.covariance, after.precision)
        weight = damping.bmm(step.covariance).bmm(damping.mT)
        unsteered_end = step.shift.baddbmm(step.matrix, self.start.mean)
        pull = after.pull.baddbmm(after.precision, unsteered_end, alpha=-1)
        sensitivity = after.precision.bmm(step.matrix)
        second_moment = pull.bmm(pull.mT).baddbmm(sensitivity.bmm(self.start.covariance), sensitivity.mT)
        shrinking = (damping.diagonal(dim1=1, dim2=2) - 1).sum(1) - torch.linalg.slogdet(damping).logabsdet
        return (shrinking + (weight * second_moment).sum((1, 2))) / 2


def each[Group: tuple](function: Callable[..., Any], first: Group, *others: Group) -> Group:
    """`function` of every tensor in one of the tuples above, and of its counterparts in `others`."""
    parts = [
        function(*group) if isinstance(group[0], Tensor) else each(function, *group)
        for group in zip(first, *others, strict=True)
    ]
    return cast(Group, getattr(first, "_make", tuple)(parts))


def _parts[Group: tuple](group: Group, head: int) -> tuple[Group, Group]:
    """The first `head` rows, and the rest."""
    return each(lambda x: x[:head], group), each(lambda x: x[head:], group)


def _joined[Group: tuple](*groups: Group) -> Group:
    return each(lambda *parts: torch.cat(parts), *groups)


def _identity(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def transition(sde: Linear, duration: Tensor) -> Transition:
    """A Taylor series over a short step, which is then doubled. Unlike Van Loan's exponential, it suits a stiff A."""
    duration, identity = duration[:, None, None], _identity(sde.A).expand_as(sde.A)
    reach = float((sde.A * duration).detach().abs().sum(2).max())
    if reach == 0 and not sde.A.requires_grad:
        return Transition(identity, sde.b * duration, sde.D * duration)
    doublings = math.ceil(math.log2(max(1, reach / TAYLOR_REACH)))
    short = duration / 2**doublings
    A, b, D = (part * short for part in sde)
    integral, covariance, half_D = identity, D, D / 2
    for order in range(TAYLOR_ORDER, 1, -1):
        integral = identity.baddbmm(A, integral, alpha=1 / order)
        half = half_D.baddbmm(A, covariance, alpha=1 / order)
        covariance = half + half.mT
    step = Transition(identity.baddbmm(A, integral), integral.bmm(b), covariance)
    for _ in range(doublings):
        step = Transition(step.matrix.bmm(step.matrix), *advance(Belief(step.shift, step.covariance), step))
    return step


def advance(belief: Belief, step: Transition) -> Belief:
    covariance = step.covariance.baddbmm(step.matrix.bmm(belief.covariance), step.matrix.mT)
    return Belief(step.shift.baddbmm(step.matrix, belief.mean), covariance)


def _damping(covariance: Tensor, precision: Tensor) -> Tensor:
    """(I + covariance precision)^-1, the share of a belief that survives some evidence."""
    matrix = _identity(covariance).baddbmm(covariance, precision)
    return 1 / matrix if matrix.shape[-1] == 1 else torch.linalg.inv_ex(matrix).inverse


def condition(belief: Belief, evidence: Evidence, damping: Tensor | None = None) -> Belief:
    damping = _damping(belief.covariance, evidence.precision) if damping is None else damping
    return Belief(damping.bmm(belief.mean.baddbmm(belief.covariance, evidence.pull)), damping.bmm(belief.covariance))


def retreat(evidence: Evidence, step: Transition, damping: Tensor | None = None) -> Evidence:
    """What evidence at the end of a transition says of its start."""
    damping = _damping(step.covariance, evidence.precision) if damping is None else damping
    back = damping.bmm(step.matrix).mT
    pull = evidence.pull.baddbmm(evidence.precision, step.shift, alpha=-1)
    return Evidence(back.bmm(pull), back.bmm(evidence.precision).bmm(step.matrix))


def _through(belief: Belief, link: Link, damping: Tensor | None = None) -> Belief:
    return advance(condition(belief, link.evidence, damping), link.transition)


def _back_through(evidence: Evidence, link: Link, damping: Tensor | None = None) -> Evidence:
    return each(torch.add, link.evidence, retreat(evidence, link.transition, damping))


def _chained(first: Link, second: Link) -> Link:
    matrix, shift, covariance = first.transition
    damping = _damping(covariance, second.evidence.precision)
    moved = _through(Belief(shift, covariance), second, damping)
    step = Transition(second.transition.matrix.bmm(damping).bmm(matrix), *moved)
    return Link(_back_through(second.evidence, first, damping), step)


def _messages(links: Link, first: Belief, last: Evidence) -> tuple[Belief, Evidence]:
    """For each link, the belief at its start given all before, and the evidence at its end of all after.

    `first` and `last` are those of the whole chains. Neighbouring links are chained, and the half as many are solved.
    """
    chains, rows = len(first.mean), len(links.evidence.pull)
    if rows == chains:
        return first, last
    if rows // chains % 2:
        links, odd = _parts(links, rows - chains)
        before, after = _messages(links, first, _back_through(last, odd))
        latest = each(lambda x: x[-chains:], (before, links))
        return _joined((before, after), (_through(*latest), last))
    order = torch.arange(rows, device=first.mean.device).view(-1, 2, chains).transpose(0, 1).flatten()
    left, right = _parts(each(lambda x: x.index_select(0, order), links), rows // 2)
    before, after = _messages(_chained(left, right), first, last)
    found = _joined((before, _back_through(after, right)), (_through(before, left), after))
    back = order.argsort()
    return each(lambda x: x.index_select(0, back), found)


def smooth(sde: Linear, times: Tensor, first: Belief, evidence: Evidence) -> tuple[Stretch, Belief]:
    """The stretches between the times, and the marginals at them. `first` is the belief before any evidence."""
    chains = len(first.mean)
    t0, t1 = times[:-chains], times[chains:]
    own, last = _parts(evidence, len(t0))
    steps = transition(sde, t1 - t0)
    predicted, after = _messages(Link(own, steps), first, last)
    before = condition(predicted, own)
    start = condition(before, retreat(after, steps))
    final = advance(*each(lambda x: x[-chains:], (before, steps)))
    return Stretch(t0, t1, sde, before, steps, after, start), _joined(start, condition(final, last))
