"""Farthest point sampling."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.kernels.cells import ptr_to_index
from tdgraph.ops.recorded import as_operator, buffer, check_covered, device_kernel, fill, real_rows, size_and_fault
from tdgraph.ops.search import as_points, padded_points, squared_lengths


def farthest_points(x: Tensor, ptr: Tensor, counts: Tensor, firsts: Tensor) -> Tensor:
    """`counts` different points of each graph. After the place `firsts`, each is the farthest from those before.

    `x` and `ptr` are as for `search`. Of equally far points, the first is taken.
    """
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    out = ptr.new_empty(int(offsets[-1]))
    if not len(out):
        return out
    if kernel := kernels.eager_kernel("fps", x):
        kernel.farthest_points(x, ptr, offsets, firsts, out)
        return out
    graph, rows = ptr_to_index(ptr, len(x)), torch.arange(len(x), device=x.device)
    nearest, latest = x.new_full((len(x),), torch.inf), ptr[:-1] + firsts
    for step in range(int(counts.max())):
        out[offsets[:-1][counts > step] + step] = latest[counts > step]
        centres = latest[graph]
        nearest = torch.where(rows == centres, -1, nearest.minimum(squared_lengths(x - x[centres])))
        most = nearest.new_full(counts.shape, -1).scatter_reduce(0, graph, nearest, "amax")
        latest = ptr[1:].scatter_reduce(0, graph, torch.where(nearest == most[graph], rows, len(x)), "amin")
    return out


def _within(ptr: Tensor, counts: Tensor, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """`counts` and `firsts`, made to fit their graphs."""
    sizes = ptr.diff()
    return counts.minimum(sizes).clamp(min=0), firsts.minimum(sizes - 1).clamp(min=0)


@as_operator("farthest_points")
def recorded_farthest_points(x: Tensor, ptr: Tensor, counts: Tensor, firsts: Tensor) -> Tensor:
    """`farthest_points`, for points [N, D] of any type."""
    check_covered(ptr, len(x))
    return farthest_points(as_points(x, "x", ptr), ptr, *_within(ptr, counts, firsts))


@as_operator("padded_farthest_points", lambda x, *rest: (buffer(x, rest[-1]), *size_and_fault(x, 0)))
def padded_farthest_points(
    x: Tensor, ptr: Tensor, counts: Tensor, firsts: Tensor, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows past the last offset are padding."""
    out = ptr.new_zeros(capacity)
    if kernel := device_kernel("fps", x):
        points, ptr, fault = padded_points(x, ptr)
        counts, firsts = _within(ptr, counts, firsts)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        if len(x) and len(counts):
            kernel.farthest_points(points, ptr, offsets.clamp(max=capacity), firsts, out)
        return out, offsets[-1].clone(), fault.long()
    try:
        points = as_points(x[: real_rows(ptr, len(x))], "x", ptr)
    except ValueError:
        return out, *size_and_fault(x, None)
    fill(out, chosen := farthest_points(points, ptr, *_within(ptr, counts, firsts)), 0)
    return out, *size_and_fault(x, len(chosen))
