"""Kernels for rows that an index assigns to groups, on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdgraph.kernels.cpu.tools import kernel


@kernel
def survey(index: Any) -> tuple[int, int, bool]:
    """The least and the greatest of a non-empty `index`, and whether it never decreases."""
    low, high, falls = index[0], index[0], 0
    for i in range(1, len(index)):
        low, high = min(low, index[i]), max(high, index[i])
        falls += index[i] < index[i - 1]
    return low, high, falls == 0


@kernel
def sorted_offsets(index: Any, size: int) -> Any:
    """[size + 1], for an `index` that never decreases and lies in 0:size."""
    ptr = np.zeros(size + 1, np.int64)
    for i in range(len(index)):
        if 0 <= index[i] < size:
            ptr[index[i] + 1] = i + 1
    for group in range(size):
        ptr[group + 1] = max(ptr[group + 1], ptr[group])
    return ptr


@kernel
def first_extreme(x: Any, index: Any, best: Any, greatest: bool, takes_ties: bool) -> Any:
    """[B, F]: in each group and column, the first row of x [N, F] that beats `best` and all others; else N.

    `best` [B, F] is overwritten with the extremes. With `takes_ties`, a row need only equal it.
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
def owners(ptr: Any) -> Any:
    """The segment of each row, for offsets that start at 0 and never decrease."""
    index = np.empty(ptr[-1], np.int64)
    for s in range(len(ptr) - 1):
        index[ptr[s] : ptr[s + 1]] = s
    return index


@kernel
def shift_vector(values: Any, out: Any, ptr: Any, starts: Any, sign: int) -> None:
    """out = values + sign * starts[segment], for vectors whose segments `ptr` gives."""
    for s in range(len(ptr) - 1):
        source, target, shift = values[ptr[s] : ptr[s + 1]], out[ptr[s] : ptr[s + 1]], sign * starts[s]
        for r in range(len(source)):
            target[r] = source[r] + shift


@kernel
def vector_fits(values: Any, ptr: Any, targets: Any) -> bool:
    """Whether each value of a segment of `ptr` lies within the length of the same segment of `targets`."""
    signs = 0
    for s in range(len(ptr) - 1):
        source, last = values[ptr[s] : ptr[s + 1]], targets[s + 1] - targets[s] - 1
        for r in range(len(source)):
            signs |= source[r] | (last - source[r])
    return signs >= 0


@kernel
def compact(mask: Any, ptr: Any) -> tuple[Any, Any, Any]:
    """For the rows in `mask`: their offsets; each row's new place in its segment, or -1; and their old numbers."""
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
    """out = table[values + starts[segment]], and found &= out >= 0. False if a value leaves its segment."""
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
    """values[:, rows], for `rows` within range."""
    out = np.empty((len(values), len(rows)), values.dtype)
    for vector in range(len(values)):
        for r in range(len(rows)):
            out[vector, r] = values[vector, np.uint64(rows[r])]
    return out


@kernel
def shift_pairs(values: Any, ptr: Any, sources: Any, targets: Any) -> tuple[Any, bool]:
    """`shift_vector` and `vector_fits` for both rows of [2, n], whose values count in `sources` and `targets`."""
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
    """Each row's place in its segment."""
    places = np.empty(ptr[-1], np.int64)
    for s in range(len(ptr) - 1):
        first = ptr[s]
        for r in range(np.uint64(first), np.uint64(ptr[s + 1])):
            places[r] = np.int64(r) - first
    return places
