"""The optimisers. By default each weight matrix is preconditioned as a whole.

Convolution kernels, which `torch.optim.Muon` refuses, get Muon (Jordan et al. 2024). The small dense layers of the
spectral filters, which must be fitted to a part in a thousand, get SOAP (Vyas et al. 2024).
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..config.settings import Config

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
BETAS = 0.9, 0.99
ROTATE_EVERY = 10  # steps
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
            for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
                state = self.state[kernel]
                if not state:
                    state["velocity"] = torch.zeros_like(kernel)
                velocity = state["velocity"].lerp_(kernel.grad, 1 - group["momentum"])
                update = orthogonalised(kernel.grad.lerp(velocity, group["momentum"]).flatten(1))
                rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view(kernel.shape), alpha=rate)


class Soap(torch.optim.Optimizer):
    """Adam in the eigenbasis of the gradients' covariance between rows, and of that between columns."""

    def __init__(self, matrices: Iterable[Tensor], lr: float):
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                matrix.sub_(self._direction(self.state[matrix], matrix.grad), alpha=group["lr"])

    @staticmethod
    def _direction(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
        products = {"rows": gradient @ gradient.T, "columns": gradient.T @ gradient}
        if not state:
            state |= {"step": torch.zeros(()), "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
            for side, product in products.items():
                state |= {side: torch.zeros_like(product), f"{side}_basis": torch.eye(len(product)).to(product)}
        step = int(state["step"].add_(1))
        for side, product in products.items():
            state[side].lerp_(product, 1 - BETAS[1])
            if step < 4 or step % ROTATE_EVERY == 0:
                # On the CPU, since these matrices are small, and Apple's GPUs have no float64.
                basis = torch.linalg.eigh(state[side].cpu().double())[1].to(gradient).contiguous()
                overlap = (basis.T @ state[f"{side}_basis"]).square()
                state[f"{side}_basis"] = basis
                state["square"] = overlap @ state["square"] if side == "rows" else state["square"] @ overlap.T
        left, right = state["rows_basis"], state["columns_basis"]
        mean = state["mean"].lerp_(gradient, 1 - BETAS[0]) / (1 - BETAS[0] ** step)
        square = state["square"].lerp_((left.T @ gradient @ right).square(), 1 - BETAS[1]) / (1 - BETAS[1] ** step)
        return left @ (left.T @ mean @ right / (square.sqrt() + 1e-10)) @ right.T


def _part(name: str, parameter: Tensor) -> str:
    if not name.endswith(("weight", "bias")):
        return "physical"
    if parameter.ndim == 2:
        return "dense"
    return "kernels" if parameter.ndim == 4 and ".head." not in name else "layers"


class Optimisers:
    """Those that share a model's parameters between them."""

    def __init__(self, module: nn.Module, config: Config):
        self.all = _chosen(module, config)
        self.peaks = [group["lr"] for group in self._groups()]

    def _groups(self) -> list[dict]:
        return [group for optimiser in self.all for group in optimiser.param_groups]

    def step(self, factor: float) -> None:
        """Update the parameters, at `factor` times the peak learning rates."""
        for group, peak in zip(self._groups(), self.peaks, strict=True):
            group["lr"] = factor * peak
        for optimiser in self.all:
            optimiser.step()

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Each optimiser's state, as a checkpoint holds it."""
        groups = {}
        for index, optimiser in enumerate(self.all):
            states = optimiser.state_dict()["state"].items()
            groups[f"optimiser{index}"] = {f"{key}.{name}": x for key, state in states for name, x in state.items()}
        return groups

    def restore(self, groups: dict[str, dict[str, Tensor]]) -> None:
        for index, optimiser in enumerate(self.all):
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in groups.get(f"optimiser{index}", {}).items():
                number, name = key.split(".")
                state.setdefault(int(number), {})[name] = value
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def _chosen(module: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    rate = config.learning_rate
    if config.optimiser == "adamw":
        return [torch.optim.AdamW(module.parameters(), rate, BETAS, fused=True)]
    parts: dict[str, list[Tensor]] = {"kernels": [], "dense": [], "layers": [], "physical": []}
    for name, parameter in module.named_parameters():
        parts[_part(name, parameter)].append(parameter)
    groups = [
        {"params": parts["layers"], "lr": ADAM_SHARE * rate},
        {"params": parts["physical"], "lr": PHYSICAL_GAIN * rate},
    ]
    optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(groups, betas=BETAS, fused=True)]
    if parts["kernels"]:
        optimisers.append(Muon(parts["kernels"], rate))
    if parts["dense"]:
        optimisers.append(Soap(parts["dense"], rate))
    return optimisers
