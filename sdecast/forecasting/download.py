"""Bringing results from a GPU to the host while the solver goes on."""

import functools

import numpy as np
import torch
from torch import Tensor


class Download:
    """A copy of a tensor that is under way: from CUDA, into pinned memory and on a stream of its own."""

    def __init__(self, values: Tensor):
        self._arrived = None
        if not values.is_cuda:
            self._host = values.cpu()
            return
        stream = _copying_stream(values.device)
        stream.wait_stream(torch.cuda.current_stream(values.device))
        self._host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        with torch.cuda.stream(stream):
            self._host.copy_(values, non_blocking=True)
        values.record_stream(stream)  # Its memory must not be reused before the copy is done.
        self._arrived = stream.record_event()

    def numpy(self) -> np.ndarray:
        """Wait for the values. Any thread may call it."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.numpy()


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
