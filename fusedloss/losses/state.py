"""Writing to the tensors that a module holds."""

from typing import TypeAlias

import torch
from torch import Tensor

# A `state_dict` that is being loaded. It comes from a file, so its values may be anything.
State: TypeAlias = dict[str, object]


@torch.no_grad()
def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Copy `value`, which broadcasts to the whole of `tensor`, into it. Under FSDP each rank takes its shard."""
    if hasattr(tensor, "device_mesh") and not hasattr(value, "device_mesh"):
        # This import is slow, and has already been made wherever a DTensor exists.
        from torch.distributed.tensor import DTensor, distribute_tensor

        assert isinstance(tensor, DTensor)
        whole = value.to(tensor.dtype).expand(tensor.shape).contiguous()
        value = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(value)
