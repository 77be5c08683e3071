"""`farthest_points` on CUDA. One program takes one graph, and each of its threads keeps to the same points."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels.cuda.search import UNFUSED

LANES = tl.constexpr(1024)


@triton.jit(do_not_specialize=["N", "width"])
def fps_kernel(
    axes: tl.tensor, ptr: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, nearest: tl.tensor, out: tl.tensor,
    N: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """Choose the points of one graph.

    Args:
        axes: float64 [width, N], the points by coordinate.
        ptr: int64 [B + 1], the offsets of the graphs' points.
        offsets: int64 [B + 1], the offsets of the graphs' choices in `out`.
        firsts: int64 [B], the first choice, counted within its graph.
        nearest: float64 [N], infinite at first: each point's squared distance from the nearest choice.
        out: int64 [offsets[-1]], to fill.
    """
    graph = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(ptr + graph), tl.load(ptr + graph + 1)
    slot, end, latest = tl.load(offsets + graph), tl.load(offsets + graph + 1), start + tl.load(firsts + graph)
    while slot < end:
        tl.store(out + slot, latest)
        place, most, farthest = start, tl.full((), -2, tl.float64), latest
        while place < stop:
            at = place + tl.arange(0, LANES)
            squares, axis = tl.zeros((LANES,), tl.float64), tl.zeros((), tl.int64)
            while axis < width:
                gap = tl.load(axes + axis * N + at, at < stop, 0) - tl.load(axes + axis * N + latest)
                squares += gap * gap
                axis += 1
            squares = tl.where(at == latest, -1, tl.minimum(squares, tl.load(nearest + at, at < stop, -2)))
            tl.store(nearest + at, squares, at < stop)
            top = tl.max(squares, 0)
            farthest = tl.where(top > most, tl.min(tl.where(squares == top, at, stop - 1), 0), farthest)
            most = tl.maximum(most, top)
            place += LANES
        tl.debug_barrier()
        latest, slot = farthest, slot + 1


def farthest_points(x: Tensor, ptr: Tensor, offsets: Tensor, firsts: Tensor, out: Tensor) -> None:
    nearest = x.new_full((len(x),), torch.inf)
    with torch.cuda.device_of(x):
        fps_kernel[(len(firsts),)](
            x.T.contiguous(), ptr, offsets, firsts, nearest, out, *x.shape, num_warps=8, **UNFUSED
        )
