"""Change each row of features by values of its own graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.broadcast import segment_broadcast
from tdgraph.ops.checks import needs_grad
from tdgraph.ops.reduce import segment_reduce
from tdgraph.ops.segments import Segments, host_offsets


def _kernel(x: Tensor, rows: Segments) -> Any:
    is_matrix = x.dim() == 2 and x.shape[0] == rows.total and x.numel() and not needs_grad(x)
    return is_matrix and kernels.eager_kernel("features", x)


def normalize_rows(x: Tensor, rows: Segments) -> Tensor:
    """Floating `x` [N, ...] less its segment's minimum, and scaled down to a sum of at most 1 along its last axis."""
    if x.dtype in (torch.float32, torch.float64) and (kernel := _kernel(x, rows)):
        return kernel.normalize_rows(x, host_offsets(rows))
    least = segment_reduce(x, rows.ptr, "min").reshape(len(rows), -1).amin(1)
    x = x - segment_broadcast(least, rows.ptr, rows.total).view(-1, *[1] * (x.dim() - 1))
    totals = (
        x.sum(-1, keepdim=True) if x.dim() > 1 else segment_broadcast(segment_reduce(x, rows.ptr), rows.ptr, rows.total)
    )
    return x / totals.clamp(min=1)


def mask_columns(x: Tensor, stays: Tensor, rows: Segments) -> Tensor:
    """`x` [N, ...] with 0 where its segment's entry of `stays` [B, ...] is False."""
    if x.element_size() <= 8 and stays.shape == (len(rows), *x.shape[1:]) and (kernel := _kernel(x, rows)):
        return kernel.mask_columns(x, stays, host_offsets(rows))
    return torch.where(stays.index_select(0, rows.index), x, x.new_zeros(()))
