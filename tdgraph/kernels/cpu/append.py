"""`append_to_segments` on the CPU: two copies for each segment."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.tools import copy_bytes, kernel, pointer
from tdgraph.kernels.memory import empty


@kernel
def _append(out: int, old: int, new: int, old_ptr: Any, new_ptr: Any, outer: int, pitch: int) -> None:
    """Put each segment's new rows after its old ones.

    Args:
        out: [outer, old rows + new rows, pitch] bytes, to fill.
        old: [outer, old_ptr[-1], pitch] bytes.
        new: [outer, new_ptr[-1], pitch] bytes, or 0 for zeros.
        old_ptr, new_ptr: int64 [B + 1].
    """
    for _ in range(outer):
        for s in range(len(old_ptr) - 1):
            size = (old_ptr[s + 1] - old_ptr[s]) * pitch
            copy_bytes(out, old, size)
            out, old, size = out + size, old + size, (new_ptr[s + 1] - new_ptr[s]) * pitch
            if new:
                copy_bytes(out, new, size)
                new += size
            else:
                zeros = pointer(out, np.int8(0))
                for byte in range(size):
                    zeros[byte] = 0
            out += size


def append_to_segments(old: Tensor, new: Tensor | None, dim: int, old_ptr: np.ndarray, new_ptr: np.ndarray) -> Tensor:
    before, after = old.shape[:dim], old.shape[dim + 1 :]
    old, new = old.contiguous(), new if new is None else new.contiguous()
    out = empty((*before, int(old_ptr[-1] + new_ptr[-1]), *after), old.dtype)
    addresses = out.data_ptr(), old.data_ptr(), 0 if new is None else new.data_ptr()
    _append(*addresses, old_ptr, new_ptr, math.prod(before), math.prod(after) * old.element_size())
    return out
