"""`segment_reduce` on CUDA, by statistics. tiles.py says how the work is divided."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import statistics
from tdgraph.kernels.cuda.tiles import (
    INF,
    TILE,
    across,
    block_shape,
    column_maxima,
    column_sums,
    grid_of,
    merge_shape,
    next_block,
    program_lanes,
    program_pieces,
    read_block,
    segment_bounds,
)
from tdgraph.kernels.statistics import Stats, accumulator, check_offsets

VARIANTS = ("sum", "mean", "max", "min", "var", "std", "logsumexp", "prod")
MERGE_TILES = tl.constexpr(8)  # tiles that one merging program looks at
SUM, MEAN, MAX, MIN, MAX_TIES, MIN_TIES, CENTRE, VAR, SUMEXP, DOT, PROD, ZEROS = map(
    tl.constexpr, range(statistics.COUNT)
)
BUILDS_ON = tl.constexpr(statistics.BUILDS_ON)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((b > a) | (b != b), b, a)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _column_products(block: tl.tensor, lane: tl.tensor, F: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    product = tl.reduce(block, 1, _times)
    if PACK > 1:
        same = lane[None, :, None] % F == lane[None, None, :] % F
        product = tl.reduce(tl.where(same, product[:, :, None], 1), 1, _times)
    return product


@triton.jit
def _finite(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < INF, value, 0)


@triton.jit
def _hits(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    return (value == best) | (value != value)


@triton.jit
def put(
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
    """The statistics of each piece. Heads go to `outs`, and tails to `tails`.

    Args:
        x: [N, F].
        weight: [N, F], read only for DOT.
        ptr: [B + 1].
        outs: for each statistic [B, F], to fill.
        tails: [statistics, tiles, F], to fill.
        owners: int64 [tiles], to fill: the segment whose first tail lies in the tile, or -1.
        B, N, tiles: the numbers of segments, rows and tiles.
        WANT: for each statistic, whether it is computed.
        units, UNIT: their product is F.
        PACK, G, R, C: the rows read as one, and the pieces, rows and lanes of a block. See tiles.py.
    """
    F = units * UNIT
    wide: tl.constexpr = tails.dtype.element_ty
    is_tail, tile, segment, start, stop, first, head_end, _last = program_pieces(ptr, B, N, tiles, G)
    real = (segment >= 0) & (segment < B)
    stop = tl.where(real, stop, start)
    filled = stop > start
    if is_tail:
        owner = tl.where(filled & (start == head_end), segment, -1)
        tl.store(owners + tile, owner, tile < tl.where(tl.program_id(1) + tl.program_id(2) == 0, tiles, 0))
    lane = program_lanes(PACK, C)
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
    factors, zero_counts = zeros + 1, zeros
    done = tl.zeros((), tl.int64)
    while done < steps:
        offsets, inside, near = next_block(start, stop, done, lane, F, PACK, R)
        value = read_block(x, offsets, inside, near, ragged, PACK).to(wide)
        if WANT[SUM] or WANT[MEAN]:
            sums += tl.where(inside, value, 0)
        if WANT[MAX]:
            highs = larger(highs, tl.where(inside, value, -INF))
        if WANT[MIN]:
            lows = larger(lows, tl.where(inside, -value, -INF))
        if WANT[VAR]:
            shifted += tl.where(inside, value - pivot, 0)
        if WANT[PROD]:
            factors *= tl.where(inside & (value != 0), value, 1)
            zero_counts += (inside & (value == 0)).to(wide)
        if WANT[DOT]:
            dots += tl.where(inside, value * read_block(weight, offsets, inside, near, ragged, PACK).to(wide), 0)
        done += R
    total = column_sums(sums, lane, F, PACK)
    top = tl.where(filled[:, None], column_maxima(highs, lane, F, PACK), 0)
    bottom = tl.where(filled[:, None], -column_maxima(lows, lane, F, PACK), 0)
    centre = column_sums(shifted, lane, F, PACK) / count
    put(SUM, WANT, total, outs, tails, place)
    put(MEAN, WANT, total / count, outs, tails, place)
    put(MAX, WANT, top, outs, tails, place)
    put(MIN, WANT, bottom, outs, tails, place)
    put(CENTRE, WANT, centre, outs, tails, place)
    put(DOT, WANT, column_sums(dots, lane, F, PACK), outs, tails, place)
    if WANT[PROD]:
        put(PROD, WANT, _column_products(factors, lane, F, PACK), outs, tails, place)
        put(ZEROS, WANT, column_sums(zero_counts, lane, F, PACK), outs, tails, place)

    # The statistics that build on those above read the pieces again, from the cache.
    if WANT[MAX_TIES] or WANT[MIN_TIES] or WANT[VAR] or WANT[SUMEXP]:
        top_ties, bottom_ties, squares, exps = zeros, zeros, zeros, zeros
        done = tl.zeros((), tl.int64)
        while done < steps:
            offsets, inside, near = next_block(start, stop, done, lane, F, PACK, R)
            value = read_block(x, offsets, inside, near, ragged, PACK).to(wide)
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
        put(MAX_TIES, WANT, column_sums(top_ties, lane, F, PACK), outs, tails, place)
        put(MIN_TIES, WANT, column_sums(bottom_ties, lane, F, PACK), outs, tails, place)
        put(VAR, WANT, column_sums(squares, lane, F, PACK) / count, outs, tails, place)
        put(SUMEXP, WANT, tl.where(filled[:, None], column_sums(exps, lane, F, PACK), 1), outs, tails, place)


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
    if stat == PROD:
        totals += 1
    pieces = 1 + (last - head_end + TILE - 1) // TILE
    done = tl.zeros((), tl.int64)
    while done < pieces:
        piece = done + tl.arange(0, R)[None, :, None]
        mask = (piece < pieces) & (lane < F)
        value = _partials(stat, outs, tails, place, piece, mask, F)
        if stat == MAX:
            totals = larger(totals, tl.where(mask, value, -INF))
        elif stat == MIN:
            totals = larger(totals, tl.where(mask, -value, -INF))
        elif stat == PROD:
            totals *= tl.where(mask, value, 1)
        else:
            if stat != base:
                piece_base = _partials(base, outs, tails, place, piece, mask, F)
                if stat == VAR:
                    value += (piece_base - merged_base[:, None, :]) * (piece_base - merged_base[:, None, :])
                elif stat == SUMEXP:
                    value *= tl.exp(piece_base - _finite(merged_base)[:, None, :])
                else:
                    value = tl.where(_hits(piece_base, merged_base[:, None, :]), value, 0)
            if stat == MEAN or stat == CENTRE or stat == VAR:  # noqa: SIM109
                length = tl.where(piece > 0, tl.minimum(last - head_end - (piece - 1) * TILE, TILE), head_end - first)
                value *= length.to(value.dtype) / (last - first).to(value.dtype)
            totals += tl.where(mask, value, 0)
        done += R
    if stat == MAX:
        result = column_maxima(totals, lane, F, 1)
    elif stat == MIN:
        result = -column_maxima(totals, lane, F, 1)
    elif stat == PROD:
        result = _column_products(totals, lane, F, 1)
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
    for stat in tl.static_range(len(WANT)):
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
    """Merge the tails of each long segment into its head.

    Args:
        ptr: [B + 1].
        outs: for each statistic [B, F]. It holds the heads, and gets the results.
        tails: [statistics, tiles, F].
        owners: int64 [tiles]: the segment whose first tail lies in the tile, or -1.
        B, N, tiles: the numbers of segments, rows and tiles.
        WANT: for each statistic, whether it is merged.
        units, UNIT: their product is F.
        R, C: the pieces and lanes of a block.
    """
    F = units * UNIT
    tile = tl.program_id(0).to(tl.int64) * MERGE_TILES
    end = tl.minimum(tile + MERGE_TILES, tiles)
    lane = program_lanes(1, C)[None, None, :]
    while tile < end:
        segment = tl.load(owners + tile)
        if segment >= 0:
            rows = segment_bounds(ptr, segment, B, N)
            place = (segment * F, tile, lane, tiles.to(tl.int64) * F)
            for stat in tl.static_range(len(WANT)):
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
def broadcast_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, ptr: tl.tensor, stats: tl.tuple, grads: tl.tuple,
    B: tl.tensor, N: tl.tensor, tiles: tl.tensor,
    WANT: tl.constexpr, units: tl.tensor, UNIT: tl.constexpr,
    PACK: tl.constexpr, G: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Give each row the terms of its segment's gradients, as ../statistics.py lists them.

    Args:
        out: [N, F], to fill.
        x: [N, F], not read for SUM and MEAN.
        weight: [N, F], read only for DOT.
        ptr: [B + 1].
        stats, grads: for each statistic [B, F]: its value, and its gradient.
        B, N, tiles: the numbers of segments, rows and tiles.
        WANT: for each statistic, whether it is in `grads`.
        units, UNIT: their product is F.
        PACK, G, R, C: the rows read as one, and the pieces, rows and lanes of a block. See tiles.py.
    """
    F = units * UNIT
    wide: tl.constexpr = grads[0].dtype.element_ty
    _is_tail, _tile, segment, start, stop, first, _head_end, last = program_pieces(ptr, B, N, tiles, G)
    filled = stop > start
    real = (filled & (segment >= 0) & (segment < B))[:, None, None]
    lane = program_lanes(PACK, C)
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
    product = _row(grads, PROD, WANT[PROD], place) * _row(stats, PROD, WANT[PROD], place)
    zero_count = _row(stats, ZEROS, WANT[PROD], place)

    done = tl.zeros((), tl.int64)
    while done < steps:
        offsets, inside, near = next_block(start, stop, done, lane, F, PACK, R)
        result = tl.broadcast_to(constant, (G, R, C))
        if WANT[MAX] or WANT[MIN] or WANT[VAR] or WANT[SUMEXP] or WANT[DOT] or WANT[PROD]:
            value = read_block(x, offsets, inside, near, ragged, PACK).to(wide)
            if WANT[MAX]:
                result += tl.where(_hits(value, top), to_top, 0)
            if WANT[MIN]:
                result += tl.where(_hits(value, bottom), to_bottom, 0)
            if WANT[VAR]:
                result += slope * (value - pivot - centre)
            if WANT[SUMEXP]:
                result += scale * tl.exp(value - _finite(top))
            if WANT[PROD]:
                result += tl.where(zero_count == (value == 0).to(wide), product / tl.where(value == 0, 1, value), 0)
            if WANT[DOT]:
                result += value * (read_block(weight, offsets, inside, near, ragged, PACK).to(wide) - dot)
        tl.store(out + offsets, tl.where(real, result, 0).to(out.dtype.element_ty), inside)
        done += R


def slots_of(tensors: Stats, filler: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensors.get(stat, filler) for stat in range(statistics.COUNT))


def flags_of(stats: Container[int]) -> tuple[bool, ...]:
    return tuple(stat in stats for stat in range(statistics.COUNT))


def reduce_stats(x: Tensor, ptr: Tensor, want: Sequence[int], weight: Tensor | None = None) -> Stats:
    (rows, width), segments, dtype = x.shape, ptr.shape[0] - 1, accumulator(x.dtype)
    if ptr.is_cpu:
        check_offsets(ptr, rows)
    outs = {stat: x.new_empty((segments, width), dtype=dtype) for stat in want}
    if not (segments and width):
        return outs
    tiles, shape, flags = -(-rows // TILE.value), block_shape(width, x.element_size()), flags_of(want)
    tails = x.new_empty((max(want) + 1, max(tiles, 1), width), dtype=dtype)
    owners = x.new_empty(max(tiles, 1), dtype=torch.int64)
    shared = ptr, slots_of(outs, tails), tails, owners, segments, rows, tiles, flags
    with torch.cuda.device_of(x):
        reduce_kernel[grid_of(segments, tiles, width, shape)](x, x if weight is None else weight, *shared, **shape)
        if tiles > 1:
            shape = merge_shape(width, tails.element_size())
            merge_kernel[(-(-tiles // MERGE_TILES.value), *across(width, shape["C"]))](*shared, **shape)
    return outs


def broadcast_grads(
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
        broadcast_kernel[grid_of(segments, tiles, width, block)](
            out,
            *inputs,
            ptr,
            slots_of(stats, filler),
            slots_of(grads, filler),
            segments,
            rows,
            tiles,
            flags_of(grads),
            **block,
        )
    return out


forward = functools.partial(statistics.forward, reduce_stats)
backward = functools.partial(statistics.backward, broadcast_grads)
