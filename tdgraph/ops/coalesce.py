"""Bring equal edges together."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels


def sort_pairs(index: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """The stable order [E] of int64 `index` [2, E] by row and then by column; and the offsets of its equal runs."""
    if kernel := kernels.eager_kernel("coalesce", index):
        return kernel.sort_pairs(index, rows, cols)
    keys, order = (index[0] * cols + index[1]).sort(stable=True)
    counts = torch.unique_consecutive(keys, return_counts=True)[1]
    return order, torch.nn.functional.pad(counts.cumsum(0), (1, 0))
