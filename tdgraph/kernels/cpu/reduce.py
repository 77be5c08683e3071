"""`segment_reduce` on the CPU.

A lone sum, mean, maximum or minimum of ordinary segments is one loop: see segment_loops.py. All else goes by
statistics.

Segments are cut into pieces that fit the cache. Each statistic is a short loop over a piece, so several of
them cost one pass over memory. Threads take runs of pieces with equal numbers of rows, and the pieces of a
long segment are merged in float64. The cuts depend on the width alone, so the thread count changes no bit.

Tensors arrive as addresses, with 0 for one that is absent; `zero` carries their type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels import statistics
from tdgraph.kernels.cpu.segment_loops import (
    NARROW,
    PIECE_ROWS,
    THREADED_ELEMENTS,
    ZERO,
    Arrays,
    SegmentLoop,
    can_run,
    finite,
    fold,
    max_or_min_of,
    row_at,
    total_of,
)
from tdgraph.kernels.cpu.simd import RUN, fence, fill_run, stream_line, sum_run
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import cast, exp, inline, kernel, pointer, size_of
from tdgraph.kernels.memory import dense, empty
from tdgraph.kernels.statistics import (
    BUILDS_ON,
    CENTRE,
    COUNT,
    DOT,
    MAX,
    MAX_TIES,
    MEAN,
    MIN,
    MIN_TIES,
    PROD,
    SUM,
    SUMEXP,
    VAR,
    ZEROS,
    Stats,
    accumulator,
    check_offsets,
)

VARIANTS = ("sum", "mean", "max", "min", "var", "std", "logsumexp", "prod")
PIECE_ELEMENTS = 16384
UNCACHED = 1 << 24  # the bytes from which a gradient would not stay in the cache anyway

START, STOP, SEGMENT, FIRST, LENGTH = range(5)  # a piece: its rows, its segment and that one's rows


@kernel
def _cut(ptr: Any, rows: int, limit: int) -> Any:
    """ptr: [B + 1] -> the pieces [P, 5] of at most `limit` rows, at least one a segment. None if `ptr` is bad."""
    count = 0
    if ptr[0] < 0 or ptr[-1] > rows:
        return None
    for s in range(len(ptr) - 1):
        if ptr[s + 1] < ptr[s]:
            return None
        length = ptr[s + 1] - ptr[s]
        count += 1 if length <= limit else (length + limit - 1) // limit
    pieces = np.empty((count, 5), np.int64)
    s, start = 0, np.int64(ptr[0])
    for p in range(count):
        stop = min(start + limit, ptr[s + 1])
        pieces[p, START], pieces[p, STOP], pieces[p, SEGMENT] = start, stop, s
        pieces[p, FIRST], pieces[p, LENGTH] = ptr[s], ptr[s + 1] - ptr[s]
        start = stop
        s += stop == ptr[s + 1]
    return pieces


@inline
def _divide(out: Any, source: Any, width: int, count: Any) -> None:
    for c in range(width):
        out[c] = source[c] / count


@inline
def _product(out: Any, zeros: Any, x: Any, rows: int, width: int, zero: Any) -> None:
    for c in range(width):
        out[c], zeros[c] = 1, 0
    for r in range(rows):
        for c in range(width):
            value = x[r * width + c]
            out[c] *= cast(1, zero) if value == 0 else value
            zeros[c] += cast(value == 0, zero)


@kernel
def _reduce_stats(
    pieces: Any, values: int, weights: int, outs: Any, width: int, zero: Any, low: int, high: int
) -> None:
    """Row p of each of `outs` = that statistic of piece p.

    Args:
        pieces: int64 [P, 5].
        values: [N, width].
        weights: [N, width], read only for DOT.
        outs: for each statistic the address of [P, width], to fill, or 0.
    """
    pitch = width * size_of(zero)
    for p in range(low, high):
        rows, at = pieces[p, STOP] - pieces[p, START], p * pitch
        x = pointer(values + pieces[p, START] * pitch, zero)
        count, far = cast(max(rows, 1), zero), cast(np.inf if rows else 0.0, zero)
        top, bottom = pointer(outs[MAX] + at, zero), pointer(outs[MIN] + at, zero)
        if outs[SUM] or outs[MEAN]:
            total = pointer((outs[SUM] or outs[MEAN]) + at, zero)
            fold(SUM, total, x, rows, width, x, x, zero)
            if outs[MEAN]:
                _divide(pointer(outs[MEAN] + at, zero), total, width, count)
        if outs[MAX]:
            fold(MAX, top, x, rows, width, x, x, zero - far)
        if outs[MIN]:
            fold(MIN, bottom, x, rows, width, x, x, far)
        if outs[MAX_TIES]:
            fold(MAX_TIES, pointer(outs[MAX_TIES] + at, zero), x, rows, width, top, x, zero)
        if outs[MIN_TIES]:
            fold(MAX_TIES, pointer(outs[MIN_TIES] + at, zero), x, rows, width, bottom, x, zero)
        if outs[VAR]:
            first = pointer(values + pieces[p, FIRST] * pitch, zero)
            centre, var = pointer(outs[CENTRE] + at, zero), pointer(outs[VAR] + at, zero)
            fold(CENTRE, centre, x, rows, width, first, x, zero)
            _divide(centre, centre, width, count)
            fold(VAR, var, x, rows, width, first, centre, zero)
            _divide(var, var, width, count)
        if outs[SUMEXP]:
            fold(SUMEXP, pointer(outs[SUMEXP] + at, zero), x, rows, width, top, x, cast(rows == 0, zero))
        if outs[PROD]:
            _product(pointer(outs[PROD] + at, zero), pointer(outs[ZEROS] + at, zero), x, rows, width, zero)
        if outs[DOT]:
            weight = pointer(weights + pieces[p, START] * pitch, zero)
            fold(DOT, pointer(outs[DOT] + at, zero), x, rows, width, weight, x, zero)


@kernel
def _merge(pieces: Any, parts: Any, outs: Any, width: int, zero: Any) -> None:
    """Turn statistics of pieces into those of segments. Each builds only on those numbered before it.

    Args:
        pieces: int64 [P, 5].
        parts: for each statistic the address of [P, width], or 0.
        outs: likewise of [B, width], to fill.
    """
    totals = np.empty(width, np.float64)
    for stat in range(COUNT):
        if not outs[stat]:
            continue
        base = BUILDS_ON[stat]
        part, out = pointer(parts[stat], zero), pointer(outs[stat], zero)
        part_base, out_base = pointer(parts[base], zero), pointer(outs[base], zero)
        for p in range(len(pieces)):
            rows, length = pieces[p, STOP] - pieces[p, START], pieces[p, LENGTH]
            i, o = p * width, pieces[p, SEGMENT] * width
            if rows == length:
                for c in range(width):
                    out[o + c] = part[i + c]
                continue
            if pieces[p, START] == pieces[p, FIRST]:
                totals.fill(-np.inf if stat == MAX else np.inf if stat == MIN else 1.0 if stat == PROD else 0.0)
            share = rows / length
            for c in range(width):
                value, total = np.float64(part[i + c]), totals[c]
                if stat == MAX:
                    total = value if value > total or value != value else total
                elif stat == MIN:
                    total = value if value < total or value != value else total
                elif stat in (MAX_TIES, MIN_TIES):
                    piece_best = part_base[i + c]
                    total += value if piece_best == out_base[o + c] or piece_best != piece_best else 0.0
                elif stat in (MEAN, CENTRE):
                    total += share * value
                elif stat == VAR:
                    total += share * (value + (np.float64(part_base[i + c]) - out_base[o + c]) ** 2)
                elif stat == SUMEXP:
                    total += value * np.exp(np.float64(part_base[i + c]) - finite(out_base[o + c]))
                elif stat == PROD:
                    total *= value
                else:
                    total += value
                totals[c] = total
                out[o + c] = total


@inline
def _term(stat: int, x: Any, i: int, g: Any, a: Any, b: Any, c: int) -> Any:
    value = x[i]
    if stat == MAX:
        return g if (value == a[c]) | (value != value) else cast(0, value)
    if stat == VAR:
        return g * (value - a[c] - b[c])
    if stat == SUMEXP:
        return g * exp(value - finite(a[c]))
    if stat == PROD:
        return (g if value == 0 else g / value) if a[c] == (value == 0) else cast(0, value)
    return value * (a[i] - g)


@inline
def _add_term(stat: int, out: Any, x: Any, rows: int, width: int, g: Any, a: Any, b: Any) -> None:
    if width == 1:
        for r in range(rows):
            out[r] += _term(stat, x, r, g[0], a, b, 0)
    else:
        for r in range(rows):
            for c in range(width):
                out[r * width + c] += _term(stat, x, r * width + c, g[c], a, b, c)


@kernel
def _broadcast_grads(
    pieces: Any, tensors: Any, stats: Any, grads: Any, width: int, zero: Any, low: int, high: int
) -> None:
    """Give the rows of the pieces `low:high` the terms that ../statistics.py lists.

    Args:
        pieces: int64 [P, 5].
        tensors: the addresses of the result, `x` and `weight`, each [N, width].
        stats, grads: for each statistic the address of [B, width], or 0.
    """
    result, values, weights = tensors
    pitch = width * size_of(zero)
    scratch = np.empty(width, np.float64)
    g = pointer(np.int64(scratch.ctypes.data), zero)
    for p in range(low, high):
        rows, at, offset = pieces[p, STOP] - pieces[p, START], pieces[p, SEGMENT] * pitch, pieces[p, START] * pitch
        out, x = pointer(result + offset, zero), pointer(values + offset, zero)
        count = cast(pieces[p, LENGTH], zero)
        for c in range(width):
            g[c] = pointer(grads[SUM] + at, zero)[c] if grads[SUM] else zero
        if grads[MEAN]:
            for c in range(width):
                g[c] += pointer(grads[MEAN] + at, zero)[c] / count
        if width == 1:
            for r in range(rows):
                out[r] = g[0]
        else:
            for r in range(rows):
                for c in range(width):
                    out[r * width + c] = g[c]
        for stat, ties in ((MAX, MAX_TIES), (MIN, MIN_TIES)):
            if grads[stat]:
                for c in range(width):
                    g[c] = pointer(grads[stat] + at, zero)[c] / pointer(stats[ties] + at, zero)[c]
                _add_term(MAX, out, x, rows, width, g, pointer(stats[stat] + at, zero), x)
        if grads[VAR]:
            _divide(g, pointer(grads[VAR] + at, zero), width, count / cast(2, zero))
            first = pointer(values + pieces[p, FIRST] * pitch, zero)
            _add_term(VAR, out, x, rows, width, g, first, pointer(stats[CENTRE] + at, zero))
        if grads[SUMEXP]:
            for c in range(width):
                g[c] = pointer(grads[SUMEXP] + at, zero)[c] / pointer(stats[SUMEXP] + at, zero)[c]
            _add_term(SUMEXP, out, x, rows, width, g, pointer(stats[MAX] + at, zero), x)
        if grads[PROD]:
            for c in range(width):
                g[c] = pointer(grads[PROD] + at, zero)[c] * pointer(stats[PROD] + at, zero)[c]
            _add_term(PROD, out, x, rows, width, g, pointer(stats[ZEROS] + at, zero), x)
        if grads[DOT]:
            _add_term(DOT, out, x, rows, width, pointer(grads[DOT] + at, zero), pointer(weights + offset, zero), x)
    scratch[0] = 0  # numba frees an array after its last use, and `g` points into this one


def _pieces(ptr: Tensor, rows: int, width: int) -> Any:
    limit = max(PIECE_ROWS, PIECE_ELEMENTS // max(width, NARROW))
    pieces = _cut(ptr.numpy(), rows, limit)
    if pieces is None:
        check_offsets(ptr, rows)
    return pieces


def _addresses(tensors: Stats) -> tuple[int, ...]:
    addresses = [0] * COUNT
    for stat, tensor in tensors.items():
        addresses[stat] = tensor.data_ptr()
    return tuple(addresses)


def _widened(tensor: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, int]:
    """`tensor` in `dtype`, since numba has no half types, and its address."""
    if tensor is None:
        return None, 0
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor, tensor.data_ptr()


def _run(function: Any, elements: int, pieces: Any, *args: Any) -> None:
    if elements < THREADED_ELEMENTS or not run_threaded(function, pieces[:, START], pieces[-1, STOP], pieces, *args):
        function(pieces, *args, 0, len(pieces))


def reduce_stats(x: Tensor, ptr: Tensor, want: Sequence[int], weight: Tensor | None = None) -> Stats:
    (rows, width), segments, dtype = x.shape, ptr.shape[0] - 1, accumulator(x.dtype)
    pieces, zero = _pieces(ptr, rows, width), ZERO[dtype]
    outs = parts = {stat: x.new_empty((segments, width), dtype=dtype) for stat in want}
    if segments and width:
        if len(pieces) > segments:
            parts = {stat: x.new_empty((len(pieces), width), dtype=dtype) for stat in want}
        values, weights = _widened(x, dtype), _widened(weight, dtype)
        _run(_reduce_stats, rows * width, pieces, values[1], weights[1], _addresses(parts), width, zero)
        if parts is not outs:
            _merge(pieces, _addresses(parts), _addresses(outs), width, zero)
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
    (rows, width), wide = shape, accumulator(dtype)
    pieces = _pieces(ptr, rows, width)
    out = empty(shape, wide)
    if not len(pieces) or pieces[0, START] > 0 or pieces[-1, STOP] < rows:
        out.zero_()
    if len(pieces) and width:
        values, weights = _widened(x, wide), _widened(weight, wide)
        args = (out.data_ptr(), values[1], weights[1]), _addresses(stats), _addresses(grads), width, ZERO[wide]
        _run(_broadcast_grads, rows * width, pieces, *args)
    return out if wide is dtype else out.to(dtype)


def _sums(mean: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    for s in range(low, high):
        out = row_at(at.out, s, width, zero)
        if width == 1 and ptr[s + 1] + RUN <= at.rows:
            total = 0.0
            for first in range(ptr[s], ptr[s + 1], RUN):
                total += sum_run(row_at(at.x, first, 1, zero), min(ptr[s + 1] - first, RUN))
            out[0] = total
        else:
            total_of(SUM, out, at.x, at.x, ptr[s], ptr[s + 1], width, at.scratch, zero)
        if mean:
            count = cast(max(ptr[s + 1] - ptr[s], 1), zero)
            for c in range(width):
                out[c] /= count


def _sums_backward(mean: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    end, row, pitch = ptr[high], pointer(at.scratch, zero), width * size_of(zero)
    streams = at.rows * pitch >= UNCACHED and (at.out | pitch) % 64 == 0
    for s in range(low, high):
        rows, out, grad = ptr[s + 1] - ptr[s], row_at(at.out, ptr[s], width, zero), row_at(at.grad, s, width, zero)
        if width == 1 and ptr[s + 1] + RUN <= end:  # what reaches into later segments is overwritten
            value = grad[0] / cast(rows, zero) if mean else grad[0]
            for first in range(ptr[s], ptr[s + 1], RUN):
                fill_run(row_at(at.out, first, 1, zero), value)
        else:
            for c in range(width):
                row[c] = grad[c] / cast(rows, zero) if mean else grad[c]
            for r in range(rows):
                if streams:
                    for byte in range(0, pitch, 64):
                        stream_line(at.out + (ptr[s] + r) * pitch + byte, at.scratch + byte)
                else:
                    for c in range(width):
                        out[r * width + c] = row[c]
    fence()


def _max_or_min(least: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    for s in range(low, high):
        x = row_at(at.x, ptr[s], width, zero)
        max_or_min_of(least, row_at(at.out, s, width, zero), x, ptr[s + 1] - ptr[s], width, zero)


def _max_or_min_backward(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    """One pass gives each maximum or minimum the whole gradient. Only ties need a second."""
    ties = pointer(at.scratch, zero)
    for s in range(low, high):
        rows, x, out = ptr[s + 1] - ptr[s], row_at(at.x, ptr[s], width, zero), row_at(at.out, ptr[s], width, zero)
        top, grad, hits = row_at(at.best, s, width, zero), row_at(at.grad, s, width, zero), np.int32(0)
        if width == 1:
            peak, whole = top[0], grad[0]
            for r in range(rows):
                hit = (x[r] == peak) | (x[r] != x[r])
                out[r], hits = whole if hit else zero, cast(hits + hit, hits)
        else:
            for r in range(rows):
                for c in range(width):
                    value, whole = x[r * width + c], grad[c]
                    hit = (value == top[c]) | (value != value)
                    out[r * width + c], hits = whole if hit else zero, cast(hits + hit, hits)
        if rows and (hits != width or rows * width >> 31):
            fold(MAX_TIES, ties, x, rows, width, top, x, zero)
            for r in range(rows):
                for c in range(width):
                    out[r * width + c] /= ties[c]


_SUMS = SegmentLoop(_sums, fills_rows=False, is_light=True), SegmentLoop(_sums_backward, fills_rows=True, is_light=True)
_MAX_OR_MIN = SegmentLoop(_max_or_min, fills_rows=False), SegmentLoop(_max_or_min_backward, fills_rows=True)
# The loops of the forward and the backward pass, and their flag.
_LOOPS: dict[tuple[str, ...], Any] = {
    ("sum",): (*_SUMS, False),
    ("mean",): (*_SUMS, True),
    ("max",): (*_MAX_OR_MIN, False),
    ("min",): (*_MAX_OR_MIN, True),
}


def forward(x: Tensor, ptr: Tensor, names: tuple[str, ...], for_backward: bool) -> list[Tensor]:
    loops, rows = _LOOPS.get(names), x.shape[0]
    if loops is None or not can_run(ptr, rows, x):
        return statistics.forward(reduce_stats, x, ptr, names, for_backward)
    result = loops[0].run(loops[2], ptr, rows, dense(x))
    # The caller may write to its result. The loop counts the ties itself.
    return [result, result.clone()] if for_backward and loops[0] is _MAX_OR_MIN[0] else [result]


def backward(
    x: Tensor | None, ptr: Tensor, names: tuple[str, ...], kept: Sequence[Tensor], grads: Sequence[Tensor], rows: int
) -> Tensor:
    loops = _LOOPS.get(names)
    if loops is None or not can_run(ptr, rows, grads[0]):
        return statistics.backward(broadcast_grads, x, ptr, names, kept, grads, rows)
    x, best = (dense(x), kept[0].contiguous()) if kept and x is not None else (None, None)
    return loops[1].run(loops[2], ptr, rows, x, dense(grads[0]), best)
