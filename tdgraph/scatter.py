"""torch-scatter's functions, with its signatures and results, and nothing to build.

- `scatter` and `scatter_*` group by any index, `*_coo` by a sorted index, and `*_csr` by offsets.
- `scatter_add`, `segment_add_coo` and `segment_add_csr` are other names for the sums.
- torch-scatter's conventions hold here, not those of `tdgraph.ops`. The first maximum or minimum of a group gets all
  the gradient, and NaN is never one. An empty group gives 0, with the position `src.size(dim)`.
- `scatter_*` and `*_coo` take the values of `out` into account, and `*_csr` overwrite them.
- Unlike torch-scatter, they add up in float32 or int64 at the least.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tdgraph.internals.torch import is_traced, is_transformed, needs_plain_ops
from tdgraph.kernels.statistics import check_offsets
from tdgraph.ops import indexed, segment_broadcast, segment_softmax, tracing
from tdgraph.ops.checks import widened
from tdgraph.ops.indexed import aligned, aligned_index
from tdgraph.ops.tracing import fx_leaf

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

Pair = tuple[Tensor, Tensor]


@fx_leaf
def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each group. The arguments and shapes are those of `scatter`."""
    return indexed.scatter_sum(src, aligned_index(index, src, dim), dim, out, dim_size)


@fx_leaf
def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The product of each group, and 1 for an empty one. The arguments and shapes are those of `scatter`."""
    if is_transformed() and any(unpack_dual(tensor).tangent is not None for tensor in (src, out) if tensor is not None):
        raise NotImplementedError("scatter_mul has no forward-mode derivative")  # torch would give 0
    indexed.check_out(src, out)
    wide = widened(src)
    if src.dtype in indexed.SMALL_INTEGERS:  # a product may wrap around in int64 too, and then seem to fit
        wide = src.long() if src.is_mps else src.double()
    shape = indexed.result_shape(src, index, dim, out, dim_size)
    start = wide.new_ones(shape) if out is None else out.to(wide.dtype, copy=True)
    result = start.scatter_reduce(dim, aligned_index(index, src, dim).expand_as(src), wide, "prod")
    if src.dtype in indexed.SMALL_INTEGERS:
        result = result.nan_to_num(0)  # a factor of 0 after an overflow
    return indexed.narrowed(result, src, out)


@fx_leaf
def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each group, rounded down for integers. The arguments and shapes are those of `scatter`."""
    return indexed.scatter_mean(src, aligned_index(index, src, dim), dim, out, dim_size, "floor")


@fx_leaf
def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Pair:
    """The minimum of each group. The arguments and shapes are those of `scatter`.

    Returns:
        The values, and the position along `dim` of each. An empty group gives 0 and the position `src.size(dim)`.
    """
    return indexed.scatter_max_or_min(src, aligned_index(index, src, dim), dim, out, dim_size, greatest=False)


@fx_leaf
def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Pair:
    """The maximum of each group. The arguments and shapes are those of `scatter`.

    Returns:
        The values, and the position along `dim` of each. An empty group gives 0 and the position `src.size(dim)`.

    Example:
        >>> import torch
        >>> from tdgraph.scatter import scatter_max
        >>> scatter_max(torch.tensor([1.0, 5.0, 3.0]), torch.tensor([0, 2, 0]))
        (tensor([3., 0., 5.]), tensor([2, 3, 1]))
    """
    return indexed.scatter_max_or_min(src, aligned_index(index, src, dim), dim, out, dim_size, greatest=True)


def _call(reduce: str, functions: dict[str, Callable[..., Any]], *args: Any) -> Tensor:
    if reduce not in functions and reduce != "add":
        raise ValueError(f"reduce is {reduce!r}; it must be one of {', '.join(functions)}")
    result = functions["sum" if reduce == "add" else reduce](*args)
    return result[0] if reduce in ("min", "max") else result


@fx_leaf
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries of `src` along `dim` that have the same `index`.

    Args:
        src: the values, with N entries along `dim`.
        index: [N], or any shape that broadcasts against `src`: the group of each entry, in any order.
        dim: the dimension that is reduced.
        out: a tensor of the result's shape, which takes part in the reduction and receives the result.
        dim_size: the size of the result along `dim`; `index.max() + 1` by default.
        reduce: "sum" (or "add"), "mul", "mean", "min" or "max".

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Example:
        >>> import torch
        >>> from tdgraph.scatter import scatter
        >>> scatter(torch.tensor([1.0, 5.0, 3.0]), torch.tensor([0, 2, 0]), reduce="mean")
        tensor([2., 0., 5.])
    """
    functions = {"sum": scatter_sum, "mul": scatter_mul, "mean": scatter_mean, "min": scatter_min, "max": scatter_max}
    return _call(reduce, functions, src, index, dim, out, dim_size)  # type: ignore[arg-type]


def _leading(index: Tensor, src: Tensor) -> tuple[Tensor, int]:
    """An index or offsets that cover the first dimensions of `src`, aligned; and the last of those."""
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(f"The index has {index.dim()} dimensions, and src has {src.dim()}")
    return aligned_index(index, src, 0), index.dim() - 1


@fx_leaf
def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The sum of each segment. The arguments and shapes are those of `segment_coo`."""
    return indexed.scatter_sum(src, *_leading(index, src), out, dim_size)


@fx_leaf
def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """The mean of each segment. The arguments and shapes are those of `segment_coo`."""
    return indexed.scatter_mean(src, *_leading(index, src), out, dim_size, "trunc")


@fx_leaf
def segment_min_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Pair:
    """The minimum of each segment, and its position in `src`. The arguments and shapes are those of `segment_coo`."""
    return indexed.scatter_max_or_min(src, *_leading(index, src), out, dim_size, greatest=False)


@fx_leaf
def segment_max_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Pair:
    """The maximum of each segment, and its position in `src`. The arguments and shapes are those of `segment_coo`."""
    return indexed.scatter_max_or_min(src, *_leading(index, src), out, dim_size, greatest=True)


@fx_leaf
def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce the entries of `src` that have the same `index`, which is sorted along its last dimension.

    Args:
        src: [..., N, ...], whose first dimensions are those of `index`.
        index: [..., N].
        out: a tensor of the result's shape, which takes part in the reduction and receives the result.
        dim_size: the number of groups; `index.max() + 1` by default.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Returns:
        [..., dim_size, ...].

    Example:
        >>> import torch
        >>> from tdgraph.scatter import segment_coo
        >>> segment_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([4., 5.])
    """
    functions = {"sum": segment_sum_coo, "mean": segment_mean_coo, "min": segment_min_coo, "max": segment_max_coo}
    return _call(reduce, functions, src, index, out, dim_size)  # type: ignore[arg-type]


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and not torch.jit.is_tracing() and out.shape != result.shape:
        raise ValueError(f"out has the shape {list(out.shape)}, but the result has {list(result.shape)}")
    if out is not None and result.is_floating_point() and not out.is_floating_point():
        raise TypeError(f"out is {out.dtype}, but the result is {result.dtype}")
    return result if out is None else out.copy_(result)


@fx_leaf
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The inverse of `segment_coo`: `src` [..., B, ...] and `index` [..., N] give [..., N, ...]."""
    index, dim = _leading(index, src)
    if not needs_plain_ops() and index.numel() == index.shape[dim]:
        return _into(out, src.index_select(dim, index.reshape(-1)))
    shape = indexed.result_shape(src, index, dim, None, index.shape[dim])
    return _into(out, indexed.gather(src, dim, index.expand(shape)))


def _csr_index(indptr: Tensor, like: Tensor, rows: int) -> tuple[Tensor, int, int]:
    """The aligned segment of each of `rows` rows; the dimension; and the segments, which rows outside all get."""
    dim = _leading(indptr, like)[1]
    if needs_plain_ops():
        return aligned(tracing.ptr_to_index(indptr, rows), like, 0), dim, indptr[..., 1:].shape[-1]
    count = max(indptr.shape[-1] - 1, 0)
    if indptr.is_cpu and not is_traced(indptr) and indptr.numel():
        wrong = ((indptr < 0) | (indptr > rows)).any(-1) | (indptr.diff() < 0).any(-1)
        if wrong.any():
            check_offsets(indptr[wrong][0], rows)
    places = torch.arange(rows, device=indptr.device).expand(*indptr.shape[:-1], rows).contiguous()
    after = torch.searchsorted(indptr.contiguous(), places, right=True)
    return aligned(torch.where(after == 0, count, after - 1), like, 0), dim, count


def _sum_or_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None, name: str) -> Tensor:
    if not needs_plain_ops() and indptr.numel() == indptr.shape[-1] > 0 and src.is_floating_point():
        return _into(out, indexed.by_segments(src, indptr.reshape(-1), _leading(indptr, src)[1], name))
    index, dim, count = _csr_index(indptr, src, src.shape[_leading(indptr, src)[1]])
    args = src.to(indexed.wide_type(src)), index, dim, None, count + 1  # the spare group need not fit
    result = indexed.scatter_sum(*args) if name == "sum" else indexed.scatter_mean(*args, "trunc")
    return _into(out, indexed.narrowed(result.narrow(dim, 0, count).contiguous(), src, None))


def _max_or_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None, greatest: bool) -> Pair:
    index, dim, count = _csr_index(indptr, src, src.shape[_leading(indptr, src)[1]])
    values, args = (
        result.narrow(dim, 0, count)
        for result in indexed.scatter_max_or_min(src, index, dim, None, count + 1, greatest)
    )
    unbeaten = (args == src.shape[dim]) & aligned(indptr[..., 1:] > indptr[..., :-1], src, 0)
    return _into(out, values.masked_fill(unbeaten, indexed.initial_value(src.dtype, greatest))), args.contiguous()


@fx_leaf
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each segment. The arguments and shapes are those of `segment_csr`."""
    return _sum_or_mean_csr(src, indptr, out, "sum")


@fx_leaf
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment. The arguments and shapes are those of `segment_csr`."""
    return _sum_or_mean_csr(src, indptr, out, "mean")


@fx_leaf
def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Pair:
    """The minimum of each segment, and its position in `src`. The arguments and shapes are those of `segment_csr`."""
    return _max_or_min_csr(src, indptr, out, greatest=False)


@fx_leaf
def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Pair:
    """The maximum of each segment, and its position in `src`. The arguments and shapes are those of `segment_csr`."""
    return _max_or_min_csr(src, indptr, out, greatest=True)


@fx_leaf
def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce the segments of `src` that the offsets `indptr` mark, along their last dimension.

    Args:
        src: [..., N, ...], whose first dimensions are those of `indptr`.
        indptr: [..., B + 1].
        out: a tensor of the result's shape, which is overwritten.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Returns:
        [..., B, ...].

    Example:
        >>> import torch
        >>> from tdgraph.scatter import segment_csr
        >>> segment_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        tensor([4., 5.])
    """
    functions = {"sum": segment_sum_csr, "mean": segment_mean_csr, "min": segment_min_csr, "max": segment_max_csr}
    return _call(reduce, functions, src, indptr, out)  # type: ignore[arg-type]


@fx_leaf
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The inverse of `segment_csr`: `src` [..., B, ...] and `indptr` [..., B + 1] give [..., N, ...].

    Rows outside all segments keep the values of `out`, or are 0.
    """
    dim = _leading(indptr, src)[1]
    if needs_plain_ops():
        rows = tracing.greatest(indptr.flatten()[-1:]) if out is None else out.shape[dim]
    else:
        rows = out.shape[dim] if out is not None else int(indptr.flatten()[-1]) if indptr.numel() else 0
        if out is None and indptr.dim() == 1 and indptr.numel():
            return segment_broadcast(src, indptr, rows)
    index, dim, count = _csr_index(indptr, src, rows)
    if not torch.jit.is_tracing() and src.shape[dim] != count:
        raise ValueError(f"src has {src.shape[dim]} entries along dimension {dim}, but indptr has {count} segments")
    result = indexed.with_spare(src, dim).gather(dim, index.expand(indexed.result_shape(src, index, dim, None, rows)))
    return result if out is None else _into(out, torch.where(index == count, out, result))


@fx_leaf
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group. The arguments and shapes are those of `scatter`.

    `unbiased` divides by n - 1. As in torch-scatter, 1e-6 is added to the divisor, and a group's entry of `out` to its
    sum of squares.
    """
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, out, dim_size)[dim]
    dtype = src.dtype if src.is_floating_point() else torch.get_default_dtype()
    src, entries = widened(src.to(dtype)), indexed.counts(index, src, dim, size)
    count = entries.clamp(min=1).to(src.dtype)
    centred = src - _per_entry(indexed.scatter_sum(src, index, dim, None, size) / count, src, index, dim)
    squares = indexed.scatter_sum(centred.square(), index, dim, None, size)
    if out is not None:
        squares = squares + out.masked_fill(entries == 0, 0)
    variance = squares / (((count - 1).clamp(min=1) if unbiased else count) + 1e-6)
    is_flat = variance == 0  # the root has no slope there; like torch.std, take 0
    result = variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(dtype)
    return result if out is None else _into(out, torch.where(entries == 0, out, result))


def _maxima(src: Tensor, index: Tensor, dim: int, size: int, otherwise: float, eps: float = 0) -> Tensor:
    """The maximum of each group, and `otherwise` where nothing is above -inf.

    A result depends on it only through `eps`, so it has a gradient only where that is more than rounding.
    """
    if not src.is_floating_point():
        raise ValueError(f"src must have a floating type, not {src.dtype}")
    start = src.new_full(indexed.result_shape(src, index, dim, None, size), -math.inf)
    top, arg = indexed.arg_max_or_min(src if eps > 1e-12 else src.detach(), index, dim, start, greatest=True)
    return top.masked_fill(arg == src.shape[dim], otherwise)


def _per_entry(values: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return values.gather(dim, index.expand_as(src))


@fx_leaf
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The logsumexp of each group and its entry of `out`. The arguments and shapes are those of `scatter`.

    `eps` is added before the logarithm. Without `out`, an empty group gives 0.
    """
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, out, dim_size)[dim]
    dtype, src = src.dtype, widened(src)
    top = _maxima(src, index, dim, size, -math.inf, eps)
    floor: Tensor | float = eps
    if out is not None:
        stays = (top == -math.inf) | out.isnan() | (out == math.inf)
        start, top = widened(out).masked_fill(stays, 0), top.masked_fill(top == -math.inf, 0)
        rise = (start - top).detach().clamp(min=0).nan_to_num(0, 0)  # a large entry of `out` must not overflow
        top, floor = top + rise, eps * (-rise).exp()
    centred = src - _per_entry(top, src, index, dim)
    sums = indexed.scatter_sum(centred.masked_fill(centred.isnan(), -math.inf).exp(), index, dim, None, size)
    if out is not None:
        sums = sums + (start - top).exp()
    result = ((sums + floor).log() + top).to(dtype).nan_to_num(neginf=0.0)
    return result if out is None else _into(out, torch.where(stays, out, result))


@fx_leaf
def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax within each group, of the shape of `src`. The arguments are those of `scatter`."""
    index = aligned_index(index, src, dim)
    if (ptr := indexed.sorted_offsets(src, index, dim, dim_size)) is not None:
        result = segment_softmax(src, ptr)
        if not math.isnan(result.detach().sum()):  # +inf must make its whole group NaN, and there it does not
            return result
    size, dtype, src = indexed.result_shape(src, index, dim, None, dim_size)[dim], src.dtype, widened(src)
    weights = (src - _per_entry(_maxima(src, index, dim, size, 0), src, index, dim)).exp()
    return (weights / _per_entry(indexed.scatter_sum(weights, index, dim, None, size), src, index, dim)).to(dtype)


@fx_leaf
def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`, of the shape of `src`. `eps` is added to each group's sum before it."""
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, None, dim_size)[dim]
    dtype, src = src.dtype, widened(src)
    centred = src - _per_entry(_maxima(src, index, dim, size, 0, eps), src, index, dim)
    logs = (indexed.scatter_sum(centred.exp(), index, dim, None, size) + eps).log()
    return (centred - _per_entry(logs, src, index, dim)).to(dtype)


scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr
