"""`reduce` and `spread` (see stats.py) for the CPU.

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

from tdgraph.kernels.memory import empty
from tdgraph.kernels.numba_threads import run_threaded
from tdgraph.kernels.numba_tools import (
    cast,
    exp,
    inline,
    kernel,
    pointer,
    size_of,
)
from tdgraph.kernels.stats import (
    BUILDS_ON,
    CENTRE,
    COUNT,
    DOT,
    MAX,
    MAX_TIES,
    MEAN,
    MIN,
    MIN_TIES,
    SUM,
    SUMEXP,
    VAR,
    Stats,
    accumulator,
    check_offsets,
)

PIECE_ELEMENTS = 16384
PIECE_ROWS = 256  # at least, however wide the rows are
THREADED_ELEMENTS = 1 << 17  # below this, waking threads costs more than it saves
NARROW = 8  # below this width, a loop along a column beats a loop along a row
WIDE = 128  # from this width, four rows at once are too far apart for the processor to read ahead

START, STOP, SEGMENT, FIRST, LENGTH = range(5)  # a piece: its rows, its segment and that one's rows
ZERO = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


@kernel
def _cut(ptr: Any, rows: int, limit: int) -> Any:
    """The pieces [P, 5] of at most `limit` rows, at least one a segment. None if `ptr` is bad."""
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
def finite(value: Any) -> Any:
    return value if abs(value) < np.inf else cast(0, value)


@inline
def _step(stat: int, total: Any, x: Any, i: int, a: Any, b: Any, c: int) -> Any:
    """`total` with element `i`, of column `c`, taken in. `a` and `b` are what `stat` builds on."""
    value = x[i]
    if stat == SUM:
        return total + value
    if stat == MAX:
        return value if (value > total) | (value != value) else total
    if stat == MIN:
        return value if (value < total) | (value != value) else total
    if stat == MAX_TIES:
        return total + cast((value == a[c]) | (value != value), value)
    if stat == CENTRE:
        return total + (value - a[c])
    if stat == VAR:
        return total + (value - a[c] - b[c]) * (value - a[c] - b[c])
    if stat == SUMEXP:
        return total + exp(value - finite(a[c]))
    return total + value * a[i]


@inline
def fold(stat: int, out: Any, x: Any, rows: int, width: int, a: Any, b: Any, initial: Any) -> None:
    """out[c] = `stat` over column c of the `rows` rows at `x`."""
    if width < NARROW:
        for c in range(width):
            total = initial
            for r in range(rows):
                total = _step(stat, total, x, r * width + c, a, b, c)
            out[c] = total
        return
    for c in range(width):
        out[c] = initial
    sweeps = rows // 4 if width < WIDE else 0
    for r in range(sweeps):  # four rows a sweep: `out` is loaded and stored a quarter as often
        i = 4 * r * width
        for c in range(width):
            total = _step(stat, out[c], x, i + c, a, b, c)
            total = _step(stat, total, x, i + width + c, a, b, c)
            total = _step(stat, total, x, i + 2 * width + c, a, b, c)
            out[c] = _step(stat, total, x, i + 3 * width + c, a, b, c)
    for r in range(4 * sweeps, rows):
        for c in range(width):
            out[c] = _step(stat, out[c], x, r * width + c, a, b, c)


@inline
def _divide(out: Any, source: Any, width: int, count: Any) -> None:
    for c in range(width):
        out[c] = source[c] / count


@kernel
def _reduce(pieces: Any, values: int, weights: int, outs: Any, width: int, zero: Any, low: int, high: int) -> None:
    """Row p of each of `outs` = that statistic of piece p."""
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
        if outs[DOT]:
            weight = pointer(weights + pieces[p, START] * pitch, zero)
            fold(DOT, pointer(outs[DOT] + at, zero), x, rows, width, weight, x, zero)


@kernel
def _merge(pieces: Any, parts: Any, outs: Any, width: int, zero: Any) -> None:
    """Turn statistics of pieces into those of segments. Each builds only on those numbered before it."""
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
                totals.fill(-np.inf if stat == MAX else np.inf if stat == MIN else 0.0)
            share = rows / length
            for c in range(width):
                value, total = np.float64(part[i + c]), totals[c]
                if stat == MAX:
                    total = value if value > total or value != value else total
                elif stat == MIN:
                    total = value if value < total or value != value else total
                elif stat in (MAX_TIES, MIN_TIES):
                    own = part_base[i + c]
                    total += value if own == out_base[o + c] or own != own else 0.0
                elif stat in (MEAN, CENTRE):
                    total += share * value
                elif stat == VAR:
                    total += share * (value + (np.float64(part_base[i + c]) - out_base[o + c]) ** 2)
                elif stat == SUMEXP:
                    total += value * np.exp(np.float64(part_base[i + c]) - finite(out_base[o + c]))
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
def _spread(pieces: Any, tensors: Any, stats: Any, grads: Any, width: int, zero: Any, low: int, high: int) -> None:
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


def reduce(x: Tensor, ptr: Tensor, want: Sequence[int], weight: Tensor | None = None) -> Stats:
    (rows, width), segments, dtype = x.shape, ptr.shape[0] - 1, accumulator(x.dtype)
    pieces, zero = _pieces(ptr, rows, width), ZERO[dtype]
    outs = parts = {stat: x.new_empty((segments, width), dtype=dtype) for stat in want}
    if segments and width:
        if len(pieces) > segments:
            parts = {stat: x.new_empty((len(pieces), width), dtype=dtype) for stat in want}
        values, weights = _widened(x, dtype), _widened(weight, dtype)
        _run(_reduce, rows * width, pieces, values[1], weights[1], _addresses(parts), width, zero)
        if parts is not outs:
            _merge(pieces, _addresses(parts), _addresses(outs), width, zero)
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
    (rows, width), wide = shape, accumulator(dtype)
    pieces = _pieces(ptr, rows, width)
    out = empty(shape, wide)
    if not len(pieces) or pieces[0, START] > 0 or pieces[-1, STOP] < rows:
        out.zero_()
    if len(pieces) and width:
        values, weights = _widened(x, wide), _widened(weight, wide)
        args = (out.data_ptr(), values[1], weights[1]), _addresses(stats), _addresses(grads), width, ZERO[wide]
        _run(_spread, rows * width, pieces, *args)
    return out if wide is dtype else out.to(dtype)
