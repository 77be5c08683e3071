"""Kernels for rows that an index assigns to groups, on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdgraph.kernels.cpu.tools import kernel


@kernel
def min_max_sorted(index: Any) -> tuple[int, int, bool]:
    """The least and the greatest of a non-empty `index` [N], and whether it never decreases."""
    low, high, falls = index[0], index[0], 0
    for i in range(1, len(index)):
        low, high = min(low, index[i]), max(high, index[i])
        falls += index[i] < index[i - 1]
    return low, high, falls == 0


@kernel
def index_to_ptr(index: Any, size: int) -> Any:
    """[size + 1], for an `index` [N] that never decreases and lies in 0:size."""
    ptr = np.zeros(size + 1, np.int64)
    for i in range(len(index)):
        if 0 <= index[i] < size:
            ptr[index[i] + 1] = i + 1
    for group in range(size):
        ptr[group + 1] = max(ptr[group + 1], ptr[group])
    return ptr


@kernel
def arg_max_or_min(x: Any, index: Any, best: Any, greatest: bool, takes_ties: bool) -> Any:
    """[B, F]: in each group and column, the first row of x [N, F] that beats `best` and all others; else N.

    `best` [B, F] is overwritten with the winners. With `takes_ties`, a row need only equal it. `index` is [N].
    """
    rows, width = x.shape
    args = np.full(best.shape, rows, np.int64)
    for r in range(rows):
        if not 0 <= index[r] < len(best):
            raise IndexError("index is out of range")
        row, top, arg = x[r], best[index[r]], args[index[r]]
        if greatest:
            for c in range(width):
                wins = (row[c] > top[c]) | (takes_ties & (row[c] == top[c]) & (arg[c] == rows))
                arg[c], top[c] = (r, row[c]) if wins else (arg[c], top[c])
        else:
            for c in range(width):
                wins = (row[c] < top[c]) | (takes_ties & (row[c] == top[c]) & (arg[c] == rows))
                arg[c], top[c] = (r, row[c]) if wins else (arg[c], top[c])
    return args


@kernel
def ptr_to_index(ptr: Any) -> Any:
    """ptr: [B + 1], which starts at 0 and never decreases -> [N], the segment of each row."""
    index = np.empty(ptr[-1], np.int64)
    for s in range(len(ptr) - 1):
        index[ptr[s] : ptr[s + 1]] = s
    return index


@kernel
def shift_vector(values: Any, out: Any, ptr: Any, starts: Any, sign: int) -> None:
    """out = values + sign * starts[segment], for values and out [N], ptr [B + 1], and starts [B] or longer."""
    for s in range(len(ptr) - 1):
        source, target, shift = values[ptr[s] : ptr[s + 1]], out[ptr[s] : ptr[s + 1]], sign * starts[s]
        for r in range(len(source)):
            target[r] = source[r] + shift


@kernel
def vector_fits(values: Any, ptr: Any, targets: Any) -> bool:
    """Whether each of `values` [N] in a segment of `ptr` [B + 1] lies within that segment of `targets` [B + 1]."""
    signs = 0
    for s in range(len(ptr) - 1):
        source, last = values[ptr[s] : ptr[s + 1]], targets[s + 1] - targets[s] - 1
        for r in range(len(source)):
            signs |= source[r] | (last - source[r])
    return signs >= 0


@kernel
def compact(mask: Any, ptr: Any) -> tuple[Any, Any, Any]:
    """For the rows in `mask`: their offsets; each row's new place in its segment, or -1; and their old numbers.

    mask: bool [N], ptr: [B + 1] -> [B + 1], [N] and [kept].
    """
    offsets, places, rows = np.zeros(len(ptr), np.int64), np.empty(len(mask), np.int64), np.empty(len(mask), np.int64)
    kept = np.int64(0)
    for s in range(len(ptr) - 1):
        first = kept
        for r in range(ptr[s], ptr[s + 1]):
            stays = np.int64(mask[r])  # no branch, since a random mask would be mispredicted
            places[r], rows[kept] = (kept - first + 1) * stays - 1, r
            kept += stays
        offsets[s + 1] = kept
    return offsets, places, rows[:kept]


@kernel
def look_up(values: Any, out: Any, ptr: Any, starts: Any, table: Any, found: Any) -> bool:
    """out = table[values + starts[segment]], and found &= out >= 0. False if a value leaves its segment.

    values, out and found: [N]; ptr and starts: [B + 1]; table: [starts[-1]].
    """
    for s in range(len(ptr) - 1):
        first, size = starts[s], np.uint64(starts[s + 1] - starts[s])
        for r in range(np.uint64(ptr[s]), np.uint64(ptr[s + 1])):
            if np.uint64(values[r]) >= size:
                return False
            out[r] = table[np.uint64(first + values[r])]
            found[r] &= out[r] >= 0
    return True


@kernel
def take(values: Any, rows: Any) -> Any:
    """values[:, rows], for values [V, N] and rows [R] within range."""
    out = np.empty((len(values), len(rows)), values.dtype)
    for vector in range(len(values)):
        for r in range(len(rows)):
            out[vector, r] = values[vector, np.uint64(rows[r])]
    return out


@kernel
def shift_pairs(values: Any, ptr: Any, sources: Any, targets: Any) -> tuple[Any, bool]:
    """`shift_vector` and `vector_fits` for both rows of [2, n], whose values count in `sources` and `targets`.

    `ptr`, `sources` and `targets` are [B + 1].
    """
    out, signs = np.empty(values.shape, np.int64), 0
    for which in range(2):
        starts, given, result = targets if which else sources, values[which], out[which]
        for s in range(len(ptr) - 1):
            shift, last = starts[s], starts[s + 1] - starts[s] - 1
            for r in range(np.uint64(ptr[s]), np.uint64(ptr[s + 1])):
                signs |= given[r] | (last - given[r])
                result[r] = given[r] + shift
    return out, signs >= 0


@kernel
def positions(ptr: Any) -> Any:
    """ptr: [B + 1] -> [N], each row's place in its segment."""
    places = np.empty(ptr[-1], np.int64)
    for s in range(len(ptr) - 1):
        first = ptr[s]
        for r in range(np.uint64(first), np.uint64(ptr[s + 1])):
            places[r] = np.int64(r) - first
    return places
