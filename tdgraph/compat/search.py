"""What the stand-ins for torch-cluster and pyg-lib add to `tdgraph.neighbors`."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph.ops.recorded import is_recorded


def checked_offsets(ptr: Tensor | list[int] | None, x: Tensor, name: str) -> Tensor:
    """Offsets that the kernels can trust. None stands for one graph."""
    if ptr is None:
        return torch.arange(2, device=x.device) * len(x)
    ptr = torch.as_tensor(ptr, device=x.device)
    if ptr.dim() != 1 or not len(ptr) or ptr.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{name!r} must be integers of the shape [graphs + 1], not {ptr.dtype} {list(ptr.shape)}")
    # A recorded search checks its offsets itself.
    if not is_recorded(ptr) and (ptr[0] != 0) | (ptr[-1] != len(x)) | (ptr[1:] < ptr[:-1]).any():
        raise ValueError(
            f"{name!r} must rise from 0 to the {len(x)} points, and is {ptr}. "
            f"If it comes from a batch vector, that must be sorted, with an entry for each point."
        )
    return ptr.long().contiguous()


def only_neighbor(index: Tensor, count: int) -> Tensor:
    """[count], from a search for one neighbour each."""
    if index.shape[1] != count:
        row = int((index[0].bincount(minlength=count) == 0).nonzero()[0])
        raise ValueError(f"Row {row} of x has no nearest point, since y has none in its graph")
    return index[1]
