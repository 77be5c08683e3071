"""The part of `segment_reduce` that torch-scatter can do: sums, and max and min without their gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import torch_scatter
from torch import Tensor

from tdgraph.kernels import statistics
from tdgraph.kernels.statistics import MAX, SUM, Stats, accumulator, check_offsets

VARIANTS = ("sum",)


def _safe(ptr: Tensor, rows: int) -> Tensor:
    """torch-scatter trusts its offsets, and takes int64 only."""
    if ptr.is_cpu:
        check_offsets(ptr, rows)
    return ptr.long().clamp(0, rows).cummax(0).values


def reduce_stats(x: Tensor, ptr: Tensor, want: Sequence[int]) -> Stats:
    (stat,) = want
    x, ptr = x.to(accumulator(x.dtype)), _safe(ptr, x.shape[0])
    if ptr.shape[0] == 1 or not x.numel():  # it divides by these sizes
        return {stat: x.new_zeros((ptr.shape[0] - 1, x.shape[1]))}
    if stat == SUM:
        return {SUM: torch_scatter.segment_sum_csr(x, ptr)}
    sign = 1 if stat == MAX else -1
    top = torch_scatter.segment_max_csr(x * sign, ptr)[0]
    # It skips NaN, and finds no maximum among values that are all -inf.
    above = torch_scatter.segment_sum_csr(x.where(x.isnan(), x * sign > -math.inf), ptr)
    top = top.masked_fill((above == 0) & (ptr.diff() > 0)[:, None], -math.inf)
    return {stat: top.masked_fill(above.isnan(), math.nan) * sign}


def broadcast_grads(
    x: None, ptr: Tensor, stats: Stats, grads: Stats, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    out, ptr = grads[SUM].new_zeros(shape), _safe(ptr, shape[0])
    if out.numel() and grads[SUM].numel():
        torch_scatter.gather_csr(grads[SUM], ptr, out)
    return out.to(dtype)


forward = functools.partial(statistics.forward, reduce_stats)
backward = functools.partial(statistics.backward, broadcast_grads)
