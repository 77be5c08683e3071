"""`segment_reduce`. A back end's module has `VARIANTS`, the reductions that it knows, and two functions:

    forward(x, ptr, names, for_backward) -> the results, then the first few or all of `kept_stats(names)`
    backward(x, ptr, names, kept, grads, rows) -> the gradient of x

Every `forward` also does "max" and "min", which the formulas need.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import bare_apply, is_batched, is_traced, is_transformed, needs_plain_ops
from tdgraph.kernels.statistics import accumulator, kept_stats
from tdgraph.ops.checks import FLOATS, as_matrix, as_segments, is_first_derivative, needs_grad, takes_fast_path
from tdgraph.ops.rows import OffsetRows, Rows, TorchRows, exponentials, inside, lengths
from tdgraph.ops.tracing import fx_leaf


@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def segment_reduce(values: Tensor, ptr: Tensor, reduce: Sequence[str]) -> tuple[Tensor, ...]: ...
@fx_leaf
def segment_reduce(values: Tensor, ptr: Tensor, reduce: str | Sequence[str] = "sum") -> Tensor | tuple[Tensor, ...]:
    """Reduce the rows `ptr[i]:ptr[i + 1]` of `values` to one row each.

    Args:
        values: [N, ...]. Rows outside `ptr[0]:ptr[-1]` are ignored.
        ptr: [B + 1], int32 or int64, never decreasing.
        reduce: "sum", "mean", "max", "min", "var", "std", "logsumexp" or "prod". Several of them give a tuple,
            from one pass over `values`.

    Returns:
        [B, ...], with 0 for an empty segment, or 1 for its product. Floating values keep their dtype. Integers give
        an int64 sum and product, their own dtype for "max" and "min", and the default floating dtype otherwise.

    Example:
        >>> import torch
        >>> from tdgraph.ops import segment_reduce
        >>> values, ptr = torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3])
        >>> segment_reduce(values, ptr)
        tensor([4., 5.])
        >>> segment_reduce(values, ptr, ("mean", "max"))
        (tensor([2., 5.]), tensor([3., 5.]))
    """
    if type(reduce) is str and takes_fast_path(values, ptr):
        kernel = kernels.kernel_for("reduce", values)
        if kernel is not None and reduce in kernel.VARIANTS:
            if not (values.requires_grad and torch.is_grad_enabled()):
                return kernel.forward(values, ptr, (reduce,), False)[0]
            if reduce in ("sum", "mean"):
                return _sum_eagerly(values, (ptr, (reduce,), kernel))
            return _apply(values, ptr, ((reduce,), kernel))
    asked = reduction_names(reduce)
    names = asked if len(asked) == 1 else tuple(name for name in FORMULAS if name in asked)
    x, ptr = as_segments(values, ptr)
    results: Sequence[Tensor]
    if needs_plain_ops():
        results = reduce_rows(x, OffsetRows(ptr, x.shape[0]), names)
    else:
        results = _reduce_floats(x, ptr, names) if x.dtype in FLOATS else _reduce_integers(x, ptr, names)
    results = _shaped(results, values)
    return results[0] if isinstance(reduce, str) else tuple(results[names.index(name)] for name in asked)


def reduction_names(reduce: str | Sequence[str]) -> tuple[str, ...]:
    asked = (reduce,) if isinstance(reduce, str) else tuple(reduce)
    for name in asked or ((),):
        if name not in FORMULAS:
            raise ValueError(f"reduce is {name!r}; it must be one or more of {', '.join(FORMULAS)}")
    return asked


def _shaped(results: Sequence[Tensor], values: Tensor) -> Sequence[Tensor]:
    return (
        results if values.dim() == 2 else [result.reshape((result.shape[0], *values.shape[1:])) for result in results]
    )


def _reduce_floats(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
    if kernels.supports("reduce", x, names):
        return _on_kernel(x, ptr, names)
    return reduce_rows(x, rows_for(x, ptr, x.shape[0]), names)


def _reduce_integers(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    """Integer arithmetic is exact in any order, so torch's own operations are repeatable on it."""
    inexact = tuple(name for name in names if name not in _EXACT and _has_float64(x))
    floats = _reduce_floats(x.double(), ptr, inexact) if inexact else ()
    results = {name: result.to(torch.get_default_dtype()) for name, result in zip(inexact, floats)}
    if rest := [name for name in names if name not in inexact]:
        results.update(zip(rest, reduce_rows(x, TorchRows(ptr, x.shape[0]), rest)))
    return [results[name] for name in names]


def _has_float64(x: Tensor) -> bool:
    return not x.is_mps


# The formulas. Each takes [N, F] to [B, F].


def _mean(x: Tensor, rows: Rows) -> Tensor:
    return rows.total(x) / lengths(rows).clamp(min=1)


def _max_or_min(x: Tensor, rows: Rows, name: str) -> Tensor:
    if not x.is_floating_point():
        return rows.max_or_min(x, name)
    x = inside(x, rows)
    fixed = x.detach()
    value = rows.max_or_min(fixed, name)
    hits = (fixed == rows.expand(value)) | fixed.isnan()
    # Adds nothing to `value`, and carries the gradient to the tied rows in equal shares.
    carrier = torch.where(hits, x - fixed.nan_to_num(0, 0, 0), 0)
    return value + rows.total(carrier) / rows.total(hits.to(x.dtype)).clamp(min=1)


def _var(x: Tensor, rows: Rows) -> Tensor:
    x = inside(x, rows)
    x = x - rows.expand(rows.max_or_min(x.detach(), "max"))  # exact for values that lie close together
    return _mean((x - rows.expand(_mean(x, rows))).square(), rows)


def _std(x: Tensor, rows: Rows) -> Tensor:
    var = _var(x, rows)
    flat = var == 0  # the root has no slope there; like torch.std, take 0
    return var.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)


def _logsumexp(x: Tensor, rows: Rows) -> Tensor:
    top, _, totals = exponentials(x, rows)
    return top + totals.log()


def _prod(x: Tensor, rows: Rows) -> Tensor:
    """torch's own has no second derivative where two factors are 0, so it gives the value alone."""
    x = inside(x, rows)
    is_zero = x == 0
    factors = torch.where(is_zero, 1, x)
    zeros = rows.total(is_zero.to(x.dtype))
    ones, index = torch.ones_like(torch.cat([zeros, x.new_ones((1, x.shape[1]))])), rows.index[:, None].expand_as(x)
    value = ones.scatter_reduce(0, index, factors.detach(), "prod").reshape(ones.shape)[:-1]  # ONNX loses the shape
    if not x.is_floating_point():
        return value * (zeros == 0)
    ratios = torch.where(factors.isfinite(), factors / factors.detach(), 1)  # all 1, and they carry the derivatives
    nothing = torch.where(is_zero, x, 0)
    one = rows.total(nothing)
    two = (one.square() - rows.total(nothing.square())) / 2  # the product of two values, from their sums
    return value * rows.total(ratios.log()).exp() * ((zeros == 0) + (zeros == 1) * one + (zeros == 2) * two)


FORMULAS: dict[str, Callable[[Tensor, Rows], Tensor]] = {
    "sum": lambda x, rows: rows.total(x),
    "mean": _mean,
    "max": lambda x, rows: _max_or_min(x, rows, "max"),
    "min": lambda x, rows: _max_or_min(x, rows, "min"),
    "var": _var,
    "std": _std,
    "logsumexp": _logsumexp,
    "prod": _prod,
}
_EXACT = {"sum": torch.int64, "prod": torch.int64, "max": None, "min": None}  # for integers: the result's type


def reduce_rows(values: Tensor, rows: Rows, names: Sequence[str]) -> Sequence[Tensor]:
    """`segment_reduce` by the formulas."""
    x, results = as_matrix(values), []
    for name in names:
        if x.dtype in FLOATS:
            wide, dtype = accumulator(x.dtype), x.dtype
        elif name in _EXACT:
            wide, dtype = torch.int64, _EXACT[name] or x.dtype
        else:
            narrow = torch.int64 if name == "mean" else torch.float32  # a mean then divides an exact sum
            wide, dtype = torch.float64 if _has_float64(x) else narrow, torch.get_default_dtype()
        results.append(FORMULAS[name](x.to(wide), rows).to(dtype))
    return _shaped(results, values)


class KernelRows:
    """`Rows` on the back end's kernels."""

    def __init__(self, ptr: Tensor, rows: int) -> None:
        self.ptr, self.rows = ptr, rows

    @property
    def index(self) -> Tensor:
        return TorchRows(self.ptr, self.rows).index

    def total(self, x: Tensor) -> Tensor:
        return _on_kernel(x, self.ptr, ("sum",))[0]

    def max_or_min(self, x: Tensor, name: str) -> Tensor:
        return _on_kernel(x, self.ptr, (name,))[0]

    def expand(self, values: Tensor) -> Tensor:
        return broadcast_on_kernel(values, self.ptr, self.rows)


def rows_for(x: Tensor, ptr: Tensor, count: int) -> Rows:
    """The fastest `Rows` for a formula on values like `x`."""
    on_kernels = kernels.supports("reduce", x) and (is_traced(x) or not is_batched(x))
    return KernelRows(ptr, count) if on_kernels else TorchRows(ptr, count)


def backward_rows(grads: Sequence[Tensor], ptr: Tensor, count: int) -> Rows | None:
    """What a backward pass runs its formula on, or None if its kernel serves."""
    if is_transformed() or (not is_traced(grads[0]) and any(map(is_batched, grads))):
        return TorchRows(ptr, count)
    return rows_for(grads[0], ptr, count) if torch.is_grad_enabled() else None


# Autograd on a kernel.


def _on_kernel(x: Tensor, ptr: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
    if is_traced(x):
        return reduce_op(x, ptr, " ".join(names), needs_grad(x))[: len(names)]
    kernel = kernels.kernel_for("reduce", x)
    if not needs_grad(x):
        return kernel.forward(x, ptr, names, False)
    results = _apply(x, ptr, (names, kernel))
    return (results,) if len(names) == 1 else results


def _save(ctx: Any, x: Tensor, ptr: Tensor, names: tuple[str, ...], kept: Sequence[Tensor], kernel: Any) -> None:
    ctx.call = names, x.shape[0], kernel
    ctx.save_for_backward(ptr, x if kept else None, *kept)
    if len(names) > 1 or kernel is None:
        ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: Sequence[Any]) -> Tensor | None:
    (ptr, x, *kept), (names, count, kernel) = ctx.saved_tensors, ctx.call
    if len(grads) > 1 or grads[0] is None:
        # An unused result must add nothing: a zero gradient times an infinite slope would add NaN.
        stats, used = dict(zip(kept_stats(names), kept)), {n: g for n, g in zip(names, grads) if g is not None}
        if not used:
            return None
        names, grads = tuple(used), list(used.values())
        kept = [stats[stat] for stat in kept_stats(names)]
    elif kernel is not None and is_first_derivative(grads[0]):
        return kernel.backward(x, ptr.contiguous(), names, kept, grads, count)
    return _gradient(x, ptr, names, kept, grads, count, kernel)


def _gradient(
    x: Any, ptr: Tensor, names: tuple[str, ...], kept: list[Tensor], grads: Sequence[Tensor], count: int, kernel: Any
) -> Tensor:
    if (rows := backward_rows(grads, ptr, count)) is not None:
        wide = accumulator(grads[0].dtype)
        first, *rest = (_formula_gradient(x, rows, name, grad.to(wide)) for name, grad in zip(names, grads))
        return sum(rest, first).to(grads[0].dtype)
    if kernel is None or is_traced(grads[0]):
        return reduce_backward_op(x, ptr, " ".join(names), kept, list(grads), count)
    return kernel.backward(x, ptr.contiguous(), names, kept, grads, count)  # a hook may change saved strides


def _formula_gradient(x: Tensor, rows: Rows, name: str, grad: Tensor) -> Tensor:
    if name in ("sum", "mean"):  # their `x` was not kept
        return rows.expand(grad if name == "sum" else grad / lengths(rows).clamp(min=1))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        alias = x.to(grad.dtype).view_as(x)  # differentiating `x` itself would run its hooks again
        return torch.autograd.grad(FORMULAS[name](alias, rows), alias, grad, create_graph=create_graph)[0]


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor, call: Any) -> Tensor | tuple[Tensor, ...]:
        names, kernel = call
        results = kernel.forward(x, ptr, names, True)
        _save(ctx, x, ptr, names, results[len(names) :], kernel)
        return results[0] if len(names) == 1 else tuple(results[: len(names)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        return _backward(ctx, grads), None, None


class _Sum(torch.autograd.Function):
    """`_Reduce` for one sum or mean, with the least Python: on a small batch that is most of the time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor:
        ptr, names, kernel = call
        ctx.call = names, x.shape[0], kernel
        ctx.save_for_backward(ptr)
        return kernel.forward(x, ptr, names, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (ptr,), (names, count, kernel) = ctx.saved_tensors, ctx.call
        if is_first_derivative(grad):
            return kernel.backward(None, ptr.contiguous(), names, (), (grad,), count), None
        return _gradient(None, ptr, names, [], [grad], count, kernel), None


_apply, _sum_eagerly = bare_apply(_Reduce), bare_apply(_Sum)


@torch.library.custom_op("tdgraph::segment_reduce", mutates_args=())
def reduce_op(x: Tensor, ptr: Tensor, names: str, for_backward: bool) -> list[Tensor]:
    asked = tuple(names.split())
    results = kernels.kernel_for("reduce", x).forward(x, ptr.contiguous(), asked, for_backward)
    missing = len(asked) + len(kept_stats(asked)) * for_backward - len(results)  # an operator's count is fixed
    return results + [torch.zeros_like(results[-1]) for _ in range(missing)]


@torch.library.custom_op("tdgraph::segment_reduce_backward", mutates_args=())
def reduce_backward_op(
    x: Tensor | None, ptr: Tensor, names: str, kept: list[Tensor], grads: list[Tensor], rows: int
) -> Tensor:
    return kernels.kernel_for("reduce", ptr).backward(x, ptr.contiguous(), tuple(names.split()), kept, grads, rows)


@reduce_op.register_fake
def _shapes(x: Tensor, ptr: Tensor, names: str, for_backward: bool) -> list[Tensor]:
    kept = kept_stats(tuple(names.split())) if for_backward else ()
    dtypes = [x.dtype] * len(names.split()) + [accumulator(x.dtype)] * len(kept)
    return [x.new_empty((ptr.shape[0] - 1, x.shape[1]), dtype=dtype) for dtype in dtypes]


def _context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    names = tuple(inputs[2].split())
    ctx.mark_non_differentiable(*output[len(names) :])
    _save(ctx, inputs[0], inputs[1], names, output[len(names) :], None)


reduce_backward_op.register_fake(lambda x, ptr, names, kept, grads, rows: grads[0].new_empty(rows, grads[0].shape[1]))
reduce_op.register_autograd(lambda ctx, grads: (_backward(ctx, grads), None, None, None), setup_context=_context)


# Broadcasting on a kernel. It and the sum are each other's gradient.


def broadcast_on_kernel(values: Tensor, ptr: Tensor, count: int) -> Tensor:
    if is_traced(values):
        return broadcast_op(values, ptr, count)
    return _broadcast_eagerly(values, ptr, count) if needs_grad(values) else _broadcast(values, ptr, count)


def _broadcast(values: Tensor, ptr: Tensor, rows: int) -> Tensor:
    return kernels.kernel_for("reduce", values).backward(None, ptr.contiguous(), ("sum",), (), (values,), rows)


def _broadcast_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    rows = rows_for(grad, ctx.saved_tensors[0].contiguous(), grad.shape[0])
    return rows.total(grad.to(accumulator(grad.dtype))).to(grad.dtype), None, None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ptr: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(ptr)
        return _broadcast(values, ptr, rows)

    backward = staticmethod(_broadcast_backward)  # type: ignore[assignment]


_broadcast_eagerly = bare_apply(_Broadcast)

broadcast_op = torch.library.custom_op("tdgraph::segment_broadcast", _broadcast, mutates_args=())
broadcast_op.register_fake(lambda values, ptr, rows: values.new_empty(rows, values.shape[1]))
broadcast_op.register_autograd(
    _broadcast_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
)
