"""`search` on CUDA. One program takes one target through its candidates (see ../cells.py), LANES at a time.

A first launch counts the sources within the cutoff, and a second writes them. If the cap bites, or there is no
cutoff, each program keeps its nearest in registers instead, and swaps the worst of them for each better one.
"""

from __future__ import annotations

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import cells

LANES = tl.constexpr(64)
MAX_CAP = 256  # the nearest that fit in registers
INF = tl.constexpr(math.inf)
NONE = tl.constexpr(1 << 62)


def as_bits(value: float) -> int:
    """Triton would pass a Python float as float32."""
    return struct.unpack("q", struct.pack("d", value))[0]


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _squares(
    x: tl.tensor, y: tl.tensor, names: tl.tensor, place: tl.tensor, stop: tl.tensor, rule: tl.tuple
) -> tl.tuple:
    """The next candidates, and their squared distances, which are infinite for those that do not count."""
    target, width, limit, skipped = rule
    at = place + tl.arange(0, LANES)
    source = tl.load(names + at, at < stop, 0)
    squares, axis = tl.zeros((LANES,), tl.float64), 0
    while axis < width:
        gap = tl.load(x + source * width + axis, at < stop, 0) - tl.load(y + target * width + axis)
        squares += gap * gap
        axis += 1
    return source, tl.where((at < stop) & (squares < limit) & (source != skipped), squares, INF)


@triton.jit(do_not_specialize=["width", "runs", "limit", "skip_self", "count"])
def within_kernel(
    x: tl.tensor, y: tl.tensor, names: tl.tensor, starts: tl.tensor, stops: tl.tensor,
    width: tl.tensor, runs: tl.tensor, limit: tl.tensor, skip_self: tl.tensor,
    ends: tl.tensor, index: tl.tensor, count: tl.tensor, FILL: tl.constexpr,
) -> None:  # fmt: skip
    """It stores each target's number of edges in `ends`; with FILL, it takes their running sum from there."""
    target, run = tl.program_id(0).to(tl.int64), 0
    rule = target, width, from_bits(limit), tl.where(skip_self != 0, target, -1)
    found = tl.load(ends + target - 1, target > 0, 0) if FILL else tl.zeros((), tl.int64)
    while run < runs:
        place, stop = tl.load(starts + target * runs + run), tl.load(stops + target * runs + run)
        while place < stop:
            source, squares = _squares(x, y, names, place, stop, rule)
            is_near = (squares < INF).to(tl.int32)
            if FILL:
                slot = found + tl.cumsum(is_near, 0) - 1
                tl.store(index + slot, source, (is_near > 0) & (slot < count))
                tl.store(index + count + slot, target + source * 0, (is_near > 0) & (slot < count))
            found += tl.sum(is_near, 0)
            place += LANES
        run += 1
    if not FILL:
        tl.store(ends + target, found)


@triton.jit(do_not_specialize=["width", "runs", "limit", "skip_self", "cap"])
def nearest_kernel(
    x: tl.tensor, y: tl.tensor, names: tl.tensor, starts: tl.tensor, stops: tl.tensor,
    width: tl.tensor, runs: tl.tensor, limit: tl.tensor, skip_self: tl.tensor,
    out: tl.tensor, cap: tl.tensor, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` [targets, cap] gets the nearest sources in any order, and NONE or more where there are too few."""
    target, run, slot = tl.program_id(0).to(tl.int64), 0, tl.arange(0, SLOTS)
    rule = target, width, from_bits(limit), tl.where(skip_self != 0, target, -1)
    best, kept = tl.where(slot < cap, INF, -1.0).to(tl.float64), slot.to(tl.int64) + NONE
    while run < runs:
        place, stop = tl.load(starts + target * runs + run), tl.load(stops + target * runs + run)
        while place < stop:
            source, squares = _squares(x, y, names, place, stop, rule)
            least = tl.min(squares, 0)
            while (least < INF) & (least <= tl.max(best, 0)):
                worst = tl.max(best, 0)
                leaving, coming = (
                    tl.max(tl.where(best == worst, kept, -1), 0),
                    tl.min(tl.where(squares == least, source, NONE), 0),
                )
                swaps = kept == tl.where((least < worst) | (coming < leaving), leaving, -1)
                best, kept = tl.where(swaps, least, best), tl.where(swaps, coming, kept)
                squares = tl.where(source == coming, INF, squares)
                least = tl.min(squares, 0)
            place += LANES
        run += 1
    tl.store(out + target * cap + slot, kept, slot < cap)


def search(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool
) -> tuple[Tensor, bool] | None:
    """None if a cap that bites is too large."""
    names, starts, stops = (each.contiguous() for each in cells.candidates(x, y, ptr_x, ptr_y, cutoff))
    shared = x, y, names, starts, stops, x.shape[1], starts.shape[1], as_bits(cutoff * cutoff), int(skip_self)
    with torch.cuda.device_of(x):
        counts = (stops - starts).sum(1) - int(skip_self)
        if cutoff < math.inf:
            within_kernel[(len(y),)](*shared, counts, counts, 0, False, num_warps=1)
        ends = counts.cumsum(0)
        most, count = torch.stack([counts.max(), ends[-1]]).tolist()
        if most <= cap:
            index = ends.new_empty(2, count)
            within_kernel[(len(y),)](*shared, ends, index if count else ends, count, True, num_warps=1)
            if len(x) > cells.ALL_PAIRS and not (names[1:] > names[:-1]).all():
                index[0] = (index[1] * len(x) + index[0]).sort()[0] % len(x)
            return index, False
        if not 0 < cap <= MAX_CAP:
            return None
        nearest = ends.new_empty(len(y), cap)
        nearest_kernel[(len(y),)](*shared, nearest, cap, max(triton.next_power_of_2(cap), 32), num_warps=1)
    nearest = nearest.sort(1)[0]
    target, slot = (nearest < NONE.value).nonzero().T
    return torch.stack([nearest[target, slot], target]), True
