"""What the stand-ins for torch-cluster and pyg-lib add to `tdgraph.neighbors`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_ENTRIES_AT_ONCE = 1 << 18


def checked_offsets(ptr: Tensor | list[int] | None, x: Tensor, name: str) -> Tensor:
    """Offsets that the kernels can trust. None stands for one graph."""
    ptr = torch.as_tensor([0, len(x)] if ptr is None else ptr, device=x.device)
    if ptr.dim() != 1 or not len(ptr) or ptr.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{name!r} must be integers of the shape [graphs + 1], not {ptr.dtype} {list(ptr.shape)}")
    if (ptr[0] != 0) | (ptr[-1] != len(x)) | (ptr[1:] < ptr[:-1]).any():
        raise ValueError(
            f"{name!r} must rise from 0 to the {len(x)} points, and is {ptr}. "
            f"If it comes from a batch vector, that must be sorted, with an entry for each point."
        )
    return ptr.long().contiguous()


@torch.compiler.disable
def nearest_first(index: Tensor, x: Tensor, y: Tensor, k: int, cosine: bool) -> Tensor:
    """Sort the neighbours of each row by distance, as the extensions give them. XConv's result depends on that.

    Args:
        index: [2, E]: rows of `y` in order, each with at most `k` rows of `x`.
    """
    if not index.shape[1] or k == 1:
        return index
    x, y = (each.detach().reshape(len(each), -1).double() for each in (x, y))
    if cosine:
        x, y = (F.normalize(each, eps=torch.finfo(each.dtype).tiny) for each in (x, y))
    distances = []
    for rows, columns in index.split(max(_ENTRIES_AT_ONCE // x.shape[1], 1), 1):  # so that no [E, F] tensor is made
        found, own = x.index_select(0, columns), y.index_select(0, rows)
        distances.append(-found.mul_(own).sum(1) if cosine else found.sub_(own).square_().sum(1))
    keys = torch.cat(distances)
    if len(keys) == len(y) * k:
        columns = index[1].reshape(-1, k).gather(1, keys.view(-1, k).argsort(dim=1, stable=True))
        return torch.stack([index[0], columns.flatten()])
    order = keys.argsort(stable=True)
    return index[:, order[index[0, order].argsort(stable=True)]]


def only_neighbor(index: Tensor, count: int) -> Tensor:
    """[count], from a search for one neighbour each."""
    if index.shape[1] != count:
        row = int((index[0].bincount(minlength=count) == 0).nonzero()[0])
        raise ValueError(f"Row {row} of x has no nearest point, since y has none in its graph")
    return index[1]
