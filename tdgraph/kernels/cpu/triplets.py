"""The pairs of edges of `triplets` on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.tools import kernel
from tdgraph.kernels.memory import empty


@kernel
def _pairs(row: Any, col: Any, shifts: Any, order: Any, ptr: Any, out: Any) -> int:
    """Write the paths, and return their number.

    Args:
        row, col: int64 [E], the sources and the targets.
        shifts: int64 [E, 3 or 0].
        order: int64 [E], the edges by target and then by source.
        ptr: int64 [nodes + 1], the offsets of each target's edges in `order`.
        out: int64 [5, T or more], to fill: i, j, k, kj and ji. If it has no columns, the paths are only counted.
    """
    count = 0
    for ji in range(len(row)):
        for at in range(np.uint64(ptr[row[ji]]), np.uint64(ptr[row[ji] + 1])):
            kj = np.uint64(order[at])
            is_other = row[kj] != col[ji]
            for axis in range(shifts.shape[1] if not is_other else 0):
                is_other |= shifts[kj, axis] != -shifts[ji, axis]
            if is_other and out.shape[1]:
                out[0, count], out[1, count], out[2, count], out[3, count], out[4, count] = (
                    col[ji],
                    row[ji],
                    row[kj],
                    kj,
                    ji,
                )
            count += is_other
    return count


def triplets(index: Tensor, shifts: Tensor, order: Tensor, ptr: Tensor, out: Tensor | None) -> Tensor:
    arrays = *index.numpy(), shifts.numpy(), order.numpy(), ptr.numpy()
    count = _pairs(*arrays, np.empty((5, 0), np.int64))
    out = empty((5, count), torch.int64) if out is None or count > out.shape[1] else out
    _pairs(*arrays, out.numpy())
    return out if count == out.shape[1] else out[:, :count]
