"""What boundaries, stopping, jumps, antithetic pairs and skrock cannot be combined with."""

from __future__ import annotations

import numpy as np
import torch

from ..equations.coefficients import Coefficients
from .request import Request


def _under_vmap() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in stack)


def refuse_combinations(request: Request, sde: Coefficients, own_times: bool, seed: int | np.ndarray) -> None:
    """Raises for the first pair that is not supported. `sde` is the user's own."""
    used = {
        "after_step": "after_step" in sde.methods,
        "stop": "stop" in sde.methods,
        "jumps": "rate" in sde.methods,
        "antithetic=True": request.antithetic,
        "skrock's search for its stages": request.finds_stages,
    }
    if not any(used.values()):
        return
    after_step, stop, jumps, antithetic, search = used
    transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    obstacles = [
        ("method='reversible_heun'", request.method == "reversible_heun", (after_step, stop, jumps)),
        ("logqp=True", request.logqp, (after_step, stop, jumps)),
        ("adaptive steps", request.adaptive, (stop, jumps, antithetic, search)),
        ("times of each member's own", own_times, (stop, jumps, antithetic, search)),
        ("a complex state", request.y0.is_complex(), (stop, jumps)),
        ("torch.vmap", _under_vmap(), (stop, jumps, search)),
        ("torch.func or forward-mode autograd", transformed, (stop,)),
        ("extra or extra_solver_state", request.extra or request.extra_solver_state is not None, (stop,)),
        ("a noise_operator", sde.operator is not None, (stop,)),
        ("an SDE that has g_prod but no g", sde.g_name is None, (stop,)),
        ("bm", request.bm is not None, (antithetic,)),
        ("a seed for each member", isinstance(seed, np.ndarray), (antithetic,)),
    ]
    for obstacle, present, features in obstacles:
        for feature in features if present else ():
            if used[feature]:
                advice = " Give options={'stages': n}." if feature == search else ""
                raise ValueError(f"{feature} cannot be combined with {obstacle}.{advice}")
