"""`return_probabilities` on the CPU. The walks from RUN nodes of a graph advance together, as one vector."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.simd import RUN, add_run, load_run, scale_run, store_run
from tdgraph.kernels.cpu.tools import kernel, pointer


@kernel
def _walk(offsets: Any, row: Any, col: Any, chance: Any, out: Any) -> None:
    longest, edge, zero = 0, 0, np.float32(0)
    for graph in range(len(offsets) - 1):
        longest = max(longest, offsets[graph + 1] - offsets[graph])
    states, starts = np.zeros((2, longest + 1, RUN), np.float32), np.zeros(longest + 1, np.int64)
    for graph in range(len(offsets) - 1):
        first, size = offsets[graph], offsets[graph + 1] - offsets[graph]
        for node in range(size):
            starts[node] = edge
            while edge < len(row) and row[edge] == first + node:
                if not first <= col[edge] < first + size:
                    raise IndexError("an edge leaves its graph")
                edge += 1
        starts[size] = edge
        for block in range(0, size, RUN):
            walks = min(RUN, size - block)
            states[0, :size] = 0
            for walk in range(walks):
                states[0, block + walk, walk] = 1
            for step in range(out.shape[1]):
                old, new = states[step % 2], states[1 - step % 2]
                source, target = np.int64(old.ctypes.data), np.int64(new.ctypes.data)
                for node in range(size):
                    total = load_run(pointer(source + 4 * RUN * longest, zero))  # that row stays 0
                    for at in range(starts[node], starts[node + 1]):
                        total = add_run(total, pointer(source + 4 * RUN * (col[np.uint64(at)] - first), zero))
                    store_run(pointer(target + 4 * RUN * node, zero), scale_run(total, chance[first + node]))
                for walk in range(walks):
                    out[first + block + walk, step] = new[block + walk, walk]


def return_probabilities(index: Tensor, chance: Tensor, offsets: np.ndarray, steps: int) -> Tensor:
    out = chance.new_empty(len(chance), steps)
    _walk(offsets, *index.contiguous().numpy(), chance.contiguous().numpy(), out.numpy())
    return out
