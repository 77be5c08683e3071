"""`segment_softmax`. A back end's module has `forward(x, ptr)`, and `backward(y, ptr, grad)` for its result `y`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_traced, needs_plain_ops
from tdgraph.kernels.statistics import accumulator
from tdgraph.ops.checks import FLOATS, as_matrix, as_segments, needs_grad, takes_fast_path
from tdgraph.ops.reduce import backward_rows, rows_for
from tdgraph.ops.rows import OffsetRows, Rows, exponentials
from tdgraph.ops.tracing import fx_leaf


@fx_leaf
def segment_softmax(values: Tensor, ptr: Tensor) -> Tensor:
    """The softmax over the rows of each segment, for each column.

    Args:
        values: floating [N, ...].
        ptr: [B + 1].

    Returns:
        [N, ...], with 0 in the rows outside `ptr[0]:ptr[-1]`.

    Example:
        >>> import torch
        >>> from tdgraph.ops import segment_softmax
        >>> segment_softmax(torch.tensor([1.0, 1.0, 5.0]), ptr=torch.tensor([0, 2, 3]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    if takes_fast_path(values, ptr) and (kernel := kernels.kernel_for("softmax", values)) is not None:
        return _eager(values, ptr, kernel)
    x, ptr = as_segments(values, ptr)
    if needs_plain_ops():
        return softmax_rows(values, OffsetRows(ptr, x.shape[0]))
    if x.dtype not in FLOATS or not kernels.supports("softmax", x):
        return softmax_rows(values, rows_for(x, ptr, x.shape[0]))
    y = softmax_op(x, ptr) if is_traced(x) else _eager(x, ptr, kernels.kernel_for("softmax", x))
    return y if values.dim() == 2 else y.reshape(values.shape)


def softmax_rows(values: Tensor, rows: Rows) -> Tensor:
    """The formula."""
    x = as_matrix(values)
    if x.dtype not in FLOATS:
        raise TypeError(f"A softmax needs floating values, and these are {x.dtype}")
    _, weights, totals = exponentials(x.to(accumulator(x.dtype)), rows)
    return (weights * rows.expand(1 / totals)).to(x.dtype).reshape(values.shape)


def _eager(x: Tensor, ptr: Tensor, kernel: Any) -> Tensor:
    return _apply(x, ptr, kernel) if needs_grad(x) else kernel.forward(x, ptr)


def _backward(ctx: Any, grad: Tensor, kernel: Any) -> Tensor:
    y, ptr = ctx.saved_tensors
    if (rows := backward_rows([grad], ptr, y.shape[0])) is not None:
        product = y.to(accumulator(y.dtype)) * grad
        return (product - y * rows.expand(rows.total(product))).to(y.dtype)
    if kernel is None or is_traced(grad):
        return softmax_backward_op(y, ptr, grad)
    return kernel.backward(y, ptr.contiguous(), grad)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor, kernel: Any) -> Tensor:
        y, ctx.kernel = kernel.forward(x, ptr), kernel
        ctx.save_for_backward(y, ptr)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _backward(ctx, grad, ctx.kernel), None, None


_apply = bare_apply(_Softmax)


@torch.library.custom_op("tdgraph::segment_softmax", mutates_args=())
def softmax_op(x: Tensor, ptr: Tensor) -> Tensor:
    return kernels.kernel_for("softmax", x).forward(x, ptr.contiguous())


@torch.library.custom_op("tdgraph::segment_softmax_backward", mutates_args=())
def softmax_backward_op(y: Tensor, ptr: Tensor, grad: Tensor) -> Tensor:
    return kernels.kernel_for("softmax", y).backward(y, ptr.contiguous(), grad)


softmax_op.register_fake(lambda x, ptr: x.new_empty(x.shape))
softmax_backward_op.register_fake(lambda y, ptr, grad: y.new_empty(y.shape))
softmax_op.register_autograd(
    lambda ctx, grad: (_backward(ctx, grad, None), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, inputs[1]),
)
