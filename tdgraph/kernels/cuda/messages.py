"""ops/messages.py on CUDA, with no atomics.

Messages to nodes are a segment reduction over the edges in the order of their targets. It is divided as tiles.py
says, so a hub is cut into pieces, which reduce.py then merges. What goes to edges takes a block of them at a time.
A row outside its tensor is never read: its edge is stored in `flags`.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import edges, statistics
from tdgraph.kernels.cuda.reduce import MERGE_TILES, flags_of, larger, merge_kernel, put, slots_of
from tdgraph.kernels.cuda.search import as_bits
from tdgraph.kernels.cuda.tiles import (
    INF,
    TILE,
    across,
    column_maxima,
    grid_of,
    merge_shape,
    program_lanes,
    program_pieces,
)
from tdgraph.kernels.edges import Gate
from tdgraph.kernels.memory import dense

NEEDS_ADJACENCY = True
EDGE, POSITIVE, EQUAL, RECTIFIED = map(tl.constexpr, (edges.EDGE, edges.POSITIVE, edges.EQUAL, edges.RECTIFIED))
SUM, MIN = tl.constexpr(statistics.SUM), tl.constexpr(statistics.MIN)
_STATISTICS = {"sum": statistics.SUM, "max": statistics.MAX, "min": statistics.MIN}
_SIZES = ["x_rows", "y_rows", "a_rows", "b_rows", "E", "B", "tiles"]


@triton.jit
def _read(tensor: tl.tensor, rows: tl.tensor, END: tl.constexpr, at: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    index, E, edge, live, lane, is_column, F, flags = at
    row = edge
    if END != EDGE:
        row = tl.load(index + END * E.to(tl.int64) + edge, live, 0)
    fits = (row >= 0) & (row < rows)
    tl.store(flags + edge * 0, edge, live & (fits == 0))
    return tl.load(tensor + row * F + lane, live & fits & is_column, 0).to(wide)


@triton.jit
def _gated(value: tl.tensor, gate: tl.tuple, at: tl.tuple, GATE: tl.constexpr, wide: tl.constexpr) -> tl.tensor:
    """GATE is the mode, the end of `a`, and whether there are a `b` and an `edge`."""
    a, a_rows, b, b_rows, edge_term, slope = gate
    if GATE[0] == POSITIVE:
        total = _read(a, a_rows, GATE[1], at, wide)
        if GATE[2]:
            total += _read(b, b_rows, 1 - GATE[1], at, wide)
        if GATE[3]:
            total += _read(edge_term, at[1], EDGE, at, wide)
        leak = tl.where(slope == 0, 0, value * slope.to(tl.int64).to(tl.float64, bitcast=True).to(wide))
        value = tl.where(total <= 0, leak, value)
    if GATE[0] == RECTIFIED:
        value += _read(edge_term, at[1], EDGE, at, wide)
        value = tl.where(value <= 0, 0, value)
    if GATE[0] == EQUAL:
        product = _read(a, a_rows, GATE[1], at, wide)
        if GATE[3]:
            product *= tl.load(edge_term + at[2], at[3], 0).to(wide)
        value = tl.where((product == _read(b, b_rows, 1 - GATE[1], at, wide)) | (product != product), value, 0)
    return value


@triton.jit
def _message(
    x: tl.tensor, x_rows: tl.tensor, weight: tl.tensor, span: tl.tensor, gate: tl.tuple, at: tl.tuple,
    SOURCE: tl.constexpr, WEIGHTED: tl.constexpr, GATE: tl.constexpr, wide: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    _index, _E, edge, live, lane, is_column, F, _flags = at
    value = _read(x, x_rows, SOURCE, at, wide)
    if WEIGHTED:
        value *= tl.load(weight + edge * (F // span) + lane // span, live & is_column, 0).to(wide)
    return _gated(value, gate, at, GATE, wide)


@triton.jit(do_not_specialize=[*_SIZES, "slope"])
def gspmm_to_nodes_kernel(
    x: tl.tensor, x_rows: tl.tensor, weight: tl.tensor, span: tl.tensor, index: tl.tensor, E: tl.tensor, F: tl.tensor,
    a: tl.tensor, a_rows: tl.tensor, b: tl.tensor, b_rows: tl.tensor, edge_term: tl.tensor, slope: tl.tensor,
    flags: tl.tensor, SOURCE: tl.constexpr, WEIGHTED: tl.constexpr, GATE: tl.constexpr,
    order: tl.tensor, ptr: tl.tensor, outs: tl.tuple, tails: tl.tensor, owners: tl.tensor, B: tl.tensor,
    tiles: tl.tensor, WANT: tl.constexpr, STAT: tl.constexpr, G: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce the messages of each of B targets, piece by piece.

    Args:
        x: [x_rows, F].
        weight: [E, H], read only if WEIGHTED.
        span: the columns of one head, F / H.
        index: int64 [2, E].
        a, b, edge_term: the gate's tensors [a_rows, F], [b_rows, F] and [E, F]. For EQUAL, the last is [E, 1].
        slope: the gate's, as the bits of a float64.
        flags: int64 [1], which gets an edge that points outside its tensor.
        GATE: the gate's mode, the end of `a`, and whether there are a `b` and an `edge_term`.
        SOURCE: the end at which `x` is taken.
        order: int64 [E], the edges in the order of their targets.
        ptr: int64 [B + 1], the offsets of each target's edges in `order`.
        outs: for each statistic a tensor, of which `outs[STAT]` [B, F] is filled.
        tails: [STAT + 1, tiles, F], to fill for the merge.
        owners: int64 [tiles], to fill for the merge.
        WANT, STAT: the statistic SUM, MAX or MIN, as a flag for each and as its number.
        G, R, C: the pieces, edges and lanes of a block.
    """
    wide: tl.constexpr = tails.dtype.element_ty
    is_tail, tile, segment, start, stop, _first, head_end, _last = program_pieces(ptr, B, E, tiles, G)
    real = (segment >= 0) & (segment < B)
    is_stray = (real == 0) & (stop > start)
    tl.store(flags + start * 0, tl.load(order + start, is_stray, 0), is_stray)
    stop = tl.where(real, stop, start)
    filled = stop > start
    if is_tail:
        owner = tl.where(filled & (start == head_end), segment, -1)
        tl.store(owners + tile, owner, tile < tl.where(tl.program_id(1) + tl.program_id(2) == 0, tiles, 0))
    lane = program_lanes(1, C)
    totals = tl.zeros((G, R, C), wide)
    if STAT != SUM:
        totals -= INF
    done, steps = tl.zeros((), tl.int64), tl.max(stop - start)
    while done < steps:
        slot = ((start + done)[:, None] + tl.arange(0, R)[None, :])[:, :, None]
        live = slot < stop[:, None, None]
        at = index, E, tl.load(order + slot, live, 0), live, lane[None, None, :], (lane < F)[None, None, :], F, flags
        value = _message(
            x, x_rows, weight, span, (a, a_rows, b, b_rows, edge_term, slope), at, SOURCE, WEIGHTED, GATE, wide
        )
        if STAT == SUM:
            totals += tl.where(live, value, 0)
        else:
            totals = larger(totals, tl.where(live, -value if STAT == MIN else value, -INF))
        done += R
    if STAT == SUM:
        result = tl.sum(totals, 1)
    else:
        result = column_maxima(totals, lane, F, 1)
        result = tl.where(filled[:, None], -result if STAT == MIN else result, 0)
    stored = (real & (filled.to(tl.int32) >= is_tail.to(tl.int32)))[:, None] & (lane < F)[None, :]
    place = is_tail, tl.where(is_tail, tile, segment)[:, None] * F + lane[None, :], stored, tiles.to(tl.int64) * F
    put(STAT, WANT, result, outs, tails, place)


@triton.jit(do_not_specialize=[*_SIZES, "slope"])
def gspmm_to_edges_kernel(
    x: tl.tensor, x_rows: tl.tensor, weight: tl.tensor, span: tl.tensor, index: tl.tensor, E: tl.tensor, F: tl.tensor,
    a: tl.tensor, a_rows: tl.tensor, b: tl.tensor, b_rows: tl.tensor, edge_term: tl.tensor, slope: tl.tensor,
    flags: tl.tensor, SOURCE: tl.constexpr, WEIGHTED: tl.constexpr, GATE: tl.constexpr,
    out: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Write each edge's message to a row of its own.

    Args:
        x: [x_rows, F].
        weight: [E, H], read only if WEIGHTED.
        span: the columns of one head, F / H.
        index: int64 [2, E].
        a, b, edge_term: the gate's tensors [a_rows, F], [b_rows, F] and [E, F]. For EQUAL, the last is [E, 1].
        slope: the gate's, as the bits of a float64.
        flags: int64 [1], which gets an edge that points outside its tensor.
        GATE: the gate's mode, the end of `a`, and whether there are a `b` and an `edge_term`.
        SOURCE: the end at which `x` is taken.
        out: [E, F], to fill.
        R, C: the edges and lanes of a block.
    """
    wide: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    edge, lane = (tl.program_id(0).to(tl.int64) * R + tl.arange(0, R))[:, None], program_lanes(1, C)[None, :]
    at = index, E, edge, edge < E, lane, lane < F, F, flags
    value = _message(
        x, x_rows, weight, span, (a, a_rows, b, b_rows, edge_term, slope), at, SOURCE, WEIGHTED, GATE, wide
    )
    tl.store(out + edge * F + lane, value.to(out.dtype.element_ty), (edge < E) & (lane < F))


@triton.jit(do_not_specialize=[*_SIZES, "slope"])
def gsddmm_kernel(
    x: tl.tensor, x_rows: tl.tensor, y: tl.tensor, span: tl.tensor, index: tl.tensor, E: tl.tensor, F: tl.tensor,
    a: tl.tensor, a_rows: tl.tensor, b: tl.tensor, b_rows: tl.tensor, edge_term: tl.tensor, slope: tl.tensor,
    flags: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr, GATE: tl.constexpr,
    y_rows: tl.tensor, out: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of R edges.

    Args:
        x: [x_rows, F].
        y: [y_rows, F].
        span: the columns of one head, F / H.
        index: int64 [2, E].
        a, b, edge_term: the gate's tensors [a_rows, F], [b_rows, F] and [E, F]. For EQUAL, the last is [E, 1].
        slope: the gate's, as the bits of a float64.
        flags: int64 [1], which gets an edge that points outside its tensor.
        GATE: the gate's mode, the end of `a`, and whether there are a `b` and an `edge_term`.
        SOURCE, TARGET: the ends at which `x` and `y` are taken.
        out: [E, H], to fill.
        R, C: the edges and lanes of a block.
    """
    wide: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    head, block = tl.program_id(0) % (F // span), tl.program_id(0) // (F // span)
    edge, totals, done = block.to(tl.int64) * R + tl.arange(0, R), tl.zeros((R, C), wide), 0
    while done < span:
        step = (done + tl.arange(0, C))[None, :]
        at = index, E, edge[:, None], (edge < E)[:, None], head * span + step, step < span, F, flags
        value = _read(x, x_rows, SOURCE, at, wide) * _read(y, y_rows, TARGET, at, wide)
        totals += _gated(value, (a, a_rows, b, b_rows, edge_term, slope), at, GATE, wide)
        done += C
    tl.store(out + edge * (F // span) + head, tl.sum(totals, 1).to(out.dtype.element_ty), edge < E)


@functools.cache
def _lanes(width: int) -> int:
    return min(triton.next_power_of_2(width), 64)


def _shared(
    x: Tensor, other: Tensor | None, heads: int, index: Tensor, gate: Gate, flags: Tensor
) -> tuple[object, ...]:
    x = dense(x)
    other, a, b, edge_term = (x if tensor is None else dense(tensor) for tensor in (other, gate.a, gate.b, gate.edge))
    sizes = x.shape[1] // heads, index, index.shape[1], x.shape[1]
    return x, len(x), other, *sizes, a, len(a), b, len(b), edge_term, as_bits(gate.slope), flags


def _form(gate: Gate) -> tuple[int, ...]:
    return gate.mode, gate.end, gate.b is not None, gate.edge is not None


def gspmm(
    x: Tensor, weight: Tensor | None, index: Tensor, source: int, target: int, size: int, reduce: str, gate: Gate,
    adjacency: tuple[Tensor, Tensor] | None, flags: Tensor,
) -> Tensor:  # fmt: skip
    count, width, lanes = index.shape[1], x.shape[1], _lanes(x.shape[1])
    shared = _shared(x, weight, 1 if weight is None else weight.shape[1], index, gate, flags)
    shared = *shared, source, weight is not None, _form(gate)
    with torch.cuda.device_of(x):
        if target == edges.EDGE:
            out, rows = x.new_empty(count, width), 1024 // lanes
            gspmm_to_edges_kernel[(-(-count // rows), *across(width, lanes))](*shared, out, rows, lanes)
            return out
        assert adjacency is not None
        stat, tiles = _STATISTICS[reduce], -(-count // TILE.value)
        out = x.new_empty(size, width, dtype=statistics.accumulator(x.dtype))
        tails, owners = out.new_empty(stat + 1, tiles, width), index.new_empty(tiles)
        rows = 4 if count < 8 * size else 16  # about a node's edges
        # A gate's operands take registers too.
        block = 256 if gate.mode == edges.RECTIFIED else 512 if gate.mode else 1024
        shape, (order, ptr) = {"G": max(min(block // (rows * lanes), 32), 1), "R": rows, "C": lanes}, adjacency
        outs, want = slots_of({stat: out}, tails), flags_of((stat,))
        gspmm_to_nodes_kernel[grid_of(size, tiles, width, shape)](
            *shared, order, ptr, outs, tails, owners, size, tiles, want, stat, **shape
        )
        if tiles > 1:
            shape = merge_shape(width, out.element_size())
            grid = -(-tiles // MERGE_TILES.value), *across(width, shape["C"])
            merge_kernel[grid](ptr, outs, tails, owners, size, count, tiles, want, **shape)
    return out.to(x.dtype)


def gsddmm(
    x: Tensor, y: Tensor, index: Tensor, source: int, target: int, heads: int, gate: Gate, flags: Tensor
) -> Tensor:
    if heads == x.shape[1] > 1:  # there is nothing to add up, and a program for each head would read with a stride
        rest: tuple[int, int, str] = edges.EDGE, index.shape[1], "sum"
        return gspmm(
            x, gspmm(y, None, index, target, *rest, Gate(), None, flags), index, source, *rest, gate, None, flags
        )
    out, lanes = x.new_empty(index.shape[1], heads), _lanes(x.shape[1] // heads)
    shared, rows = _shared(x, y, heads, index, gate, flags), 1024 // lanes
    with torch.cuda.device_of(x):
        gsddmm_kernel[(-(-len(out) // rows) * heads,)](*shared, source, target, _form(gate), len(y), out, rows, lanes)
    return out
