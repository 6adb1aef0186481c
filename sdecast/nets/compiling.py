"""torch.compile for the drift and the diffusion, on CUDA, where a job is long enough to repay it."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .blueprint import Blueprint

Coefficient = Callable[[Tensor, Tensor], Tensor]

DEVICES, BACKEND = ("cuda",), "inductor"
# Estimates, not timings. An eager drift of the default size moves about 14 kB a cell, so this many evaluations of one
# cell take a card with 2 TB/s about as long as one compile does.
REPAYING_EVALUATIONS = 5e9
# Training compiles about eight variants: for each stage's batch, and for validations.
REPAYING_MINUTES, REPAYING_STEPS = 30, 50_000
TOLERANCE = {"float32": 1e-2, "bfloat16": 1e-1}  # of the result's norm. Convolutions may run in TF32.


class Compiler:
    """A model compiles once it has been told of enough work, and its compiled functions have agreed with torch."""

    def __init__(self, blueprint: Blueprint):
        drift = blueprint.config.drift
        self._cost = math.prod(blueprint.layout.grid.shape) * max(1, drift.widths[0] * drift.blocks / 16)
        self._work = 0.0
        self.wanted = self.trusted = self._checked = False

    def expect_forecast(self, evaluations: float) -> None:
        """Count so many evaluations of the drift, over all members. Many small forecasts add up."""
        self._work += evaluations * self._cost
        self.wanted |= self._work >= REPAYING_EVALUATIONS

    def expect_training(self, minutes: float | None, steps: int) -> None:
        self.wanted |= (minutes or 0) >= REPAYING_MINUTES or steps >= REPAYING_STEPS

    @torch.no_grad()
    def check(self, functions: Callable[[], Sequence[Coefficient]], z: Tensor, precision: str) -> None:
        """The first time that it is wanted, compare the `functions` at z, as made with and without compiling."""
        if self._checked or not self.wanted or z.device.type not in DEVICES:
            return
        t, self._checked = z.new_zeros(()), True
        expected = [function(t, z) for function in functions()]
        self.trusted = True
        try:
            for function, theirs in zip(functions(), expected, strict=True):
                if (function(t, z) - theirs).norm().nan_to_num(math.inf) > TOLERANCE[precision] * theirs.norm():
                    raise RuntimeError("its result differs from eager torch's")
        except RuntimeError as error:  # as all of the compiler's errors are, that of a missing C compiler among them
            self.trusted = False
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"The model runs without torch.compile, and so more slowly: {reason}", stacklevel=2)

    def __call__(self, function: Coefficient) -> Coefficient:
        if not self.trusted or torch.compiler.is_compiling():
            return function
        # With fullgraph, a process that has compiled many variants would raise, where this gives way to eager torch.
        compiled = torch.compile(function, backend=BACKEND)
        return lambda t, z: compiled(t.to(z.dtype), z)
