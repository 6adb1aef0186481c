"""The type aliases that programs import from `torchsde.types`."""

from collections.abc import Callable, Sequence  # noqa: F401
from typing import Any, Dict, Optional, Tuple, Union  # noqa: F401, UP035

from torch import Size, Tensor
from torch.nn import Module

Tensors = Sequence[Tensor]
TensorOrTensors = Tensor | Tensors
Scalar = float | Tensor
Vector = Sequence[float] | Tensor
Modules = Sequence[Module]
ModuleOrModules = Module | Modules
Sizes = Sequence[Size]
