"""`nearest_first`: the order in which torch-cluster and pyg-lib list nearest neighbours."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tdgraph.ops.recorded import as_operator, is_recorded

_ENTRIES_AT_ONCE = 1 << 18  # on the CPU. A GPU takes more, since each part costs it launches


@torch.compiler.disable
def nearest_first(index: Tensor, x: Tensor, y: Tensor, k: int, cosine: bool) -> Tensor:
    """Sort the neighbours of each row by distance. XConv's result depends on that.

    Args:
        index: [2, E]: rows of `y` in order, each with at most `k` rows of `x`.
    """
    if k <= 1:
        return index
    x, y = (points.detach().reshape(len(points), points.shape[1:].numel()) for points in (x, y))
    if is_recorded(index):
        return padded_nearest_first(index, x, y, cosine)
    if not index.shape[1]:
        return index
    keys = _distances(index, x, y, cosine)
    if len(keys) != len(y) * k:
        return _by_row_and_key(index, keys)
    columns = index[1].reshape(-1, k).gather(1, keys.view(-1, k).argsort(dim=1, stable=True))
    return torch.stack([index[0], columns.flatten()])


def _distances(index: Tensor, x: Tensor, y: Tensor, cosine: bool) -> Tensor:
    """[E], in parts, so that no [E, F] tensor is made."""
    x, y, distances = x.double(), y.double(), []
    if cosine:
        x, y = (F.normalize(points, eps=torch.finfo(points.dtype).tiny) for points in (x, y))
    for rows, columns in index.split(max(_ENTRIES_AT_ONCE * (1 if x.is_cpu else 16) // x.shape[1], 1), 1):
        found, asking = x.index_select(0, columns), y.index_select(0, rows)
        distances.append(-found.mul_(asking).sum(1) if cosine else found.sub_(asking).square_().sum(1))
    return torch.cat(distances)


def _by_row_and_key(index: Tensor, keys: Tensor) -> Tensor:
    order = keys.argsort(stable=True)
    return index.index_select(1, order[index[0, order].argsort(stable=True)])


@as_operator("nearest_first", lambda index, *_: index.new_empty(index.shape))
def padded_nearest_first(index: Tensor, x: Tensor, y: Tensor, cosine: bool) -> Tensor:
    """It is both recorded and replayed. Pairs whose row is beyond those of `y` are padding, and stay last."""
    if not (len(x) and len(y)):
        return index.clone(memory_format=torch.contiguous_format)
    safe = torch.stack([index[0].clamp(0, len(y) - 1), index[1].clamp(0, len(x) - 1)])
    return _by_row_and_key(index, _distances(safe, x, y, cosine))
