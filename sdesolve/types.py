"""The type aliases that programs import from `torchsde.types`."""

from collections.abc import Callable, Sequence  # noqa: F401
from typing import Any, Dict, Optional, Tuple, TypeAlias, Union  # noqa: F401, UP035

from torch import Size, Tensor
from torch.nn import Module

Tensors: TypeAlias = Sequence[Tensor]
TensorOrTensors: TypeAlias = Tensor | Tensors
Scalar: TypeAlias = float | Tensor
Vector: TypeAlias = Sequence[float] | Tensor
Modules: TypeAlias = Sequence[Module]
ModuleOrModules: TypeAlias = Module | Modules
Sizes: TypeAlias = Sequence[Size]
