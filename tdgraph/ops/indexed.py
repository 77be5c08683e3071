"""Reductions by an index along any dimension, with torch-scatter's conventions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import assert_on_device, is_plain_eager, needs_plain_ops, unwatched
from tdgraph.ops import tracing
from tdgraph.ops.checks import is_half
from tdgraph.ops.grouping import offsets_if_sorted
from tdgraph.ops.reduce import segment_reduce

_NUMBA_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32)
SMALL_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8)


def aligned(index: Tensor, like: Tensor, dim: int) -> Tensor:
    """`index` with as many dimensions as `like`. A vector lies along `dim`; any other starts at dimension 0."""
    before = dim % like.dim() if index.dim() == 1 else 0
    return index.reshape((*(1,) * before, *index.shape, *(1,) * (like.dim() - before - index.dim())))


def aligned_index(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """`aligned`, checked, and as int64: torch's `gather` misreads an int32 index that was expanded."""
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"The index must be int64 or int32, not {index.dtype}")
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"dim is {dim}, but src has {src.dim()} dimensions")
    return aligned(index.long(), src, dim)


def vector_of(index: Tensor, src: Tensor, dim: int) -> Tensor | None:
    """An aligned `index` as a vector along `dim`, if it is the same in every other dimension, and kernels may run."""
    if needs_plain_ops():
        return None
    return index.reshape(-1) if index.numel() == index.shape[dim] == src.shape[dim] else None


def result_shape(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> list[int]:
    shape = list(src.shape if out is None else out.shape)
    if out is None and needs_plain_ops():
        shape[dim] = tracing.group_count(index, size)
    elif out is None:
        size = int(size) if isinstance(size, Tensor) else size
        shape[dim] = size if size is not None else int(index.max()) + 1 if index.numel() else 0
    return shape


def by_segments(src: Tensor, ptr: Tensor, dim: int, name: str) -> Tensor:
    if dim % src.dim():
        return segment_reduce(src.movedim(dim, 0), ptr, name).movedim(0, dim).contiguous()
    return segment_reduce(src, ptr, name)


def sorted_offsets(src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor | None:
    """Offsets with which the segment kernels would beat a scatter."""
    vector = vector_of(index, src, dim)
    leading = not dim % src.dim() and src.is_floating_point()
    return offsets_if_sorted(vector, size) if vector is not None and leading else None


def wide_type(src: Tensor) -> torch.dtype:
    """The dtype in which `src` is added up."""
    return torch.float32 if is_half(src) else torch.int64 if src.dtype in SMALL_INTEGERS else src.dtype


def check_out(src: Tensor, out: Tensor | None) -> None:
    if out is not None and out.dtype is not src.dtype:
        raise TypeError(f"out is {out.dtype}, but src is {src.dtype}")


def narrowed(result: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    """A wide `result` in the dtype of `src`, and in `out` if there is one. An integer must not wrap around."""
    if src.dtype in SMALL_INTEGERS and not needs_plain_ops():
        limits = torch.iinfo(src.dtype)
        fits = ((result >= limits.min) & (result <= limits.max)).all()
        message = f"The result does not fit {src.dtype}. Pass src.long()."
        if not (src.is_cpu and is_plain_eager(src)):
            assert_on_device(fits, message)
        elif not fits:
            raise OverflowError(message)
    return result.to(src.dtype) if out is None else out.copy_(result)


def scatter_sum(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    """The sum of each group, added to `out`. `index` is aligned."""
    if out is None and (ptr := sorted_offsets(src, index, dim, size)) is not None:
        return segment_reduce(src, ptr, "sum")
    check_out(src, out)
    if (wide := wide_type(src)) is not src.dtype:
        return narrowed(scatter_sum(src.to(wide), index, dim, None if out is None else out.to(wide), size), src, out)
    if out is None:
        out = src.new_zeros(result_shape(src, index, dim, None, size))
        if needs_plain_ops():
            return out.scatter_add(dim, index.expand_as(src), src)
    return out.scatter_add_(dim, index.expand_as(src), src)


def counts(index: Tensor, src: Tensor, dim: int, size: int) -> Tensor:
    """The int64 size of each group, shaped to broadcast against a result."""
    index = index.expand([src.shape[d] if d == dim % src.dim() else -1 for d in range(src.dim())])
    zeros = index.new_zeros(result_shape(index, index, dim, None, size), dtype=torch.int64)
    return zeros.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))


def scatter_mean(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, rounding: str) -> Tensor:
    """`out` plus the sum, divided by the count. Integers are rounded by `rounding`."""
    if out is None and (ptr := sorted_offsets(src, index, dim, size)) is not None:
        return segment_reduce(src, ptr, "mean")
    check_out(src, out)
    if (wide := wide_type(src)) is not src.dtype:
        return narrowed(
            scatter_mean(src.to(wide), index, dim, None if out is None else out.to(wide), size, rounding), src, out
        )
    result = scatter_sum(src, index, dim, out, size)
    count = counts(index, src, dim, result.shape[dim]).clamp(min=1)
    return result.div_(count, rounding_mode=None if result.is_floating_point() else rounding)


def initial_value(dtype: torch.dtype, greatest: bool) -> float:
    """The finite value that a search for the maximum or minimum starts from."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if greatest else limits.max


def gather(src: Tensor, dim: int, index: Tensor) -> Tensor:
    """`src.gather`, after which `src` may be written to. torch's own keeps it for the backward pass."""
    if needs_plain_ops():
        return src.clone().gather(dim, index)
    return (unwatched(src) if src.requires_grad else src).gather(dim, index)


def scatter_max_or_min(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, greatest: bool
) -> tuple[Tensor, Tensor]:
    """Each group's maximum or minimum, and its first position, which alone gets the gradient. NaN never wins.

    Where nothing beats `out`, the place is `src.shape[dim]` and the value is that of `out`, or 0 without one.
    """
    shape, rows = result_shape(src, index, dim, out, size), src.shape[dim]
    start = src.new_full(shape, initial_value(src.dtype, greatest)) if out is None else out.detach().clone()
    taken, arg = arg_max_or_min(src, index, dim, start, greatest, takes_ties=out is None)
    if out is None:
        return taken.masked_fill(arg == rows, 0), arg
    return out.copy_(torch.where(arg == rows, out, taken)), arg


def arg_max_or_min(
    src: Tensor, index: Tensor, dim: int, start: Tensor, greatest: bool, takes_ties: bool = False
) -> tuple[Tensor, Tensor]:
    """As `scatter_max_or_min`, with any value where nothing beats `start`, which it may overwrite.

    With `takes_ties`, an entry need only equal `start`.
    """
    shape, rows, fixed = start.shape, src.shape[dim], src.detach()
    vector = vector_of(index, src, dim)
    rest = src.movedim(dim, 0).shape[1:]
    fits = vector is not None and start.movedim(dim, 0).shape[1:] == rest and start.dtype is src.dtype
    kernel = vector is not None and kernels.eager_kernel("index", vector) and kernels.eager_kernel("index", fixed)
    if vector is not None and kernel and fits and src.dtype in _NUMBA_TYPES:
        x, best = (
            tensor.movedim(dim, 0).reshape(tensor.shape[dim], math.prod(rest)).contiguous() for tensor in (fixed, start)
        )
        found = kernel.arg_max_or_min(x.numpy(), vector.contiguous().numpy(), best.numpy(), greatest, takes_ties)
        arg = torch.from_numpy(found).view(shape[dim], *rest).movedim(0, dim).contiguous()
    else:
        index = index.expand_as(src)
        clean = fixed.masked_fill(fixed != fixed, initial_value(src.dtype, greatest))
        best = start.scatter_reduce(dim, index, clean, "amax" if greatest else "amin")
        hits = fixed == best.gather(dim, index)
        hits = hits if takes_ties else hits & (best != start).gather(dim, index)
        places = torch.where(hits, aligned(torch.arange(rows, device=src.device), src, dim), rows)
        arg = (places.new_zeros(shape) + rows).scatter_reduce(dim, index, places, "amin")
    if needs_plain_ops() or not rows:
        return with_spare(src, dim).gather(dim, arg.clone()), arg  # the caller may write to `arg`
    return gather(src, dim, arg.clamp(max=rows - 1)), arg


def with_spare(src: Tensor, dim: int) -> Tensor:
    """`src` with one more entry along `dim`, of zeros."""
    shape = list(src.shape)
    shape[dim] = 1
    return torch.cat([src, src.new_zeros(shape)], dim)
