"""`search` on CUDA. One program takes one target through its candidates (see ../cells.py), LANES at a time.

A first launch counts the sources within the cutoff, and a second writes them. If the cap bites, or there is no
cutoff, each program keeps its nearest in registers instead, and swaps the worst of them for each better one.
Where the host must not learn whether the cap bites, the first launch finds each target's farthest source by bisection.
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
UNFUSED = {"enable_fp_fusion": False}  # a fused multiply-add rounds otherwise than the CPU, and so breaks other ties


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


@triton.jit
def between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """At least `low`, and less than `high`."""
    middle = low + (high - low) * 0.5
    return tl.where(middle < high, middle, low)


@triton.jit
def _is_within(source: tl.tensor, squares: tl.tensor, bound: tl.tensor, last: tl.tensor) -> tl.tensor:
    return (squares < bound) | ((squares == bound) & (source <= last))


@triton.jit
def _count_within(given: tl.tuple, rule: tl.tuple, bound: tl.tensor, last: tl.tensor) -> tl.tuple:
    """How many sources are nearer than `bound`, or that near and at most `last`; and the squares on either side."""
    x, y, names, starts, stops, runs = given
    found, run = tl.zeros((), tl.int64), 0
    below, above = tl.zeros((), tl.float64), tl.full((), INF, tl.float64)
    while run < runs:
        place, stop = tl.load(starts + rule[0] * runs + run), tl.load(stops + rule[0] * runs + run)
        while place < stop:
            source, squares = _squares(x, y, names, place, stop, rule)
            is_within = _is_within(source, squares, bound, last)
            found += tl.sum(is_within.to(tl.int32), 0)
            below = tl.maximum(below, tl.max(tl.where(is_within, squares, 0), 0))
            above = tl.minimum(above, tl.min(tl.where(is_within, INF, squares), 0))
            place += LANES
        run += 1
    return found, below, above


@triton.jit
def _farthest_kept(given: tl.tuple, rule: tl.tuple, cap: tl.tensor, sources: tl.tensor) -> tl.tuple:
    """The number of a target's edges, and the `bound` and the `last` that just those are within."""
    low, first, last = tl.zeros((), tl.float64), tl.zeros((), tl.int64), sources.to(tl.int64)
    found, high, _ = _count_within(given, rule, tl.full((), INF, tl.float64), first - 1)
    while (found > cap) & (low < high):
        count, below, above = _count_within(given, rule, between(low, high), last)
        is_enough = count >= cap
        low, high = tl.where(is_enough, low, above), tl.where(is_enough, below, high)
        found = tl.where(is_enough, count, found)
    while (found > cap) & (first < last):  # several are equally far
        middle = (first + last) // 2
        count, below, above = _count_within(given, rule, high, middle)
        is_enough = count >= cap
        first, last = tl.where(is_enough, first, middle + 1), tl.where(is_enough, middle, last)
        found = tl.where(is_enough, count, found)
    return found, high, last


@triton.jit(do_not_specialize=["width", "runs", "limit", "skip_self", "count", "cap", "sources"])
def within_kernel(
    x: tl.tensor, y: tl.tensor, names: tl.tensor, starts: tl.tensor, stops: tl.tensor,
    width: tl.tensor, runs: tl.tensor, limit: tl.tensor, skip_self: tl.tensor,
    ends: tl.tensor, index: tl.tensor, count: tl.tensor, FILL: tl.constexpr,
    cap: tl.tensor = 0, sources: tl.tensor = 0, bounds: tl.tensor = None, lasts: tl.tensor = None,
) -> None:  # fmt: skip
    """It stores each target's number of edges in `ends`; with FILL, it takes their running sum from there.

    With `bounds` and `lasts` [targets], which go the same way, only the `cap` nearest of all the `sources` count.

    Args:
        x, y: float64 [sources, width] and [targets, width].
        names: int64 [sources], and `starts` and `stops` int64 [targets, runs]: the candidates.
        limit: the squared cutoff, as the bits of a float64.
        skip_self: whether a target leaves out the source of its own number.
        ends: int64 [targets].
        index: int64 [2, count], to fill with FILL.
        bounds, lasts: float64 [targets] and int64 [targets], or None.
    """
    target, run = tl.program_id(0).to(tl.int64), 0
    rule = target, width, from_bits(limit), tl.where(skip_self != 0, target, -1)
    found = tl.load(ends + target - 1, target > 0, 0) if FILL else tl.zeros((), tl.int64)
    if bounds is not None and not FILL:
        found, bound, last = _farthest_kept((x, y, names, starts, stops, runs), rule, cap, sources)
        tl.store(bounds + target, bound)
        tl.store(lasts + target, last)
    else:
        while run < runs:
            place, stop = tl.load(starts + target * runs + run), tl.load(stops + target * runs + run)
            while place < stop:
                source, squares = _squares(x, y, names, place, stop, rule)
                if bounds is None:
                    is_near = (squares < INF).to(tl.int32)
                else:
                    is_near = _is_within(source, squares, tl.load(bounds + target), tl.load(lasts + target)).to(
                        tl.int32
                    )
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
    """`out` [targets, cap] gets the nearest sources in any order, and NONE or more where there are too few.

    Args:
        x, y: float64 [sources, width] and [targets, width].
        names: int64 [sources], and `starts` and `stops` int64 [targets, runs]: the candidates.
        limit: the squared cutoff, as the bits of a float64.
        skip_self: whether a target leaves out the source of its own number.
        out: int64 [targets, cap], to fill.
        SLOTS: a power of two, at least `cap`.
    """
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
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool, out: Tensor | None
) -> tuple[Tensor, bool] | None:
    """None if a cap that bites is too large. It leaves `out` alone."""
    names, starts, stops = (tensor.contiguous() for tensor in cells.candidates(x, y, ptr_x, ptr_y, cutoff))
    shared = x, y, names, starts, stops, x.shape[1], starts.shape[1], as_bits(cutoff * cutoff), int(skip_self)
    with torch.cuda.device_of(x):
        counts = (stops - starts).sum(1) - int(skip_self)
        if cutoff < math.inf:
            within_kernel[(len(y),)](*shared, counts, counts, 0, False, num_warps=1, **UNFUSED)
        ends = counts.cumsum(0)
        most, count = torch.stack([counts.max(), ends[-1]]).tolist()
        if most <= cap:
            index = ends.new_empty(2, count)
            within_kernel[(len(y),)](*shared, ends, index if count else ends, count, True, num_warps=1, **UNFUSED)
            if len(x) > cells.ALL_PAIRS and not (names[1:] > names[:-1]).all():
                index[0] = (index[1] * len(x) + index[0]).sort()[0] % len(x)
            return index, False
        if not 0 < cap <= MAX_CAP:
            return None
        nearest = ends.new_empty(len(y), cap)
        nearest_kernel[(len(y),)](*shared, nearest, cap, max(triton.next_power_of_2(cap), 32), num_warps=1, **UNFUSED)
    nearest = nearest.sort(1)[0]
    target, slot = (nearest < NONE.value).nonzero().T
    return torch.stack([nearest[target, slot], target]), True


def padded_search(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool, capacity: int
) -> tuple[Tensor, Tensor]:
    """The first `capacity` edges, and the number of all."""
    if not (cap and len(y)):
        return ptr_x.new_zeros(2, capacity), ptr_x.new_zeros(())
    names, starts, stops = cells.padded_candidates(x, y, ptr_x, ptr_y, cutoff)
    shared = x, y, names, starts, stops, x.shape[1], starts.shape[1], as_bits(cutoff * cutoff), int(skip_self)
    with torch.cuda.device_of(x):
        if cutoff == math.inf and cap <= MAX_CAP:
            nearest = names.new_empty(len(y), cap)
            slots = max(triton.next_power_of_2(cap), 32)
            nearest_kernel[(len(y),)](*shared, nearest, cap, slots, num_warps=1, **UNFUSED)
            return _compacted(nearest.sort(1)[0], capacity)
        counts, index = names.new_empty(len(y)), names.new_zeros(2, capacity)
        capping = cap, len(x), x.new_empty(len(y)), names.new_empty(len(y))
        within_kernel[(len(y),)](*shared, counts, counts, 0, False, *capping, num_warps=1, **UNFUSED)
        ends = counts.cumsum(0)
        within_kernel[(len(y),)](*shared, ends, index, capacity, True, *capping, num_warps=1, **UNFUSED)
    if cells.has_cells(x, ptr_x, cutoff):  # the sources came cell by cell
        is_spare = torch.arange(capacity, device=x.device) >= ends[-1]
        index[0] = (index[1] * len(x) + index[0]).masked_fill(is_spare, len(x) * len(y)).sort()[0] % len(x)
    return index, ends[-1].clone()


def _compacted(nearest: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """`padded_search`'s results, from those of `nearest_kernel` with each row in order."""
    running = (nearest.view(-1) < NONE.value).cumsum(0)
    place = torch.searchsorted(running, torch.arange(capacity, device=nearest.device), right=True)
    place = place.clamp(max=len(running) - 1)
    return torch.stack([nearest.view(-1)[place], place // nearest.shape[1]]), running[-1].clone()
