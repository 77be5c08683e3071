"""`reduce` and `spread` (see stats.py) for CUDA.

The work is divided by rows. The input is cut into tiles of TILE rows. A segment's *head* runs from its first
row to the first tile border that is at least TILE rows on, and each tile after that holds one *tail* piece of
it. No piece has 2 * TILE rows or more, and short segments are never cut. A program takes G pieces, as blocks
of [G, R rows, C lanes]. Heads write to the output and tails to a scratch buffer, and a second launch merges
them in a fixed order. There are no atomics, and the grid depends on shapes alone, so the host never waits.

Rows of fewer than four columns are read PACK at a time, as one aligned row of PACK * F lanes. For wider rows,
the width F is `units * UNIT`, and only UNIT is compiled in: it says how rows are aligned, which wide loads need.
Triton makes a constant of an argument that is 1, so a narrow row, which is one unit, has a constant width.

Every offset is clamped to the input before it is used. No mask is made of a scalar comparison and a block,
since Triton 3.9's interpreter gives that an integer type. Triton reads a kernel's annotations too, and refuses
`typing.Any` on Python 3.10, so they name Triton's own types.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import stats as names
from tdgraph.kernels.stats import Stats, accumulator, check_offsets

TILE = tl.constexpr(256)
MAX_AXIS = 65_535  # of a CUDA grid, after the first
MERGE_TILES = tl.constexpr(8)  # tiles that one merging program looks at
SUM, MEAN, MAX, MIN, MAX_TIES, MIN_TIES, CENTRE, VAR, SUMEXP, DOT = map(tl.constexpr, range(names.COUNT))
BUILDS_ON = tl.constexpr(names.BUILDS_ON)
INF = tl.constexpr(math.inf)


@triton.jit
def _bounds(ptr: tl.tensor, segment: tl.tensor, B: tl.tensor, N: tl.tensor) -> tl.tuple:
    """A segment's first row, the end of its head and its end. Segments -1 and B are the rows outside."""
    first = tl.load(ptr + segment, (segment >= 0) & (segment <= B), 0).to(tl.int64)
    last = tl.load(ptr + segment + 1, segment < B, 0).to(tl.int64)
    first = tl.minimum(tl.maximum(first, 0), N)
    last = tl.where(segment == B, N, tl.minimum(tl.maximum(last, first), N))
    return first, tl.minimum(last, (first + 2 * TILE - 1) // TILE * TILE), last


@triton.jit
def _pieces(ptr: tl.tensor, B: tl.tensor, N: tl.tensor, tiles: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """This program's G pieces. The programs for tails come first, so that long work starts early."""
    program = tl.program_id(0).to(tl.int64)
    tile_programs = (tiles + G - 1) // G
    is_tail = program < tile_programs
    tile = program * G + tl.arange(0, G)
    segment = tile - tile_programs * G - 1
    if is_tail:  # bisect for the segment that holds the tile's first row
        segment = tl.full((G,), -1, tl.int64)
        step = tl.full((), 1, tl.int64)
        while step * 2 <= B + 1:
            step *= 2
        while step > 0:
            probe = segment + step
            offset = tl.load(ptr + probe, probe <= B, 0)
            segment = tl.where((probe <= B) & (offset <= tile * TILE), probe, segment)
            step //= 2
    first, head_end, last = _bounds(ptr, segment, B, N)
    start = tl.where(is_tail, tile * TILE, first)
    tail_end = tl.where(start >= head_end, tl.maximum(tl.minimum(last, start + TILE), start), start)
    stop = tl.where(is_tail, tail_end, head_end)
    return is_tail, tile, segment, start, stop, first, head_end, last


@triton.jit
def _lanes(PACK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """This program's C lanes. The blocks of a row are numbered through the grid's second and third axes."""
    lane = tl.arange(0, C)
    if PACK == 1:  # a packed row is one block
        lane = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * C + lane
    return lane


@triton.jit
def _block(
    start: tl.tensor,
    stop: tl.tensor,
    done: tl.tensor,
    lane: tl.tensor,
    F: tl.tensor,
    PACK: tl.constexpr,
    R: tl.constexpr,
) -> tl.tuple:
    """Offsets of the next block, which of them are in the pieces, and the same rounded out to packed rows."""
    row = ((start // PACK + done)[:, None] + tl.arange(0, R)[None, :])[:, :, None]
    lanes = lane[None, None, :]
    near = (row * PACK < stop[:, None, None]) & (lanes < F * PACK)
    inside = near
    if PACK > 1:
        own = row * PACK + lanes // F
        inside = near & (own >= start[:, None, None]) & (own < stop[:, None, None])
    return row * (F * PACK) + lanes, inside, near


@triton.jit
def _read(
    x: tl.tensor, offsets: tl.tensor, inside: tl.tensor, near: tl.tensor, ragged: tl.tensor, PACK: tl.constexpr
) -> tl.tensor:
    """A wide load, unless the input may end within one of these packed rows."""
    block = tl.load(x + offsets, near.to(tl.int32) > ragged.to(tl.int32), 0)
    if PACK > 1 and ragged:
        block = tl.load(x + offsets, inside, 0)
    return block


@triton.jit
def _total(block: tl.tensor, lane: tl.tensor, F: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """[G, R, C] -> [G, C]: each lane gets the sum of its column."""
    total = tl.sum(block, 1)
    if PACK > 1:
        same = lane[None, :, None] % F == lane[None, None, :] % F
        total = tl.sum(tl.where(same, total[:, :, None], 0), 1)
    return total


@triton.jit
def _greatest(block: tl.tensor, lane: tl.tensor, F: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """As `_total`, for the maximum. `tl.max` skips NaN, so those are summed beside it."""
    top = tl.max(tl.where(block == block, block, -INF), 1)
    if PACK > 1:
        same = lane[None, :, None] % F == lane[None, None, :] % F
        top = tl.max(tl.where(same, top[:, :, None], -INF), 1)
    return top + _total(tl.where(block == block, 0, block), lane, F, PACK)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((b > a) | (b != b), b, a)


@triton.jit
def _finite(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < INF, value, 0)


@triton.jit
def _hits(value: tl.tensor, extreme: tl.tensor) -> tl.tensor:
    return (value == extreme) | (value != value)


@triton.jit
def _put(
    stat: tl.constexpr, WANT: tl.constexpr, value: tl.tensor, outs: tl.tuple, tails: tl.tensor, place: tl.tuple
) -> None:
    if WANT[stat]:
        is_tail, offsets, mask, size = place
        if is_tail:
            tl.store(tails + stat * size + offsets, value, mask)
        else:
            tl.store(outs[stat] + offsets, value, mask)


@triton.jit(do_not_specialize=["B", "N", "tiles"], do_not_specialize_on_alignment=["units"])
def reduce_kernel(
    x: tl.tensor, weight: tl.tensor, ptr: tl.tensor, outs: tl.tuple, tails: tl.tensor, owners: tl.tensor,
    B: tl.tensor, N: tl.tensor, tiles: tl.tensor,
    WANT: tl.constexpr, units: tl.tensor, UNIT: tl.constexpr,
    PACK: tl.constexpr, G: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    F = units * UNIT
    wide: tl.constexpr = tails.dtype.element_ty
    is_tail, tile, segment, start, stop, first, head_end, _last = _pieces(ptr, B, N, tiles, G)
    real = (segment >= 0) & (segment < B)
    stop = tl.where(real, stop, start)
    filled = stop > start
    if is_tail:
        owner = tl.where(filled & (start == head_end), segment, -1)
        tl.store(owners + tile, owner, tile < tl.where(tl.program_id(1) + tl.program_id(2) == 0, tiles, 0))
    lane = _lanes(PACK, C)
    steps = tl.max(tl.where(filled, (stop + PACK - 1) // PACK - start // PACK, 0))
    stop = tl.where(filled, stop, 0)
    ragged = tl.max(stop) > N // PACK * PACK
    count = tl.maximum(stop - start, 1).to(wide)[:, None]
    place = (
        is_tail,
        tl.where(is_tail, tile, segment)[:, None] * F + lane[None, :],
        (real & (filled.to(tl.int32) >= is_tail.to(tl.int32)))[:, None] & (lane < F)[None, :],
        tiles.to(tl.int64) * F,
    )
    zeros = tl.zeros((G, R, C), wide)
    pivot = tl.zeros((G, 1, C), wide)
    if WANT[VAR]:
        known = filled[:, None, None] & (lane < F * PACK)[None, None, :]
        column = (lane % F if PACK > 1 else lane)[None, None, :]
        pivot = tl.load(x + first[:, None, None] * F + column, known, 0).to(wide)

    # Whatever is not wanted is never stored, and the compiler drops it.
    sums, shifted, dots, highs, lows = zeros, zeros, zeros, zeros - INF, zeros - INF
    done = tl.zeros((), tl.int64)
    while done < steps:
        offsets, inside, near = _block(start, stop, done, lane, F, PACK, R)
        value = _read(x, offsets, inside, near, ragged, PACK).to(wide)
        if WANT[SUM] or WANT[MEAN]:
            sums += tl.where(inside, value, 0)
        if WANT[MAX]:
            highs = _larger(highs, tl.where(inside, value, -INF))
        if WANT[MIN]:
            lows = _larger(lows, tl.where(inside, -value, -INF))
        if WANT[VAR]:
            shifted += tl.where(inside, value - pivot, 0)
        if WANT[DOT]:
            dots += tl.where(inside, value * _read(weight, offsets, inside, near, ragged, PACK).to(wide), 0)
        done += R
    total = _total(sums, lane, F, PACK)
    top = tl.where(filled[:, None], _greatest(highs, lane, F, PACK), 0)
    bottom = tl.where(filled[:, None], -_greatest(lows, lane, F, PACK), 0)
    centre = _total(shifted, lane, F, PACK) / count
    _put(SUM, WANT, total, outs, tails, place)
    _put(MEAN, WANT, total / count, outs, tails, place)
    _put(MAX, WANT, top, outs, tails, place)
    _put(MIN, WANT, bottom, outs, tails, place)
    _put(CENTRE, WANT, centre, outs, tails, place)
    _put(DOT, WANT, _total(dots, lane, F, PACK), outs, tails, place)

    # The statistics that build on those above read the pieces again, from the cache.
    if WANT[MAX_TIES] or WANT[MIN_TIES] or WANT[VAR] or WANT[SUMEXP]:
        top_ties, bottom_ties, squares, exps = zeros, zeros, zeros, zeros
        done = tl.zeros((), tl.int64)
        while done < steps:
            offsets, inside, near = _block(start, stop, done, lane, F, PACK, R)
            value = _read(x, offsets, inside, near, ragged, PACK).to(wide)
            if WANT[MAX_TIES]:
                top_ties += (inside & _hits(value, top[:, None, :])).to(wide)
            if WANT[MIN_TIES]:
                bottom_ties += (inside & _hits(value, bottom[:, None, :])).to(wide)
            if WANT[VAR]:
                deviation = tl.where(inside, value - pivot - centre[:, None, :], 0)
                squares += deviation * deviation
            if WANT[SUMEXP]:
                exps += tl.exp(tl.where(inside, value - _finite(top)[:, None, :], -INF))
            done += R
        _put(MAX_TIES, WANT, _total(top_ties, lane, F, PACK), outs, tails, place)
        _put(MIN_TIES, WANT, _total(bottom_ties, lane, F, PACK), outs, tails, place)
        _put(VAR, WANT, _total(squares, lane, F, PACK) / count, outs, tails, place)
        _put(SUMEXP, WANT, tl.where(filled[:, None], _total(exps, lane, F, PACK), 1), outs, tails, place)


@triton.jit
def _partials(
    stat: tl.constexpr,
    outs: tl.tuple,
    tails: tl.tensor,
    place: tl.tuple,
    piece: tl.tensor,
    mask: tl.tensor,
    F: tl.tensor,
) -> tl.tensor:
    """`stat` of a segment's pieces: piece 0 is its head."""
    head, tile, lane, size = place
    value = tl.load(tails + stat * size + (tile + piece - 1) * F + lane, mask & (piece > 0), 0)
    return tl.where(piece > 0, value, tl.load(outs[stat] + head + lane, lane < F, 0))


@triton.jit
def _merged(
    stat: tl.constexpr, base: tl.constexpr, merged_base: tl.tensor,
    outs: tl.tuple, tails: tl.tensor, place: tl.tuple, rows: tl.tuple,
    F: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`stat` of a whole segment, [1, C]. `merged_base` is its `base`, the statistic that `stat` builds on."""
    first, head_end, last = rows
    lane = place[2]
    totals = tl.zeros((1, R, C), tails.dtype.element_ty)
    if stat == MAX or stat == MIN:  # noqa: SIM109
        totals -= INF
    pieces = 1 + (last - head_end + TILE - 1) // TILE
    done = tl.zeros((), tl.int64)
    while done < pieces:
        piece = done + tl.arange(0, R)[None, :, None]
        mask = (piece < pieces) & (lane < F)
        value = _partials(stat, outs, tails, place, piece, mask, F)
        if stat == MAX:
            totals = _larger(totals, tl.where(mask, value, -INF))
        elif stat == MIN:
            totals = _larger(totals, tl.where(mask, -value, -INF))
        else:
            if stat != base:
                own = _partials(base, outs, tails, place, piece, mask, F)
                if stat == VAR:
                    value += (own - merged_base[:, None, :]) * (own - merged_base[:, None, :])
                elif stat == SUMEXP:
                    value *= tl.exp(own - _finite(merged_base)[:, None, :])
                else:
                    value = tl.where(_hits(own, merged_base[:, None, :]), value, 0)
            if stat == MEAN or stat == CENTRE or stat == VAR:  # noqa: SIM109
                length = tl.where(piece > 0, tl.minimum(last - head_end - (piece - 1) * TILE, TILE), head_end - first)
                value *= length.to(value.dtype) / (last - first).to(value.dtype)
            totals += tl.where(mask, value, 0)
        done += R
    if stat == MAX:
        result = _greatest(totals, lane, F, 1)
    elif stat == MIN:
        result = -_greatest(totals, lane, F, 1)
    else:
        result = tl.sum(totals, 1)
    return result


@triton.jit
def _merge(
    base: tl.constexpr, WANT: tl.constexpr, outs: tl.tuple, tails: tl.tensor, place: tl.tuple, rows: tl.tuple,
    F: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Merge `base` and the statistics that build on it, which need the head's `base` before it changes."""
    lane = tl.reshape(place[2], (1, C))
    merged = _merged(base, base, 0, outs, tails, place, rows, F, R, C)
    for stat in tl.static_range(DOT + 1):
        if WANT[stat] and BUILDS_ON[stat] == base and stat != base:
            value = _merged(stat, base, merged, outs, tails, place, rows, F, R, C)
            tl.debug_barrier()  # every thread has read the head before any overwrites it
            tl.store(outs[stat] + place[0] + lane, value, lane < F)
    tl.debug_barrier()
    tl.store(outs[base] + place[0] + lane, merged, lane < F)


@triton.jit(do_not_specialize=["B", "N", "tiles"], do_not_specialize_on_alignment=["units"])
def merge_kernel(
    ptr: tl.tensor, outs: tl.tuple, tails: tl.tensor, owners: tl.tensor, B: tl.tensor, N: tl.tensor, tiles: tl.tensor,
    WANT: tl.constexpr, units: tl.tensor, UNIT: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """`owners[tile]` is the segment whose first tail lies in that tile, or -1."""
    F = units * UNIT
    tile = tl.program_id(0).to(tl.int64) * MERGE_TILES
    end = tl.minimum(tile + MERGE_TILES, tiles)
    lane = _lanes(1, C)[None, None, :]
    while tile < end:
        segment = tl.load(owners + tile)
        if segment >= 0:
            rows = _bounds(ptr, segment, B, N)
            place = (segment * F, tile, lane, tiles.to(tl.int64) * F)
            for stat in tl.static_range(DOT + 1):
                if WANT[stat] and BUILDS_ON[stat] == stat:
                    _merge(stat, WANT, outs, tails, place, rows, F, R, C)
        tile += 1


@triton.jit
def _row(tensors: tl.tuple, stat: tl.constexpr, needed: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """The segments' rows of `tensors[stat]`, [G, 1, C], if they are `needed`."""
    offsets, mask = place
    if needed:
        row = tl.load(tensors[stat] + offsets, mask, 0)
    else:
        row = tl.zeros(offsets.shape, tensors[stat].dtype.element_ty)
    return row


@triton.jit(do_not_specialize=["B", "N", "tiles"], do_not_specialize_on_alignment=["units"])
def spread_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, ptr: tl.tensor, stats: tl.tuple, grads: tl.tuple,
    B: tl.tensor, N: tl.tensor, tiles: tl.tensor,
    WANT: tl.constexpr, units: tl.tensor, UNIT: tl.constexpr,
    PACK: tl.constexpr, G: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    F = units * UNIT
    wide: tl.constexpr = grads[0].dtype.element_ty
    _is_tail, _tile, segment, start, stop, first, _head_end, last = _pieces(ptr, B, N, tiles, G)
    filled = stop > start
    real = (filled & (segment >= 0) & (segment < B))[:, None, None]
    lane = _lanes(PACK, C)
    steps = tl.max(tl.where(filled, (stop + PACK - 1) // PACK - start // PACK, 0))
    stop = tl.where(filled, stop, 0)
    ragged = tl.max(stop) > N // PACK * PACK
    count = tl.maximum(last - first, 1).to(wide)[:, None, None]
    column = (lane % F if PACK > 1 else lane)[None, None, :]
    place = (segment[:, None, None] * F + column, real & (lane < F * PACK)[None, None, :])

    constant = _row(grads, SUM, WANT[SUM], place)
    if WANT[MEAN]:
        constant += _row(grads, MEAN, WANT[MEAN], place) / count
    top = _row(stats, MAX, WANT[MAX] or WANT[SUMEXP], place)
    bottom = _row(stats, MIN, WANT[MIN], place)
    to_top = _row(grads, MAX, WANT[MAX], place) / tl.maximum(_row(stats, MAX_TIES, WANT[MAX], place), 1)
    to_bottom = _row(grads, MIN, WANT[MIN], place) / tl.maximum(_row(stats, MIN_TIES, WANT[MIN], place), 1)
    slope, centre = _row(grads, VAR, WANT[VAR], place) * 2 / count, _row(stats, CENTRE, WANT[VAR], place)
    pivot = centre
    if WANT[VAR]:
        pivot = tl.load(x + first[:, None, None] * F + column, place[1], 0).to(wide)
    scale = _row(grads, SUMEXP, WANT[SUMEXP], place) / _row(stats, SUMEXP, WANT[SUMEXP], place)
    dot = _row(grads, DOT, WANT[DOT], place)

    done = tl.zeros((), tl.int64)
    while done < steps:
        offsets, inside, near = _block(start, stop, done, lane, F, PACK, R)
        result = tl.broadcast_to(constant, (G, R, C))
        if WANT[MAX] or WANT[MIN] or WANT[VAR] or WANT[SUMEXP] or WANT[DOT]:
            value = _read(x, offsets, inside, near, ragged, PACK).to(wide)
            if WANT[MAX]:
                result += tl.where(_hits(value, top), to_top, 0)
            if WANT[MIN]:
                result += tl.where(_hits(value, bottom), to_bottom, 0)
            if WANT[VAR]:
                result += slope * (value - pivot - centre)
            if WANT[SUMEXP]:
                result += scale * tl.exp(value - _finite(top))
            if WANT[DOT]:
                result += value * (_read(weight, offsets, inside, near, ragged, PACK).to(wide) - dot)
        tl.store(out + offsets, tl.where(real, result, 0).to(out.dtype.element_ty), inside)
        done += R


def _units(width: int, itemsize: int) -> dict[str, int]:
    unit = width if width < 4 else math.gcd(width, 16 // itemsize)
    if width >= 2**31:  # `units * UNIT` has the type of `units`, and this makes that int64
        unit = 1
    return {"units": width // unit, "UNIT": unit}


@functools.cache
def block_shape(width: int, itemsize: int) -> dict[str, int]:
    """A block of 16 bytes a thread for 4 warps, about as tall as a small graph."""
    vector = 16 // itemsize
    pack = vector // math.gcd(width, vector) if width < 4 else 1
    lanes = min(triton.next_power_of_2(width * pack), 16 * vector)
    elements = min(256 * vector, 1024)
    rows = min(max(32 // pack, 1), elements // lanes)
    return {**_units(width, itemsize), "PACK": pack, "G": elements // (rows * lanes), "R": rows, "C": lanes}


@functools.cache
def merge_shape(width: int, itemsize: int) -> dict[str, int]:
    """Tall and narrow, so that many programs share one long segment."""
    lanes = min(triton.next_power_of_2(width), 16)
    return {**_units(width, itemsize), "R": min(1024 // lanes, 256), "C": lanes}


def _across(width: int, lanes: int) -> tuple[int, int]:
    """The grid's second and third axes, for `_lanes`. Blocks beyond the row's end are masked."""
    blocks = -(-width // lanes)
    layers = -(-blocks // MAX_AXIS)
    return -(-blocks // layers), layers


def _grid(segments: int, tiles: int, width: int, shape: dict[str, int]) -> tuple[int, int, int]:
    group = shape["G"]
    return -(-tiles // group) + -(-(segments + 2) // group), *_across(width, shape["C"])


def _slots(tensors: Stats, filler: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensors.get(stat, filler) for stat in range(names.COUNT))


def _flags(stats: Container[int]) -> tuple[bool, ...]:
    return tuple(stat in stats for stat in range(names.COUNT))


def reduce(x: Tensor, ptr: Tensor, want: Sequence[int], weight: Tensor | None = None) -> Stats:
    (rows, width), segments, dtype = x.shape, ptr.shape[0] - 1, accumulator(x.dtype)
    if ptr.is_cpu:
        check_offsets(ptr, rows)
    outs = {stat: x.new_empty((segments, width), dtype=dtype) for stat in want}
    if not (segments and width):
        return outs
    tiles, shape, flags = -(-rows // TILE.value), block_shape(width, x.element_size()), _flags(want)
    tails = x.new_empty((max(want) + 1, max(tiles, 1), width), dtype=dtype)
    owners = x.new_empty(max(tiles, 1), dtype=torch.int64)
    shared = ptr, _slots(outs, tails), tails, owners, segments, rows, tiles, flags
    with torch.cuda.device_of(x):
        reduce_kernel[_grid(segments, tiles, width, shape)](x, x if weight is None else weight, *shared, **shape)
        if tiles > 1:
            shape = merge_shape(width, tails.element_size())
            merge_kernel[(-(-tiles // MERGE_TILES.value), *_across(width, shape["C"]))](*shared, **shape)
    return outs


def spread(
    x: Tensor | None,
    ptr: Tensor,
    stats: Stats,
    grads: Stats,
    shape: tuple[int, int],
    dtype: torch.dtype,
    weight: Tensor | None = None,
) -> Tensor:
    (rows, width), segments = shape, ptr.shape[0] - 1
    if ptr.is_cpu:
        check_offsets(ptr, rows)
    out = ptr.new_empty(shape, dtype=dtype)
    if not (segments and rows and width):
        return out.zero_()
    tiles, block, filler = -(-rows // TILE.value), block_shape(width, out.element_size()), next(iter(grads.values()))
    inputs = (out if tensor is None else tensor for tensor in (x, weight))
    with torch.cuda.device_of(out):
        spread_kernel[_grid(segments, tiles, width, block)](
            out,
            *inputs,
            ptr,
            _slots(stats, filler),
            _slots(grads, filler),
            segments,
            rows,
            tiles,
            _flags(grads),
            **block,
        )
    return out
