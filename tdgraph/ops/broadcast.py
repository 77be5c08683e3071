"""`segment_broadcast`. It is the gradient of a sum, so its kernel is the backward pass of that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_traced, needs_plain_ops
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, as_segments, needs_grad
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


def broadcast_on_kernel(values: Tensor, ptr: Tensor, count: int) -> Tensor:
    if is_traced(values):
        return broadcast_op(values, ptr, count)
    return _apply(values, ptr, count) if needs_grad(values) else _forward(values, ptr, count)


def _forward(values: Tensor, ptr: Tensor, rows: int) -> Tensor:
    return kernels.kernel_for("reduce", values).backward(None, ptr.contiguous(), ("sum",), (), (values,), rows)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    from tdgraph.ops.reduce import rows_for  # each of the two operations is the other's gradient

    rows = rows_for(grad, ctx.saved_tensors[0].contiguous(), grad.shape[0])
    return rows.total(grad.to(accumulator(grad.dtype))).to(grad.dtype), None, None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ptr: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(ptr)
        return _forward(values, ptr, rows)

    backward = staticmethod(_backward)  # type: ignore[assignment]


_apply = bare_apply(_Broadcast)

broadcast_op = torch.library.custom_op("tdgraph::segment_broadcast", _forward, mutates_args=())
broadcast_op.register_fake(lambda values, ptr, rows: values.new_empty(rows, values.shape[1]))
broadcast_op.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]))
