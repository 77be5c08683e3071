"""`farthest_points` on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.tools import kernel


@kernel
def _sample(axes: Any, ptr: Any, offsets: Any, firsts: Any, out: Any) -> None:
    """`axes` is [D, N]."""
    nearest, squares = np.full(axes.shape[1], np.inf), np.empty(axes.shape[1], np.float64)
    for graph in range(len(ptr) - 1):
        start, stop, latest = ptr[graph], ptr[graph + 1], firsts[graph]
        own, new = nearest[start:stop], squares[start:stop]
        keys = own.view(np.int64)  # they have the order of the floats, and LLVM vectorises their maximum
        for slot in range(offsets[graph], offsets[graph + 1]):
            out[slot], own[latest], most = start + latest, -1.0, np.int64(0)
            for axis in range(len(axes)):
                values = axes[axis, start:stop]
                centre = values[latest]
                for at in range(len(own)):
                    new[at] = (new[at] if axis else 0.0) + (values[at] - centre) ** 2
            for at in range(len(own)):
                own[at] = new[at] if new[at] < own[at] else own[at]
            for at in range(len(own)):
                most = max(most, keys[at])
            for at in range(len(own)):
                if keys[at] == most:
                    latest = at
                    break


def farthest_points(x: Tensor, ptr: Tensor, offsets: Tensor, firsts: Tensor, out: Tensor) -> None:
    _sample(*(each.numpy() for each in (x.T.contiguous(), ptr, offsets, firsts, out)))
