"""Muon (Jordan et al. 2024) for convolution kernels, which `torch.optim.Muon` refuses."""

from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors and all singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised for each kernel as a matrix of outputs by inputs."""

    def __init__(self, kernels: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.01):
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                state = self.state[kernel]
                if not state:
                    state["velocity"] = torch.zeros_like(kernel)
                velocity = state["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
                update = orthogonalised(kernel.grad.lerp(velocity, group["momentum"]).flatten(1))
                rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(kernel.shape), alpha=rate)
