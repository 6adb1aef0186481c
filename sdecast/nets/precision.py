"""The precision in which a network runs."""

import torch
from torch import Tensor, nn

from ..config.checks import check_choice

PRECISIONS = "float32", "bfloat16"


def has_bfloat16(device: torch.device | str) -> bool:
    """Whether bfloat16 is the faster precision there.

    On a CPU it is not, even with AVX-512's instructions for it: they double the rate of torch's convolutions,
    while the float32 kernels of `sdesolve.fields` do a quarter of the arithmetic.
    """
    device = torch.device(device)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def run(network: nn.Module, x: Tensor, place: Tensor | None = None, precision: str = "float32") -> Tensor:
    """`network(x, place)` in the dtype of `x`, with `precision` for the products inside."""
    check_choice("precision", precision, PRECISIONS)
    if precision == "float32":
        return network(x, place)
    # Without the cache of cast weights, a CUDA graph can capture the call.
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return network(x, place).to(x.dtype)
