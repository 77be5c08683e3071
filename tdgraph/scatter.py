"""torch-scatter's functions, with its signatures and results, and nothing to build.

    from tdgraph.scatter import scatter, scatter_max, segment_csr

Its conventions hold here, not those of `tdgraph.ops`: the first extreme of a group gets all the gradient, NaN
is no extreme, and an empty group gives 0 with the place `src.size(dim)`. `scatter_*` and `*_coo` take `out`
into account, and `*_csr` overwrite it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdgraph.kernels.stats import check_offsets
from tdgraph.ops import indexed, segment_broadcast, segment_softmax
from tdgraph.ops.indexed import aligned, aligned_index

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


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Add the entries of `src` along `dim` into the places `index`, which broadcasts against it."""
    return indexed.total(src, aligned_index(index, src, dim), dim, out, dim_size)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    start = src.new_ones(indexed.result_shape(src, index, dim, None, dim_size)) if out is None else out.clone()
    result = start.scatter_reduce(dim, aligned_index(index, src, dim).expand_as(src), src, "prod")
    return result if out is None else out.copy_(result)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return indexed.mean(src, aligned_index(index, src, dim), dim, out, dim_size, "floor")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Pair:
    return indexed.extreme(src, aligned_index(index, src, dim), dim, out, dim_size, greatest=False)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Pair:
    return indexed.extreme(src, aligned_index(index, src, dim), dim, out, dim_size, greatest=True)


def _call(reduce: str, functions: dict[str, Callable[..., Any]], *args: Any) -> Tensor:
    if reduce not in functions and reduce != "add":
        raise ValueError(f"reduce is {reduce!r}; it must be one of {', '.join(functions)}")
    result = functions["sum" if reduce == "add" else reduce](*args)
    return result[0] if reduce in ("min", "max") else result


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    functions = {"sum": scatter_sum, "mul": scatter_mul, "mean": scatter_mean, "min": scatter_min, "max": scatter_max}
    return _call(reduce, functions, src, index, dim, out, dim_size)  # type: ignore[arg-type]


def _leading(index: Tensor, src: Tensor) -> tuple[Tensor, int]:
    """An index or offsets that cover the first dimensions of `src`, aligned; and the last of those."""
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(f"The index has {index.dim()} dimensions, and src has {src.dim()}")
    return aligned_index(index, src, 0), index.dim() - 1


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """As `scatter_sum` along the last dimension of a sorted `index`."""
    return indexed.total(src, *_leading(index, src), out, dim_size)


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return indexed.mean(src, *_leading(index, src), out, dim_size, "trunc")


def segment_min_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Pair:
    return indexed.extreme(src, *_leading(index, src), out, dim_size, greatest=False)


def segment_max_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Pair:
    return indexed.extreme(src, *_leading(index, src), out, dim_size, greatest=True)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    functions = {"sum": segment_sum_coo, "mean": segment_mean_coo, "min": segment_min_coo, "max": segment_max_coo}
    return _call(reduce, functions, src, index, out, dim_size)  # type: ignore[arg-type]


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has the shape {list(out.shape)}, but the result has {list(result.shape)}")
    return result if out is None else out.copy_(result)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The inverse of `segment_coo`."""
    index, dim = _leading(index, src)
    if index.numel() == index.shape[dim]:
        return _into(out, src.index_select(dim, index.reshape(-1)))
    return _into(out, src.gather(dim, index.expand(indexed.result_shape(src, index, dim, None, index.shape[dim]))))


def _owners(indptr: Tensor, like: Tensor, rows: int) -> tuple[Tensor, int, int]:
    """The aligned segment of each of `rows` rows; the dimension; and the segments, which rows outside all get."""
    dim, count = _leading(indptr, like)[1], max(indptr.shape[-1] - 1, 0)
    if indptr.is_cpu and not torch.compiler.is_compiling() and indptr.numel():
        wrong = ((indptr < 0) | (indptr > rows)).any(-1) | (indptr.diff() < 0).any(-1)
        if wrong.any():
            check_offsets(indptr[wrong][0], rows)
    places = torch.arange(rows, device=indptr.device).expand(*indptr.shape[:-1], rows).contiguous()
    after = torch.searchsorted(indptr.contiguous(), places, right=True)
    return aligned(torch.where(after == 0, count, after - 1), like, 0), dim, count


def _average_csr(src: Tensor, indptr: Tensor, out: Tensor | None, name: str) -> Tensor:
    if indptr.numel() == indptr.shape[-1] > 0 and src.is_floating_point():
        return _into(out, indexed.by_segments(src, indptr.reshape(-1), _leading(indptr, src)[1], name))
    index, dim, count = _owners(indptr, src, src.shape[_leading(indptr, src)[1]])
    args = src, index, dim, None, count + 1
    result = indexed.total(*args) if name == "sum" else indexed.mean(*args, "trunc")
    return _into(out, result.narrow(dim, 0, count).contiguous())


def _extreme_csr(src: Tensor, indptr: Tensor, out: Tensor | None, greatest: bool) -> Pair:
    index, dim, count = _owners(indptr, src, src.shape[_leading(indptr, src)[1]])
    values, args = (each.narrow(dim, 0, count) for each in indexed.extreme(src, index, dim, None, count + 1, greatest))
    unbeaten = (args == src.shape[dim]) & aligned(indptr.diff() > 0, src, 0)
    return _into(out, values.masked_fill(unbeaten, indexed.worst(src.dtype, greatest))), args.contiguous()


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sum the runs that the offsets `indptr` mark, along its last dimension."""
    return _average_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _average_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Pair:
    return _extreme_csr(src, indptr, out, greatest=False)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Pair:
    return _extreme_csr(src, indptr, out, greatest=True)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    functions = {"sum": segment_sum_csr, "mean": segment_mean_csr, "min": segment_min_csr, "max": segment_max_csr}
    return _call(reduce, functions, src, indptr, out)  # type: ignore[arg-type]


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The inverse of `segment_csr`. Rows outside all runs keep the values of `out`, or are 0."""
    dim = _leading(indptr, src)[1]
    rows = out.shape[dim] if out is not None else int(indptr.flatten()[-1]) if indptr.numel() else 0
    if out is None and indptr.dim() == 1 and indptr.numel():
        return segment_broadcast(src, indptr, rows)
    index, dim, count = _owners(indptr, src, rows)
    if src.shape[dim] != count:
        raise ValueError(f"src has {src.shape[dim]} entries along dimension {dim}, but indptr has {count} segments")
    spare = src.new_zeros(indexed.result_shape(src, index, dim, None, 1))
    result = torch.cat([src, spare], dim).gather(dim, index.expand(indexed.result_shape(src, index, dim, None, rows)))
    return result if out is None else _into(out, torch.where(index == count, out, result))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group. As in torch-scatter, 1e-6 is added to the divisor."""
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, out, dim_size)[dim]
    count = indexed.counts(index, src, dim, size).clamp(min=1).to(src.dtype)
    centred = src - (indexed.total(src, index, dim, None, size) / count).gather(dim, index.expand_as(src))
    squares = indexed.total(centred.square(), index, dim, out, size)
    return (squares / (((count - 1).clamp(min=1) if unbiased else count) + 1e-6)).sqrt()


def _centred(src: Tensor, index: Tensor, dim: int, size: int) -> tuple[Tensor, Tensor]:
    """`src` less the maximum of its group, and those maxima, which are -inf for an empty group."""
    if not src.is_floating_point():
        raise ValueError(f"src must have a floating type, not {src.dtype}")
    top = src.new_full(indexed.result_shape(src, index, dim, None, size), -math.inf)
    top = indexed.extreme(src.detach(), index, dim, top, None, greatest=True)[0]
    return src - top.gather(dim, index.expand_as(src)), top


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The logsumexp of each group and its entry of `out`; 0 for an empty group."""
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, out, dim_size)[dim]
    centred, top = _centred(src, index, dim, size)
    if out is not None:  # a large entry of it must not overflow
        rise = (out.detach() - top).clamp(min=0).nan_to_num(0, 0)
        centred, top = centred - rise.gather(dim, index.expand_as(src)), top + rise
    sums = indexed.total(centred.masked_fill(centred.isnan(), -math.inf).exp(), index, dim, None, size)
    if out is not None:
        sums = sums + (out - top).exp()
    return _into(out, ((sums + eps).log() + top).nan_to_num(neginf=0.0))


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    index = aligned_index(index, src, dim)
    if (ptr := indexed.sorted_offsets(src, index, dim, dim_size)) is not None:
        return segment_softmax(src, ptr)
    size = indexed.result_shape(src, index, dim, None, dim_size)[dim]
    weights = _centred(src, index, dim, size)[0].exp()
    return weights / indexed.total(weights, index, dim, None, size).gather(dim, index.expand_as(src))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    index, size = aligned_index(index, src, dim), indexed.result_shape(src, index, dim, None, dim_size)[dim]
    centred = _centred(src, index, dim, size)[0]
    return centred - (indexed.total(centred.exp(), index, dim, None, size) + eps).log().gather(
        dim, index.expand_as(src)
    )


scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr
