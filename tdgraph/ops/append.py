"""Lengthen each segment of a tensor."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_raw
from tdgraph.ops.checks import needs_grad
from tdgraph.ops.segments import ranges, upload


def append_to_segments(old: Tensor, new: Tensor | None, dim: int, old_ptr: np.ndarray, new_ptr: np.ndarray) -> Tensor:
    """Each segment of `old` along `dim`, followed by the same segment of `new`, or by as many zeros."""
    shape = (*old.shape[:dim], int(new_ptr[-1]), *old.shape[dim + 1 :])
    if old.shape[dim] != old_ptr[-1] or (new is not None and new.shape != shape):
        raise ValueError(f"The rows to append to the shape {list(old.shape)} do not fit its segments")
    is_alike = new is None or (new.dtype is old.dtype and new.is_cpu and is_raw(new) and not needs_grad(new))
    if is_alike and not needs_grad(old) and (kernel := kernels.eager_kernel("append", old)):
        return kernel.append_to_segments(old, new, dim, old_ptr, new_ptr)
    starts, lengths = np.stack([old_ptr[:-1], old_ptr[-1] + new_ptr[:-1]], 1), np.diff([old_ptr, new_ptr]).T
    order = upload(ranges(starts.ravel(), lengths.ravel()), old.device)
    return torch.cat([old, old.new_zeros(shape) if new is None else new], dim).index_select(dim, order)
