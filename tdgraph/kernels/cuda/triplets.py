"""`triplets` on CUDA. One program takes one edge ji through the edges into j: first to count, then to write."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

LANES = tl.constexpr(32)


@triton.jit(do_not_specialize=["E", "width", "count"])
def triplets_kernel(
    index: tl.tensor, shifts: tl.tensor, order: tl.tensor, ptr: tl.tensor, E: tl.tensor, width: tl.tensor,
    ends: tl.tensor, out: tl.tensor, count: tl.tensor, FILL: tl.constexpr,
) -> None:  # fmt: skip
    """Count the paths that end in one edge, or with FILL write them.

    Args:
        index: int64 [2, E].
        shifts: int64 [E, width], where `width` may be 0.
        order: int64 [E], the edges by target and then by source.
        ptr: int64 [nodes + 1], the offsets of each target's edges in `order`.
        ends: int64 [E]. It gets each edge's number of paths; with FILL, it holds their running sum.
        out: int64 [5, count], to fill with FILL: i, j, k, kj and ji.
    """
    ji = tl.program_id(0).to(tl.int64)
    j, i = tl.load(index + ji), tl.load(index + E + ji)
    place, stop = tl.load(ptr + j), tl.load(ptr + j + 1)
    found = tl.load(ends + ji - 1, ji > 0, 0) if FILL else tl.zeros((), tl.int64)
    while place < stop:
        at = place + tl.arange(0, LANES)
        kj = tl.load(order + at, at < stop, 0)
        k, axis = tl.load(index + kj), 0
        is_other = k != i
        while axis < width:
            is_other |= tl.load(shifts + kj * width + axis) != -tl.load(shifts + ji * width + axis)
            axis += 1
        is_other &= at < stop
        if FILL:
            slot, values = found + tl.cumsum(is_other.to(tl.int32), 0) - 1, (i + k * 0, j + k * 0, k, kj, ji + k * 0)
            for row in tl.static_range(5):
                tl.store(out + row * count.to(tl.int64) + slot, values[row], is_other & (slot < count))
        found += tl.sum(is_other.to(tl.int32), 0)
        place += LANES
    if not FILL:
        tl.store(ends + ji, found)


def triplets(index: Tensor, shifts: Tensor, order: Tensor, ptr: Tensor, out: Tensor | None) -> Tensor:
    """It leaves `out` alone."""
    return padded_triplets(index, shifts, order, ptr, None)[0]


def padded_triplets(
    index: Tensor, shifts: Tensor, order: Tensor, ptr: Tensor, capacity: int | None
) -> tuple[Tensor, Tensor]:
    """The first `capacity` paths, or all; and the running sum of each edge's paths."""
    shared, ends = (index, shifts, order, ptr, *shifts.shape), torch.empty_like(order)
    with torch.cuda.device_of(index):
        triplets_kernel[(len(order),)](*shared, ends, ends, 0, False, num_warps=1)
        ends = ends.cumsum(0)
        out = ends.new_empty(5, int(ends[-1])) if capacity is None else ends.new_zeros(5, capacity)
        triplets_kernel[(len(order),)](*shared, ends, out, out.shape[1], True, num_warps=1)
    return out, ends
