"""Attention between the cells of a field."""

import torch
from torch import Tensor
from torch.nn import functional

from sdekernels import attention

from .dispatch import CHANNEL_MULTIPLE, field_kernels_apply


def attend(projected: Tensor) -> Tensor:
    """One head of self-attention. In (batch, channels, y, x), the channels' thirds are queries, keys and values."""
    _, channels, ny, nx = projected.shape
    if channels % 3:
        raise ValueError(f"projected has {channels} channels, but queries, keys and values need a multiple of 3.")
    trained = torch.is_grad_enabled() and projected.requires_grad  # torch's backward pass needs its own forward pass
    tiled = channels % CHANNEL_MULTIPLE == ny * nx % CHANNEL_MULTIPLE == 0
    if tiled and not trained and field_kernels_apply(channels // 3, projected):
        return attention.attend(projected)
    queries, keys, values = projected.permute(0, 2, 3, 1).flatten(1, 2)[:, None].chunk(3, -1)
    attended = functional.scaled_dot_product_attention(queries, keys, values)
    return attended[:, 0].unflatten(1, (ny, nx)).permute(0, 3, 1, 2)
