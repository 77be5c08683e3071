"""The normalization of `GCNConv` for edges without weights, in two passes over them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import ZERO
from tdgraph.kernels.cpu.tools import kernel, pointer
from tdgraph.kernels.memory import dense, empty


@kernel
def _fill(
    edges: int,  # int64 [2, count]
    result: int,  # [count + size], to fill
    count: int, target: int, size: int, zero: Any,
) -> bool:  # fmt: skip
    index, out = pointer(edges, np.int64(0)), pointer(result, zero)
    degrees, loops = np.ones(size), np.ones(size)
    for edge in range(count):
        one, other = index[edge], index[count + edge]
        if not (0 <= one < size and 0 <= other < size):
            return False
        if one == other:
            loops[one] += 1
        else:
            degrees[other if target else one] += 1
    for node in range(size):
        out[count + node] = 1 / (degrees[node] * loops[node])
        degrees[node] = 1 / np.sqrt(degrees[node])
    for edge in range(count):
        one, other = index[edge], index[count + edge]
        out[edge] = out[count + one] if one == other else degrees[one] * degrees[other]
    return True


def with_loops(index: Tensor, target: int, size: int, dtype: torch.dtype) -> Tensor | None:
    """[E + size, 1]: the edges' weights, then those of a new loop at each node, which shares with the existing loops.

    None for a type that it lacks, or if an edge lies outside the nodes.
    """
    if dtype not in ZERO:
        return None
    index, out = dense(index, torch.int64), empty((index.shape[1] + size, 1), dtype)
    return out if _fill(index.data_ptr(), out.data_ptr(), index.shape[1], target, size, ZERO[dtype]) else None
