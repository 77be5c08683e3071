"""Farthest point sampling."""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.kernels.cells import owners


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
    graph, rows = owners(ptr, len(x)), torch.arange(len(x), device=x.device)
    nearest, latest = x.new_full((len(x),), torch.inf), ptr[:-1] + firsts
    for step in range(int(counts.max())):
        out[offsets[:-1][counts > step] + step] = latest[counts > step]
        centres = latest[graph]
        nearest = torch.where(rows == centres, -1, nearest.minimum((x - x[centres]).square().sum(1)))
        most = nearest.new_full(counts.shape, -1).scatter_reduce(0, graph, nearest, "amax")
        latest = ptr[1:].scatter_reduce(0, graph, torch.where(nearest == most[graph], rows, len(x)), "amin")
    return out
