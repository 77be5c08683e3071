"""Loops over whole segments, which finish each one while it is in the cache.

They cost less to start than the pieces of reduce.py. Threads take runs of segments, so `can_run` leaves an input
that one segment dominates to the pieces.

A loop takes `(flag, ptr, low, high, width, at, zero)`: it does the segments `low:high`, of the type of `zero`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import cast, exp, inline, kernel, pointer, size_of
from tdgraph.kernels.memory import empty
from tdgraph.kernels.statistics import CENTRE, MAX, MAX_TIES, MIN, SUM, SUMEXP, VAR, check_offsets

PIECE_ROWS = 256  # at least, however wide the rows are
THREADED_ELEMENTS = 1 << 17  # below this, waking threads costs more than it saves
NARROW = 8  # below this width, a loop along a column beats a loop along a row
WIDE = 128  # from this width, four rows at once are too far apart for the processor to read ahead
ZERO: dict[torch.dtype, Any] = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


class Arrays(NamedTuple):
    """The addresses that a loop works on, and the rows of `x`."""

    x: int  # [N, F]
    grad: int  # of the shape of the forward pass's result
    out: int  # [B, F] or [N, F], to fill
    best: int  # [B, F], the maxima or minima that the forward pass found
    scratch: np.int64  # three rows of 8 bytes a column
    rows: int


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
def row_at(address: int, row: int, width: int, zero: Any) -> Any:
    return pointer(address + row * width * size_of(zero), zero)


@inline
def total_of(
    stat: int, out: Any, x: int, other: int, start: int, stop: int, width: int, scratch: int, zero: Any
) -> None:
    """The SUM of the rows `start:stop` of `x`, or their DOT with `other`. Many rows are added up in pieces."""
    wide, first = pointer(scratch + 16 * width, 0.0), start
    while True:
        values, rows = row_at(x, first, width, zero), min(stop - first, PIECE_ROWS)
        fold(stat, out, values, rows, width, row_at(other, first, width, zero), values, zero)
        if stop - start <= PIECE_ROWS:
            return
        for c in range(width):
            wide[c] = out[c] + wide[c] if first > start else out[c]
            out[c] = wide[c]
        first += rows
        if first == stop:
            return


@inline
def max_or_min_of(least: bool, out: Any, x: Any, rows: int, width: int, zero: Any) -> None:
    far = cast(np.inf if rows else 0.0, zero)
    if least:
        fold(MIN, out, x, rows, width, x, x, far)
    else:
        fold(MAX, out, x, rows, width, x, x, zero - far)


@inline
def _offsets_fit(ptr: Any, low: int, high: int, rows: int) -> bool:
    signs = ptr[low] | (rows - ptr[high])
    for s in range(low, high):
        signs |= ptr[s + 1] | (ptr[s + 1] - ptr[s])
    return signs >= 0


@kernel
def _longest(offsets: int, count: int, rows: int) -> int:
    """The rows of the longest segment of `offsets`, int64 [count + 1]; all `rows` if those are bad."""
    ptr, longest = pointer(offsets, np.int64(0)), 0
    for s in range(count):
        longest = max(longest, ptr[s + 1] - ptr[s])
    return longest if count and _offsets_fit(ptr, 0, count, rows) else rows


def can_run(ptr: Tensor, rows: int, like: Tensor) -> bool:
    """Whether a loop can do `rows` rows of the type and width of `like`, and no segment would hold up threads.

    The number of threads has no say, so that it changes no bit.
    """
    if like.dtype not in ZERO or ptr.dtype is not torch.int64:
        return False
    return rows * like.shape[1] < THREADED_ELEMENTS or 4 * _longest(ptr.data_ptr(), ptr.shape[0] - 1, rows) < rows


def _over_range(loop: Callable[..., None], fills_rows: bool) -> Any:
    body = inline(loop)

    def over_range(flag: bool, sizes: Any, tensors: Any, zero: Any, low: int, high: int) -> bool:
        """Do the segments `low:high`. False, with nothing done, if their offsets are bad.

        Args:
            flag: passed on to the loop.
            sizes: B, N and F.
            tensors: the addresses of `ptr` [B + 1], and of the `x`, `grad`, `out` and `best` of `Arrays`.
        """
        (count, rows, width), ptr, out = sizes, pointer(tensors[0], np.int64(0)), pointer(tensors[3], zero)
        if not _offsets_fit(ptr, low, high, rows):
            return False
        if fills_rows:
            for i in range(ptr[0] * width if low == 0 else 0):
                out[i] = 0
            for i in range(ptr[high] * width, rows * width if high == count else 0):
                out[i] = 0
        scratch = np.empty(3 * width + 1, np.float64)
        at = Arrays(tensors[1], tensors[2], tensors[3], tensors[4], np.int64(scratch.ctypes.data), rows)
        if width == 1:  # as a constant, it removes the loops along a row
            body(flag, ptr, low, high, np.int64(1), at, zero)
        else:
            body(flag, ptr, low, high, width, at, zero)
        scratch[0] = 0  # numba frees an array after its last use
        return True

    over_range.__name__ = over_range.__qualname__ = loop.__name__  # names its cache
    return kernel(over_range)


class SegmentLoop:
    """A loop, compiled at its first call. Its result is [N, F] if it `fills_rows`, and else [B, F].

    A loop that `is_light` does so little with a value that threads pay only on a larger input.
    """

    def __init__(self, loop: Callable[..., None], fills_rows: bool, is_light: bool = False) -> None:
        self.kernel, self.fills_rows = _over_range(loop, fills_rows), fills_rows
        self.threaded_elements = THREADED_ELEMENTS * (4 if is_light else 1)

    def run(
        self, flag: bool, ptr: Tensor, rows: int, x: Any, grad: Tensor | None = None, best: Tensor | None = None
    ) -> Tensor:
        """The tensors are contiguous, of one type, and pass `can_run`."""
        like = x if grad is None else grad
        count, width, dtype = ptr.shape[0] - 1, like.shape[1], like.dtype
        size, is_small = rows if self.fills_rows else count, (rows + count) * width < THREADED_ELEMENTS
        out = like.new_empty(size, width) if is_small else empty((size, width), dtype)
        tensors = (
            ptr.data_ptr(),
            0 if x is None else x.data_ptr(),
            0 if grad is None else grad.data_ptr(),
            out.data_ptr(),
            0 if best is None else best.data_ptr(),
        )
        if rows * width >= self.threaded_elements and torch.get_num_threads() > 1:
            offsets = ptr.numpy()
            if run_threaded(self.kernel, offsets[:-1], offsets[-1], flag, (count, rows, width), tensors, ZERO[dtype]):
                return out
        if not self.kernel(flag, (count, rows, width), tensors, ZERO[dtype], 0, count):
            check_offsets(ptr, rows)
        return out
