"""The types of the public arguments, and those that all layers share."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

Value: TypeAlias = Tensor | float | np.floating | np.integer
Dim: TypeAlias = int | Sequence[int] | None
Normalize: TypeAlias = str | Value
Group: TypeAlias = ProcessGroup | None

Shape: TypeAlias = tuple[int, ...]
# A `Value` that has been checked.
Operand: TypeAlias = Tensor | float
