"""`search` on the CPU.

The targets go in blocks: a whole small graph, or a leaf of a large one's tree. A block's *candidates* are the
sources within some reach of it, laid out by axis and in order. So each target's distances are one vectorised loop,
and its edges come out sorted. A target that finds too few within that reach tries again with a larger one.
Where a reach holds far more sources than the targets can keep, as among equal points, each asks the tree by itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.rounding import squared
from tdgraph.kernels.cpu.simd import bits_below, count_bits, lowest_bit
from tdgraph.kernels.cpu.tools import helper, inline, kernel, pointer
from tdgraph.kernels.cpu.tree import LEAF, ONE, TREE_WIDTH, build, lowest_ids, near_box, nearest, select
from tdgraph.kernels.memory import empty

ALL_PAIRS = 256  # the sources up to which a tree costs more than it saves
MAX_POINTS = 2**31 - 1  # `found` is int32


@inline
def _at(array: Any, offset: int) -> Any:
    return pointer(np.int64(array.ctypes.data) + 8 * offset, 0.0)


@inline
def _lay_out(near: Any, points: Any, names: Any, places: Any, count: int) -> int:
    """Returns the pitch of `near`. Rows come in threes, and columns in 64s, of which the spare ones are far away."""
    pitch, width = (count + 63) // 64 * 64, points.shape[1]
    for axis in range((width + 2) // 3 * 3):
        row = _at(near, axis * pitch)
        for at in range(count):
            row[at] = points[np.uint64(names[at]), axis] if axis < width else 0.0
        for at in range(count, pitch):
            row[at] = np.inf
    for at in range(count):
        places[np.uint64(names[at])] = at
    return pitch


@inline
def _distances(out: Any, near: Any, pitch: int, y: Any, target: int) -> None:
    width = y.shape[1]
    for axis in range(0, width, 3):
        one, two, three = _at(near, axis * pitch), _at(near, (axis + 1) * pitch), _at(near, (axis + 2) * pitch)
        a, b = y[target, axis], y[target, axis + 1] if axis + 1 < width else 0.0
        c = y[target, axis + 2] if axis + 2 < width else 0.0
        if axis:
            for at in range(pitch):
                out[at] = out[at] + squared(one[at] - a) + squared(two[at] - b) + squared(three[at] - c)
        else:
            for at in range(pitch):
                out[at] = squared(one[at] - a) + squared(two[at] - b) + squared(three[at] - c)


@inline
def _count(squares: Any, pitch: int, bound: float) -> int:
    count = 0
    for at in range(0, pitch, 64):
        count += count_bits(bits_below(_at(squares, at), bound))
    return count


@helper
def _tighten(squares: Any, pitch: int, high: float, above: int, cap: int, guess: float) -> float:
    """A bound that just `cap` of `squares` are below. `above` of them, which is more, are below `high`."""
    low, below = 0.0, 0
    for step in range(24):
        if not (step == 0 and low < guess < high):
            share = 0.5 if step % 3 == 2 else (cap + 0.5 - below) / (above + 1 - below)
            guess = low + (high - low) * share if high < np.inf else 2 * low if low else 1.0
        count = _count(squares, pitch, guess)
        if count == cap:
            return guess
        low, below, high, above = (guess, count, high, above) if count < cap else (low, below, guess, count)
    keys = np.empty(pitch, np.float64)  # there are ties, and the first of them are moved below the bound
    for at in range(pitch):
        keys[at] = squares[at]
    select(keys, np.empty(pitch, np.int64), 0, pitch, cap)
    wanted = cap - _count(squares, pitch, keys[cap])
    for at in range(pitch):
        if wanted and squares[at] == keys[cap]:
            squares[at], wanted = -1.0, wanted - 1
    return keys[cap]


@helper
def _block(scratch: Any, count: int, y: Any, first: int, waiting: Any, left: int, rule: Any, result: Any) -> Any:
    """Find the edges of the `left` targets in `waiting` among `count` candidates, which hold all within `reach`.

    Returns how many still wait, the edges so far, and whether the cap left any out.
    """
    (near, squares, names, places, x), (reach, limit, sure, cap, skip_self), (found, starts, counts, used) = (
        scratch,
        rule,
        result,
    )
    pitch, unsolved, is_capped, guess = _lay_out(near, x, names, places, count), 0, False, 0.0
    out, sources = pointer(np.int64(found.ctypes.data), np.int32(0)), pointer(np.int64(names.ctypes.data), 0)
    for turn in range(left):
        target, bound = waiting[turn], min(reach, limit)
        _distances(_at(squares, 0), near, pitch, y, first + target)
        if skip_self:
            squares[places[target]] = np.inf
        within = _count(squares, pitch, bound)
        if within > cap:
            is_capped, guess = True, _tighten(squares, pitch, bound, within, cap, guess)
            bound = guess
        elif reach < limit:
            waiting[unsolved], unsolved = target, unsolved + 1
            continue
        starts[first + target], counts[first + target] = used, min(within, cap)
        for at in range(0, pitch, 64):
            bits = bits_below(_at(squares, at), bound)
            while bits:
                place = at + lowest_bit(bits)
                out[used] = sources[place] ^ -np.int64(_at(squares, 0)[place] >= sure)
                used, bits = used + 1, bits & (bits - ONE)
    return unsolved, used, is_capped


@helper
def _one_by_one(tree: Any, lowest: Any, x: Any, y: Any, first: int, targets: Any, rule: Any, result: Any) -> Any:
    """Find the edges of `targets` in the tree. Returns the edges so far, and whether the cap left any out.

    `best` is a heap for `nearest`, one longer than the cap, and `asked` the point that it was last filled for.
    """
    (limit, skip_self, best, asked), (found, starts, counts, used), is_capped = rule, result, False
    for target in targets:
        is_new = skip_self
        for axis in range(len(asked)):
            is_new, asked[axis] = is_new or asked[axis] != y[first + target, axis], y[first + target, axis]
        if is_new:  # else `best` still holds the answer
            nearest(tree, lowest, x, asked, limit, target if skip_self else -1, best)
        is_capped, start = is_capped or best[1][0] >= 0, used
        for source in best[1][1:]:  # the first is the one beyond the cap
            at = used
            while source >= 0 and at > start and found[at - 1] > source:
                found[at], at = found[at - 1], at - 1
            if source >= 0:
                found[at], used = source, used + 1
        starts[first + target], counts[first + target] = start, used - start
    return used, is_capped


@inline
def _with_room(found: Any, used: int, more: int) -> Any:
    if used + more <= len(found):
        return found
    larger = np.empty(2 * (used + more), np.int32)
    for at in range(used):
        larger[at] = found[at]
    return larger


@inline
def _first_reach(box: Any, points: int, cap: int, limit: float) -> float:
    """A squared distance within which a leaf of this size has somewhat more than `cap` points, were they even."""
    diagonal = 0.0
    for axis in range(box.shape[1]):
        diagonal += (box[1, axis] - box[0, axis]) ** 2
    reach = 0.3 * diagonal * ((cap + 2) / points) ** (2 / 3)
    return limit if limit < 3 * reach else reach


@inline
def _varying_axes(points: Any) -> int:
    count = 0
    for axis in range(points.shape[1]):
        for point in range(len(points)):
            if points[point, axis] != points[0, axis]:
                count += 1
                break
    return count


@kernel
def find(x: Any, y: Any, ptr_x: Any, ptr_y: Any, wanted: Any, options: Any) -> Any:
    """The sources of each target that is `wanted`, as a run of `found` that counts within its graph.

    A source whose squared distance is `sure` or more has its bits inverted, provided that `cap` is all the sources.

    Args:
        x, y: float64 [N, D] and [M, D], the sources and the targets.
        ptr_x, ptr_y: int64 [B + 1].
        wanted: bool [M].
        options: the squared cutoff, `sure`, `cap`, whether `x` is `y`, and whether a target skips itself.

    Returns:
        `found`, int32; each target's start in it and its count, int64 [M]; the edges; and whether the cap left any out.
    """
    limit, sure, cap, is_same, skip_self = options
    width, longest = x.shape[1], 0
    for graph in range(len(ptr_x) - 1):
        longest = max(longest, ptr_x[graph + 1] - ptr_x[graph])
    near, squares = np.empty((width + 2) * (longest + 64), np.float64), np.empty(longest + 64, np.float64)
    names, places, waiting = np.empty(longest, np.int64), np.empty(longest, np.int64), np.empty(ALL_PAIRS, np.int64)
    marks = np.zeros((longest >> 6) + (longest >> 12) + 3, np.uint64)
    starts, counts = np.zeros(len(y), np.int64), np.zeros(len(y), np.int64)
    found, used, is_capped = np.empty(len(y) * min(cap, longest, 64), np.int32), 0, False
    for graph in range(len(ptr_x) - 1):
        sources, first, size = x[ptr_x[graph] : ptr_x[graph + 1]], ptr_y[graph], ptr_y[graph + 1] - ptr_y[graph]
        scratch, count = (near, squares, names, places, sources), len(sources)
        if count <= ALL_PAIRS or size < 8 or _varying_axes(sources) > TREE_WIDTH:
            for at in range(count):
                names[at] = at
            for start in range(0, size if count else 0, ALL_PAIRS):
                left = 0
                for target in range(start, min(size, start + ALL_PAIRS)):
                    waiting[left], left = target, left + wanted[first + target]
                found = _with_room(found, used, left * min(cap, count))
                rule, result = (limit, limit, sure, cap, skip_self), (found, starts, counts, used)
                _, used, capped = _block(scratch, count, y, first, waiting, left, rule, result)
                is_capped |= capped
            continue
        tree = build(sources)
        ids, spans, boxes = tree if is_same else build(y[first : first + size])
        most = (LEAF + cap) << (_varying_axes(sources) + 2)  # several times the candidates of even points
        lowest, asked = lowest_ids(tree), np.full(width, np.nan)
        best = np.empty(min(cap, count) + 1, np.float64), np.empty(min(cap, count) + 1, np.int64)
        for leaf in range(len(spans) // 2, len(spans)):
            left = 0
            for at in range(spans[leaf, 0], spans[leaf, 1]):
                waiting[left], left = ids[at], left + wanted[first + ids[at]]
            reach = _first_reach(boxes[leaf], LEAF * len(sources) // size + 1, cap, limit)
            while left:
                if reach == 0 and cap <= ALL_PAIRS:  # the targets are equal, and their box gives no scale
                    count, beyond = most + 1, 0.0
                else:
                    count, beyond = near_box(tree, sources, boxes[leaf], reach * (1 + 1e-12), most, marks, names)
                reach = limit if beyond == np.inf else reach
                found = _with_room(found, used, left * min(cap, count))
                rule, result = (reach, limit, sure, cap, skip_self), (found, starts, counts, used)
                if count > most:
                    query = limit, skip_self, best, asked
                    used, capped = _one_by_one(tree, lowest, sources, y, first, waiting[:left], query, result)
                    is_capped |= capped
                    break
                left, used, capped = _block(scratch, count, y, first, waiting, left, rule, result)
                is_capped, reach = is_capped | capped, min(max(2 * reach, beyond), limit)
    return found, starts, counts, used, is_capped


@kernel
def _write(found: Any, starts: Any, counts: Any, ptr_x: Any, ptr_y: Any, sources: Any, targets: Any) -> None:
    """Fill `sources` and `targets` [E] from the results of `find`, for the offsets `ptr_x` and `ptr_y` [B + 1]."""
    edge = 0
    for graph in range(len(ptr_x) - 1):
        first = ptr_x[graph]
        for target in range(ptr_y[graph], ptr_y[graph + 1]):
            for at in range(np.uint64(starts[target]), np.uint64(starts[target] + counts[target])):
                sources[np.uint64(edge)], targets[np.uint64(edge)] = first + found[at], target
                edge += 1


def search(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool, out: Tensor | None
) -> tuple[Tensor, bool] | None:
    if len(x) > MAX_POINTS:
        return None
    offsets = ptr_x.numpy(), ptr_y.numpy()
    options = cutoff * cutoff, np.inf, cap, x is y and ptr_x is ptr_y, skip_self
    *runs, count, is_capped = find(x.numpy(), y.numpy(), *offsets, np.ones(len(y), bool), options)
    index = empty((2, count), torch.int64) if out is None or count > out.shape[1] else out[:, :count]
    _write(*runs, *offsets, *index.numpy())
    return index, is_capped
