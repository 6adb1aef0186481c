"""The optimisers, with Muon (Jordan et al. 2024) for convolution kernels, which `torch.optim.Muon` refuses."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..config import Config

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
ADAM_SHARE = 0.3  # of the rate, for a network's biases and last layer
PHYSICAL_GAIN = 2.0  # on the rate, for filters and other parameters that belong to no layer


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
                if kernel.grad is None:
                    continue
                state = self.state[kernel]
                if not state:
                    state["velocity"] = torch.zeros_like(kernel)
                velocity = state["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
                update = orthogonalised(kernel.grad.lerp(velocity, group["momentum"]).flatten(1))
                rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(kernel.shape), alpha=rate)


def optimisers_for(module: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """Each group's `peak` is its learning rate before the schedule."""
    rate, betas = config.learning_rate, (0.9, 0.99)
    optimisers: list[torch.optim.Optimizer]
    if config.optimiser == "adamw":
        optimisers = [torch.optim.AdamW(module.parameters(), rate, betas, fused=True)]
    else:
        kernels, layers, physical = [], [], []
        for name, parameter in module.named_parameters():
            if name.endswith("weight") and parameter.ndim > 1 and ".head." not in name:
                kernels.append(parameter)
            else:
                (layers if name.endswith(("weight", "bias")) or name.startswith("noise.") else physical).append(
                    parameter
                )
        groups = [{"params": layers, "lr": ADAM_SHARE * rate}, {"params": physical, "lr": PHYSICAL_GAIN * rate}]
        optimisers = [Muon(kernels, rate), torch.optim.Adam(groups, betas=betas, fused=True)]
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["peak"] = group["lr"]
    return optimisers
