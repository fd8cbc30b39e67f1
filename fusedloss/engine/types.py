"""The types of the public arguments."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor
from torch.distributed import ProcessGroup

from .elementary import Value

Dim: TypeAlias = int | Sequence[int] | None
Normalize: TypeAlias = str | float | Tensor
Group: TypeAlias = ProcessGroup | None

__all__ = ["Dim", "Group", "Normalize", "Value"]
