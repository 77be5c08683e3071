"""The commonest operations on the CPU, each as one loop over whole segments, in one call.

numba_segments.py can do all of these. But on a small batch its cutting and dispatch cost more than the work,
and it passes twice over memory for a softmax. Here a segment is finished while it is in the cache. Threads take
runs of segments, so `suits` leaves an input that one segment dominates to numba_segments.py.

Each loop takes `(flag, ptr, low, high, width, at, zero)`: it does the segments `low:high`, of the type of `zero`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.memory import empty
from tdgraph.kernels.numba_lanes import RUN, fence, fill_run, stream_line, sum_run
from tdgraph.kernels.numba_segments import NARROW, PIECE_ROWS, THREADED_ELEMENTS, ZERO, finite, fold
from tdgraph.kernels.numba_threads import run_threaded
from tdgraph.kernels.numba_tools import (
    cast,
    exp,
    inline,
    kernel,
    one_of,
    pointer,
    size_of,
)
from tdgraph.kernels.stats import DOT, MAX, MAX_TIES, MIN, SUM, check_offsets

UNCACHED = 1 << 24  # the bytes from which a gradient would not stay in the cache anyway
GROUP = 4096  # the elements of narrow rows whose exponentials are taken in one loop


class Arrays(NamedTuple):
    """The addresses that a loop works on, and the rows of `x`."""

    x: int
    grad: int
    out: int
    extremes: int
    scratch: np.int64  # three rows of 8 bytes a column
    rows: int


@inline
def _row(address: int, row: int, width: int, zero: Any) -> Any:
    return pointer(address + row * width * size_of(zero), zero)


@inline
def _total(stat: int, out: Any, x: int, other: int, start: int, stop: int, width: int, scratch: int, zero: Any) -> None:
    """The SUM of the rows `start:stop` of `x`, or their DOT with `other`. Many rows are added up in pieces."""
    wide, first = pointer(scratch + 16 * width, 0.0), start
    while True:
        values, rows = _row(x, first, width, zero), min(stop - first, PIECE_ROWS)
        fold(stat, out, values, rows, width, _row(other, first, width, zero), values, zero)
        if stop - start <= PIECE_ROWS:
            return
        for c in range(width):
            wide[c] = out[c] + wide[c] if first > start else out[c]
            out[c] = wide[c]
        first += rows
        if first == stop:
            return


@inline
def _extreme(least: bool, out: Any, x: Any, rows: int, width: int, zero: Any) -> None:
    far = cast(np.inf if rows else 0.0, zero)
    if least:
        fold(MIN, out, x, rows, width, x, x, far)
    else:
        fold(MAX, out, x, rows, width, x, x, zero - far)


def _sums(mean: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    for s in range(low, high):
        out = _row(at.out, s, width, zero)
        if width == 1 and ptr[s + 1] + RUN <= at.rows:
            total = 0.0
            for first in range(ptr[s], ptr[s + 1], RUN):
                total += sum_run(_row(at.x, first, 1, zero), min(ptr[s + 1] - first, RUN))
            out[0] = total
        else:
            _total(SUM, out, at.x, at.x, ptr[s], ptr[s + 1], width, at.scratch, zero)
        if mean:
            count = cast(max(ptr[s + 1] - ptr[s], 1), zero)
            for c in range(width):
                out[c] /= count


def _sums_backward(mean: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    end, row, pitch = ptr[high], pointer(at.scratch, zero), width * size_of(zero)
    streams = at.rows * pitch >= UNCACHED and (at.out | pitch) % 64 == 0
    for s in range(low, high):
        rows, out, grad = ptr[s + 1] - ptr[s], _row(at.out, ptr[s], width, zero), _row(at.grad, s, width, zero)
        if width == 1 and ptr[s + 1] + RUN <= end:  # what reaches into later segments is overwritten
            value = grad[0] / cast(rows, zero) if mean else grad[0]
            for first in range(ptr[s], ptr[s + 1], RUN):
                fill_run(_row(at.out, first, 1, zero), value)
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


def _extremes(least: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    for s in range(low, high):
        x = _row(at.x, ptr[s], width, zero)
        _extreme(least, _row(at.out, s, width, zero), x, ptr[s + 1] - ptr[s], width, zero)


def _extremes_backward(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    """One pass gives each extreme the whole gradient. Only ties need a second."""
    ties = pointer(at.scratch, zero)
    for s in range(low, high):
        rows, x, out = ptr[s + 1] - ptr[s], _row(at.x, ptr[s], width, zero), _row(at.out, ptr[s], width, zero)
        top, grad, hits = _row(at.extremes, s, width, zero), _row(at.grad, s, width, zero), np.int32(0)
        if width == 1:
            best, whole = top[0], grad[0]
            for r in range(rows):
                hit = (x[r] == best) | (x[r] != x[r])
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


def _softmax(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    row = pointer(at.scratch, zero)
    while low < high:
        stop = low + 1
        while width < NARROW and stop < high and (ptr[stop + 1] - ptr[low]) * width <= GROUP:
            stop += 1
        for s in range(low, stop):
            rows, x, y = ptr[s + 1] - ptr[s], _row(at.x, ptr[s], width, zero), _row(at.out, ptr[s], width, zero)
            _extreme(False, row, x, rows, width, zero)
            for c in range(width):
                row[c] = finite(row[c])
            for r in range(rows):
                for c in range(width):
                    centred = x[r * width + c] - row[c]
                    y[r * width + c] = centred if width < NARROW else exp(centred)
        if width < NARROW:
            y = _row(at.out, ptr[low], width, zero)
            for i in range((ptr[stop] - ptr[low]) * width):
                y[i] = exp(y[i])
        for s in range(low, stop):
            _total(SUM, row, at.out, at.out, ptr[s], ptr[s + 1], width, at.scratch, zero)
            for c in range(width):
                row[c] = cast(1, zero) / row[c]
            y = _row(at.out, ptr[s], width, zero)
            for r in range(ptr[s + 1] - ptr[s]):
                for c in range(width):
                    y[r * width + c] *= row[c]
        low = stop


def _softmax_backward(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    row = pointer(at.scratch, zero)
    for s in range(low, high):
        _total(DOT, row, at.x, at.grad, ptr[s], ptr[s + 1], width, at.scratch, zero)
        y, grad = _row(at.x, ptr[s], width, zero), _row(at.grad, ptr[s], width, zero)
        out = _row(at.out, ptr[s], width, zero)
        for r in range(ptr[s + 1] - ptr[s]):
            for c in range(width):
                out[r * width + c] = y[r * width + c] * (grad[r * width + c] - row[c])


# A job is its flag, repeated as often as the place of its loop here, counted from 1. The first two give [B, F].
_loop = one_of(_sums, _extremes, _softmax, _sums_backward, _extremes_backward, _softmax_backward)
JOBS = {
    name: ((flag,) * place, (flag,) * (place + 3))
    for name, place, flag in [("sum", 1, 0), ("mean", 1, 1), ("max", 2, 0), ("min", 2, 1), ("softmax", 3, 0)]
}


@inline
def _offsets_fit(ptr: Any, low: int, high: int, rows: int) -> bool:
    signs = ptr[low] | (rows - ptr[high])
    for s in range(low, high):
        signs |= ptr[s + 1] | (ptr[s + 1] - ptr[s])
    return signs >= 0


@kernel
def _run(job: Any, sizes: Any, tensors: Any, zero: Any, low: int, high: int) -> bool:
    """Do the segments `low:high`. False, with nothing done, if their offsets are bad."""
    (count, rows, width), ptr, out = sizes, pointer(tensors[0], np.int64(0)), pointer(tensors[3], zero)
    if not _offsets_fit(ptr, low, high, rows):
        return False
    if len(job) > 2:
        for i in range(ptr[0] * width if low == 0 else 0):
            out[i] = 0
        for i in range(ptr[high] * width, rows * width if high == count else 0):
            out[i] = 0
    scratch = np.empty(3 * width + 1, np.float64)
    at = Arrays(tensors[1], tensors[2], tensors[3], tensors[4], np.int64(scratch.ctypes.data), rows)
    if width == 1:  # as a constant, it removes the loops along a row
        _loop(job, job[0] != 0, ptr, low, high, np.int64(1), at, zero)
    else:
        _loop(job, job[0] != 0, ptr, low, high, width, at, zero)
    scratch[0] = 0  # numba frees an array after its last use
    return True


@kernel
def _longest(offsets: int, count: int, rows: int) -> int:
    """The rows of the longest segment; all of them if the offsets are bad."""
    ptr, longest = pointer(offsets, np.int64(0)), 0
    for s in range(count):
        longest = max(longest, ptr[s + 1] - ptr[s])
    return longest if count and _offsets_fit(ptr, 0, count, rows) else rows


def suits(ptr: Tensor, rows: int, width: int) -> bool:
    """Whether no segment would hold up threads. Their number has no say, so that it changes no bit."""
    return rows * width < THREADED_ELEMENTS or 4 * _longest(ptr.data_ptr(), ptr.shape[0] - 1, rows) < rows


def run(
    name: str, ptr: Tensor, rows: int, x: Tensor | None, grad: Tensor | None = None, extremes: Tensor | None = None
) -> Tensor:
    """The operation `name` on `x`; or, with `grad`, its gradient, for which a softmax takes its result as `x`.

    All are contiguous, `ptr` is int64, and `x` and `grad` have one type. The gradient of a sum needs no `x`,
    and that of an extreme needs the result too.
    """
    like: Any = x if grad is None else grad
    job, count, width, dtype = JOBS[name][grad is not None], ptr.shape[0] - 1, like.shape[1], like.dtype
    out = empty((rows if len(job) > 2 else count, width), dtype)
    tensors = (
        ptr.data_ptr(),
        0 if x is None else x.data_ptr(),
        0 if grad is None else grad.data_ptr(),
        out.data_ptr(),
        0 if extremes is None else extremes.data_ptr(),
    )
    if rows * width >= THREADED_ELEMENTS and torch.get_num_threads() > 1 and suits(ptr, rows, width):
        offsets = ptr.numpy()
        if run_threaded(_run, offsets[:-1], offsets[-1], job, (count, rows, width), tensors, ZERO[dtype]):
            return out
    if not _run(job, (count, rows, width), tensors, ZERO[dtype], 0, count):
        check_offsets(ptr, rows)
    return out
