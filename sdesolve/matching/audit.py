"""Checks of a user's functions against finite differences, for the faults that would bias a fit in silence.

They run on a function's first use, and again on its 16th, 256th and so on: a network that starts at zero hides its
faults at first. They leave torch's random generators as they were.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..equations.derivatives import Tensors, linearise, pull_back, recording, watched, with_rates
from ..equations.layers import PrimitiveLayers, leaves
from .checks import NumericalError, require

Map = Callable[[Tensor], Tensor]

AGAIN_AFTER = 16  # times as many uses
HALVINGS = 20
_USES: Counter[Hashable] = Counter()


def _identity(function: Any, depth: int = 2) -> Hashable:
    """What stays the same when a training step makes a function anew: its code, and the code and switches it holds."""
    if isinstance(function, str | bool):
        return function
    if isinstance(function, functools.partial):
        code, held = None, [function.func, *function.args, *function.keywords.values()]
    elif hasattr(function, "__code__"):
        code, held = function.__code__, [*(function.__defaults__ or ())]
        held += [function.__globals__.get(name) for name in code.co_names]
        held += _attributes(getattr(function, "__self__", None))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                held.append(cell.cell_contents)
    elif isinstance(function, type):
        return function
    else:
        code, held = type(function), _attributes(function)
    return code, tuple(_identity(x, depth - 1) for x in held if depth and (callable(x) or isinstance(x, str | bool)))


def _attributes(owner: Any) -> list[Any]:
    children = owner.children() if isinstance(owner, nn.Module) else ()
    return [*getattr(owner, "__dict__", {}).values(), *children]


@contextlib.contextmanager
def is_due(*functions: Any) -> Iterator[bool]:
    """Whether these functions are to be checked in this block. A use counts only if the block raises nothing."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        yield False
        return
    key = tuple(map(_identity, functions))
    use = _USES[key] + 1
    yield use == AGAIN_AFTER ** round(math.log(use, AGAIN_AFTER))
    _USES[key] = use


class Trial(TorchFunctionMode):
    """Calls functions with the same random draws each time, and notes the coarsest arithmetic that they use."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._device, self._generator = like.device, torch.Generator().manual_seed(0)
        self.precision = torch.finfo(like.dtype).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            tensor_cores = result.is_cuda and result.dtype == torch.float32  # may keep 10 bits of each factor
            self.precision = max(self.precision, 2**-10 if tensor_cores else torch.finfo(result.dtype).eps)
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), self:
            return function(*args)

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def between(self, low: Tensor, high: Tensor, least: float, most: float) -> Tensor:
        share = torch.empty(low.shape, device="cpu").uniform_(least, most, generator=self._generator)
        return torch.lerp(low, high, share.to(low))

    def tolerance(self, *values: Tensor) -> Tensor:
        """How far rounding could move any of these values, with room to spare."""
        every = torch.cat([value.flatten() for value in values]).nan_to_num(0, 0, 0)
        spread = every.max() - every.min()
        return self.precision ** (2 / 3) * every.abs().max() + max(self.precision**0.5, 1e-4) * spread

    def agree(self, found: Tensor, expected: Tensor, scale: Tensor | None = None) -> bool:
        """Whether two results of ill-conditioned or iterative arithmetic are the same."""
        size = (expected if scale is None else scale).double().norm()
        return bool((found - expected).double().norm() <= max(2 * self.precision ** (1 / 3), 1e-3) * size)


class _Point(NamedTuple):
    """For each member: a place on a line, (B, 1), and a function's values and slopes there, (B, n)."""

    x: Tensor
    value: Tensor
    slope: Tensor


def _flat(outputs: Tensors, members: int) -> Tensor:
    """Outputs whose axis 0 is the member, or is shared, as (B, n)."""
    return torch.cat([x.reshape(len(x) if x.ndim else 1, -1).expand(members, -1) for x in outputs], 1)


def _miss(start: _Point, end: _Point) -> Tensor:
    """How far the change between two points is from what their slopes predict."""
    return (end.value - start.value - (end.x - start.x) * (start.slope + end.slope) / 2).abs()


@torch.no_grad()
def require_apart(name: str, variable: str, function: Callable[[Tensor], Tensors], low: Tensor, high: Tensor) -> None:
    """Refuse a function whose result for one member changes with the `variable` of another. Both are (B,)."""
    if len(low) == 1:
        return
    trial, members = Trial(low), len(low)
    odd = torch.arange(members, device=low.device) % 2 == 1
    places = low, torch.where(odd, high, low), torch.where(odd, low, high)
    for base, odd_moved, even_moved in zip(*(trial.call(function, x) for x in places), strict=True):
        if torch.equal(base, odd_moved) and torch.equal(base, even_moved):
            continue
        base, odd_moved, even_moved = (_flat((x,), members) for x in (base, odd_moved, even_moved))
        unmoved = torch.where(odd[:, None], even_moved, odd_moved)
        if ((unmoved - base).abs() > trial.tolerance(base, odd_moved, even_moved)).any():
            raise ValueError(
                f"{name} mixes members: its result for one changes with another's {variable}. Each member has its "
                "own, so take no t[0] and no batch statistics."
            )


@torch.no_grad()
def require_smooth(name: str, variable: str, function: Callable[[Tensor], Tensors], low: Tensor, high: Tensor) -> None:
    """Refuse a function of one number a member, on [low, high], whose change is not the integral of autograd's slope.

    A table has no slope wherever one looks, and changes all the same. So each member halves its interval again and
    again, towards the change that slopes explain least. Kinks are fine.
    """
    trial, members = Trial(low), len(low)
    low, high = trial.between(low, high, 0.001, 0.02), trial.between(low, high, 0.98, 0.999)

    def point(x: Tensor) -> _Point:
        values, slopes = with_rates(name, lambda x: trial.call(function, x), x)
        return _Point(x[:, None], _flat(values, members), _flat(slopes, members))

    with contextlib.suppress(NumericalError):  # the function need not be defined where the caller never asks
        firsts, lasts = trial.call(function, low), trial.call(function, high)
        if all(map(torch.equal, firsts, lasts)):
            return
        require_apart(name, variable, function, low, high)
        widths = [_flat((x,), 1 if x.ndim == 0 else len(x)).shape[1] for x in firsts]
        jumps, hidden = _bisect(trial, point, point(low), point(high), widths)
        repair = f"Compute it from {variable} by differentiable torch operations"
        require(~hidden, f"{name} changes with {variable} in a way that autograd does not see", f"{repair}: no detach.")
        require(~jumps, f"{name} jumps as {variable} changes", f"{repair}, and interpolate what it looks up.")


def _bisect(trial: Trial, point: Callable[[Tensor], _Point], start: _Point, end: _Point, widths: list[int]) -> Tensors:
    """Where a function jumps, and where it has a slope that autograd misses. `widths` tells its outputs apart."""
    middle = point(trial.between(start.x, end.x, 0.4, 0.6)[:, 0])
    outputs = torch.cat([start.value, middle.value, end.value]).split(widths, 1)
    tolerance = torch.cat([trial.tolerance(x).expand(x.shape[1]) for x in outputs])
    tolerance = tolerance.clamp_min(torch.finfo(tolerance.dtype).tiny)
    hidden = torch.zeros_like(start.value)
    for _ in range(HALVINGS):
        width = end.x - start.x
        left = (middle.value - start.value) / (middle.x - start.x)
        right = (end.value - middle.value) / (end.x - middle.x)
        gap = ((left + right) / 2 - middle.slope).abs()
        bend = (left - right).abs() + (start.slope - middle.slope).abs() + (end.slope - middle.slope).abs()
        rounding = 8 * trial.precision * middle.x.abs() * middle.slope.abs()  # of x itself, inside the function
        missed = gap > 4 * bend
        # A slope that seems hidden must stay so for as long as it could be told from rounding.
        hidden = torch.where(~missed & (16 * hidden * width > tolerance + rounding), 0, hidden)
        hidden = torch.where(missed & (gap * width > tolerance + 16 * rounding), gap, hidden)

        misses = [(_miss(*half) / tolerance).nan_to_num().amax(1, True) for half in ((start, middle), (middle, end))]
        go_left = misses[0] >= misses[1]
        start = _Point(*(torch.where(go_left, a, b) for a, b in zip(start, middle, strict=True)))
        end = _Point(*(torch.where(go_left, a, b) for a, b in zip(middle, end, strict=True)))
        middle = point(trial.between(start.x, end.x, 0.4, 0.6)[:, 0])
    steepest = torch.stack([start.slope, middle.slope, end.slope]).abs().amax(0)
    reach = 4 * (end.x - start.x) + 8 * trial.precision * middle.x.abs()
    return (end.value - start.value).abs() > tolerance + reach * steepest, hidden > 0


def require_smooth_between(name: str, variable: str, function: Map, first: Tensor, last: Tensor) -> None:
    """`require_smooth` for a function of the state, on the straight line from one batch of states to another."""
    first, last = first.detach(), last.detach()
    low = first.new_zeros(len(first), dtype=torch.promote_types(first.dtype, torch.float32))

    def on_line(share: Tensor) -> Tensors:
        return (function(torch.lerp(first, last, share.to(first.dtype).view(-1, *[1] * (first.ndim - 1)))),)

    require_smooth(name, variable, on_line, low, low + 1)


@torch.no_grad()
def require_linear(name: str, function: Map, like: Tensor) -> None:
    """Refuse a map that is not linear, that autograd sees only in part, or that mixes members."""
    trial = Trial(like)
    x, v = trial.normal(like), trial.normal(like)
    v[1::2] = 0
    (image,), push = linearise(name, lambda x: (trial.call(function, x),), x)
    step = trial.call(function, v)
    if not trial.agree(trial.call(function, 3 * v - x), 3 * step - image):
        raise ValueError(f"{name} must be linear, but L(3 v - x) differs from 3 L(v) - L(x).")
    if not trial.agree(step[1::2], 0 * step[1::2], scale=step):
        raise ValueError(f"{name} mixes members: it must act on each by itself.")
    if push is None or not trial.agree(push(v)[0], step):
        raise ValueError(f"{name} must be differentiable by autograd, which supplies its transpose.")


def require_inverse(name: str, function: Map, inverse: Map, like: Tensor) -> None:
    """Refuse an inverse whose value, or whose derivative by its argument or by a parameter, is not the inverse's."""
    trial = Trial(like)
    with recording():
        x, dual = watched(trial.normal(like)), trial.normal(like)
        with PrimitiveLayers():
            image = trial.call(function, x)
            round_trip = trial.call(inverse, image)
    with torch.no_grad():
        if not trial.agree(round_trip, x):
            raise ValueError(f"The inverse of {name} does not invert it: a round trip does not return to its start.")
        by_x = pull_back([round_trip], x, [dual])
        if by_x is None or not trial.agree(by_x, dual):
            raise ValueError(f"The inverse of {name} must be differentiable by autograd, with no part detached.")
        # A round trip is the identity whatever the parameters, so their effects on its two legs must cancel.
        parameters = [leaf for leaf in leaves(image) if leaf is not x]
        if parameters:
            by_image, *whole = torch.autograd.grad(
                round_trip, [image, *parameters], dual, retain_graph=True, materialize_grads=True
            )
            first_leg = torch.autograd.grad(image, parameters, by_image, retain_graph=True, materialize_grads=True)
            left_over, scale = (torch.cat([part.flatten().to(x) for part in parts]) for parts in (whole, first_leg))
            if not trial.agree(left_over, 0 * left_over, scale=scale):
                raise ValueError(
                    f"The inverse of {name} does not pass gradients to its parameters. Compute it from them at each "
                    "step, with no detach and no cache."
                )
