"""`sort_pairs` on the CPU: two counting sorts, so the time is linear."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.tools import inline, kernel


@inline
def _starts(keys: Any, size: int) -> Any:
    starts = np.zeros(size + 1, np.uint64)
    for key in keys:
        if not 0 <= key < size:
            raise IndexError("index is out of range")
        starts[np.uint64(key + 1)] += 1
    for key in range(size):
        starts[key + 1] += starts[key]
    return starts


@kernel
def _sort(row: Any, col: Any, rows: int, cols: int) -> tuple[Any, Any]:
    """row, col: [E], within `rows` and `cols` -> their stable order [E], and the offsets [runs + 1] of equal pairs."""
    count, one = len(row), np.uint64(1)
    by_col, order, ptr = np.empty(count, np.uint64), np.empty(count, np.int64), np.empty(count + 1, np.int64)
    slots = _starts(col, cols)
    for at in range(count):
        key = np.uint64(col[at])
        by_col[slots[key]] = at
        slots[key] += one
    slots = _starts(row, rows)
    for pair in by_col:
        key = np.uint64(row[pair])
        order[slots[key]] = pair
        slots[key] += one
    runs, last_row, last_col = 0, -1, -1
    for at in range(count):
        pair = np.uint64(order[at])
        ptr[runs] = at
        runs += (row[pair] != last_row) | (col[pair] != last_col)
        last_row, last_col = row[pair], col[pair]
    ptr[runs] = count
    return order, ptr[: runs + 1]


def sort_pairs(index: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    order, ptr = _sort(*index.contiguous().numpy(), rows, cols)
    return torch.from_numpy(order), torch.from_numpy(ptr)
