"""Makes the fused passes differentiable, and chooses how each call runs.

An eager call goes through an `autograd.Function`, which costs a few microseconds. A traced one goes through
a custom operator, which `torch.compile` keeps whole. Both share the backward functions here. Under
`create_graph=True` those differentiate formulas.py instead of calling a fused kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_batched, is_traced, is_transformed
from tdgraph.kernels import torch_segments
from tdgraph.kernels.stats import accumulator
from tdgraph.ops import formulas, fused


class KernelRows:
    """`formulas.Rows` on the back end's kernels."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        self.ptr, self.rows = ptr, rows

    def total(self, x: Tensor) -> Tensor:
        return _fused_reduce(x, self.ptr, ("sum",))[0]

    def extreme(self, x: Tensor, name: str) -> Tensor:
        return _fused_reduce(x, self.ptr, (name,))[0]

    def expand(self, values: Tensor) -> Tensor:
        return _fused_broadcast(values, self.ptr, self.rows)


def reduce(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
    """x: floating [N, F]. `names` has no repeats."""
    rows = _unfused(x, ptr, x.shape[0])
    if rows is None:
        return _fused_reduce(x, ptr, names)
    wide = x.to(accumulator(x.dtype))
    return [formulas.reduce(wide, rows, name).to(x.dtype) for name in names]


def softmax(x: Tensor, ptr: Tensor) -> Tensor:
    rows = _unfused(x, ptr, x.shape[0])
    if rows is not None:
        return formulas.softmax(x.to(accumulator(x.dtype)), rows).to(x.dtype)
    if is_traced(x):
        return softmax_op(x, ptr)
    return _Softmax.apply(x, ptr) if _needs_grad(x) else fused.softmax(x, ptr)


def broadcast(values: Tensor, ptr: Tensor, count: int) -> Tensor:
    rows = _unfused(values, ptr, count)
    if rows is None:
        return _fused_broadcast(values, ptr, count)
    return rows.expand(values.to(accumulator(values.dtype))).to(values.dtype)


def _unfused(x: Tensor, ptr: Tensor, rows: int) -> formulas.Rows | None:
    """What the formulas run on, or None where the fused kernels serve."""
    backend = kernels.backend_for(x)
    if backend == "torch" or is_transformed():
        return torch_segments.Rows(ptr, rows)
    return KernelRows(ptr, rows) if backend == "torch_scatter" else None


def _needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _fused_reduce(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
    if is_traced(x):
        return reduce_op(x, ptr, " ".join(names), _needs_grad(x))[: len(names)]
    return _Reduce.apply(x, ptr, names) if _needs_grad(x) else fused.reduce(x, ptr, names, False)


def _fused_broadcast(values: Tensor, ptr: Tensor, rows: int) -> Tensor:
    if is_traced(values):
        return broadcast_op(values, ptr, rows)
    return _Broadcast.apply(values, ptr, rows) if _needs_grad(values) else fused.broadcast(values, ptr, rows)


def _backward_rows(grads: Sequence[Tensor], ptr: Tensor, rows: int) -> formulas.Rows | None:
    """As `_unfused`, in a backward pass."""
    if not is_traced(grads[0]) and (is_transformed() or any(map(is_batched, grads))):
        return torch_segments.Rows(ptr, rows)
    return _unfused(grads[0], ptr, rows) or (KernelRows(ptr, rows) if torch.is_grad_enabled() else None)


def _save_reduce(ctx: Any, x: Tensor, ptr: Tensor, names: tuple[str, ...], kept: Sequence[Tensor]) -> None:
    ctx.names, ctx.rows = names, x.shape[0]
    ctx.save_for_backward(ptr, x if kept else None, *kept)


def _reduce_backward(ctx: Any, grads: Sequence[Tensor | None]) -> Tensor | None:
    ptr, x, *kept = ctx.saved_tensors
    # An unused result must add nothing: a zero gradient times an infinite slope would add NaN.
    used = {name: grad for name, grad in zip(ctx.names, grads) if grad is not None}
    if not used:
        return None
    names, given = tuple(used), list(used.values())
    rows = _backward_rows(given, ptr, ctx.rows)
    if rows is not None:
        wide = accumulator(given[0].dtype)
        first, *rest = (_formula_gradient(x, rows, name, grad.to(wide)) for name, grad in used.items())
        return sum(rest, first).to(given[0].dtype)
    if names != ctx.names:
        stats = dict(zip(fused.kept_stats(ctx.names), kept))
        kept = [stats[stat] for stat in fused.kept_stats(names)]
    if is_traced(given[0]):
        return reduce_backward_op(x, ptr, " ".join(names), kept, given, ctx.rows)
    return fused.reduce_backward(x, ptr, names, kept, given, ctx.rows)


def _formula_gradient(x: Tensor, rows: formulas.Rows, name: str, grad: Tensor) -> Tensor:
    if name in ("sum", "mean"):
        return rows.expand(grad if name == "sum" else grad / rows.ptr.diff().clamp(min=1)[:, None])
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        alias = x.to(grad.dtype).view_as(x)  # differentiating `x` itself would run its hooks again
        return torch.autograd.grad(formulas.reduce(alias, rows, name), alias, grad, create_graph=create_graph)[0]


def gradient(name: str, saved: Tensor, ptr: Tensor, grad: Tensor, count: int) -> Tensor:
    """That of one operation on `count` rows, by the formulas. `saved` is the input, or the result of a "softmax"."""
    rows = _backward_rows([grad], ptr, count) or KernelRows(ptr, count)
    if name != "softmax":
        return _formula_gradient(saved, rows, name, grad)
    product = saved.to(accumulator(saved.dtype)) * grad
    return (product - saved * rows.expand(rows.total(product))).to(saved.dtype)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    y, ptr = ctx.saved_tensors
    if _backward_rows([grad], ptr, y.shape[0]) is not None:
        return gradient("softmax", y, ptr, grad, y.shape[0]), None
    return (softmax_backward_op if is_traced(grad) else fused.softmax_backward)(y, ptr, grad), None


def _broadcast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (ptr,) = ctx.saved_tensors
    rows = _backward_rows([grad], ptr, grad.shape[0]) or KernelRows(ptr, grad.shape[0])
    return rows.total(grad.to(accumulator(grad.dtype))).to(grad.dtype), None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> tuple[Tensor, ...]:
        results = fused.reduce(x, ptr, names, True)
        _save_reduce(ctx, x, ptr, names, results[len(names) :])
        ctx.set_materialize_grads(False)
        return tuple(results[: len(names)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        return _reduce_backward(ctx, grads), None, None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor) -> Tensor:
        y = fused.softmax(x, ptr)
        ctx.save_for_backward(y, ptr)
        return y

    backward = staticmethod(_softmax_backward)  # type: ignore[assignment]


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ptr: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(ptr)
        return fused.broadcast(values, ptr, rows)

    backward = staticmethod(_broadcast_backward)  # type: ignore[assignment]


@torch.library.custom_op("tdgraph::segment_reduce", mutates_args=())
def reduce_op(x: Tensor, ptr: Tensor, names: str, for_backward: bool) -> list[Tensor]:
    return fused.reduce(x, ptr.contiguous(), tuple(names.split()), for_backward)


@torch.library.custom_op("tdgraph::segment_reduce_backward", mutates_args=())
def reduce_backward_op(
    x: Tensor | None, ptr: Tensor, names: str, kept: list[Tensor], grads: list[Tensor], rows: int
) -> Tensor:
    kept = [stat.contiguous() for stat in kept]
    return fused.reduce_backward(x, ptr.contiguous(), tuple(names.split()), kept, grads, rows)


@torch.library.custom_op("tdgraph::segment_softmax", mutates_args=())
def softmax_op(x: Tensor, ptr: Tensor) -> Tensor:
    return fused.softmax(x, ptr.contiguous())


@torch.library.custom_op("tdgraph::segment_softmax_backward", mutates_args=())
def softmax_backward_op(y: Tensor, ptr: Tensor, grad: Tensor) -> Tensor:
    return fused.softmax_backward(y, ptr.contiguous(), grad)


@torch.library.custom_op("tdgraph::segment_broadcast", mutates_args=())
def broadcast_op(values: Tensor, ptr: Tensor, rows: int) -> Tensor:
    return fused.broadcast(values, ptr.contiguous(), rows)


@reduce_op.register_fake
def _reduce_shapes(x: Tensor, ptr: Tensor, names: str, for_backward: bool) -> list[Tensor]:
    kept = fused.kept_stats(tuple(names.split())) if for_backward else ()
    dtypes = [x.dtype] * len(names.split()) + [accumulator(x.dtype)] * len(kept)
    return [x.new_empty((ptr.shape[0] - 1, x.shape[1]), dtype=dtype) for dtype in dtypes]


def _reduce_op_context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    names = tuple(inputs[2].split())
    ctx.mark_non_differentiable(*output[len(names) :])
    ctx.set_materialize_grads(False)
    _save_reduce(ctx, inputs[0], inputs[1], names, output[len(names) :])


reduce_backward_op.register_fake(lambda x, ptr, names, kept, grads, rows: grads[0].new_empty(rows, grads[0].shape[1]))
softmax_op.register_fake(lambda x, ptr: x.new_empty(x.shape))
softmax_backward_op.register_fake(lambda y, ptr, grad: y.new_empty(y.shape))
broadcast_op.register_fake(lambda values, ptr, rows: values.new_empty(rows, values.shape[1]))

reduce_op.register_autograd(
    lambda ctx, grads: (_reduce_backward(ctx, grads), None, None, None), setup_context=_reduce_op_context
)
softmax_op.register_autograd(
    _softmax_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, inputs[1])
)
broadcast_op.register_autograd(
    _broadcast_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
)
