"""`segment_broadcast`. It is the gradient of a sum, so its kernel and its autograd are in reduce.py."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import needs_plain_ops
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, as_segments
from tdgraph.ops.reduce import broadcast_on_kernel
from tdgraph.ops.rows import OffsetRows, Rows, TorchRows
from tdgraph.ops.tracing import as_size, fx_leaf


@fx_leaf
def segment_broadcast(values: Tensor, ptr: Tensor, size: int | None = None) -> Tensor:
    """Repeat each segment's value for each of its rows, as `values[batch]` does in PyG.

    Args:
        values: [B, ...].
        ptr: [B + 1].
        size: the number of rows, `ptr[-1]` by default. Give it on a GPU, where reading `ptr[-1]` waits for
            the device, and under `torch.compile`.

    Returns:
        [size, ...], with 0 in the rows outside `ptr[0]:ptr[-1]`.

    Example:
        >>> import torch
        >>> from tdgraph.ops import segment_broadcast
        >>> segment_broadcast(torch.tensor([4.0, 5.0]), ptr=torch.tensor([0, 2, 3]))
        tensor([4., 4., 5.])
    """
    x, ptr = as_segments(values, ptr)
    if not torch.jit.is_tracing() and x.shape[0] != ptr.shape[0] - 1:
        raise ValueError(f"values has {x.shape[0]} rows, but ptr has {ptr.shape[0] - 1} segments")
    if needs_plain_ops():
        count = as_size(ptr[-1].clamp(min=0) if size is None else size)
        result = _formula(x, OffsetRows(ptr, count))
    else:
        count = int(ptr[-1].clamp(min=0)) if size is None else int(size) if isinstance(size, Tensor) else size
        if x.dtype in FLOATS and kernels.supports("reduce", x):
            result = broadcast_on_kernel(x, ptr, count)
        else:
            result = _formula(x, TorchRows(ptr, count))
    return result if values.dim() == 2 else result.reshape((count, *values.shape[1:]))


def _formula(x: Tensor, rows: Rows) -> Tensor:
    wide = x.to(accumulator(x.dtype)) if x.dtype in FLOATS else x  # the gradient is a sum
    return rows.expand(wide).to(x.dtype)
