"""`periodic_graph` on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.rounding import dot
from tdgraph.kernels.cpu.search import MAX_POINTS, find
from tdgraph.kernels.cpu.tools import helper, inline, kernel, prefetch
from tdgraph.kernels.cpu.tree import select
from tdgraph.kernels.memory import empty

ALL_PAIRS = 100  # the atoms of a system up to which a search among images costs more than it saves
HAS_FIXED_SHAPES = False

Edges = tuple[Tensor, Tensor]  # the index and the shifts


@inline
def _square(gap: Any, a: float, b: float, c: float, cell: Any) -> float:
    """The same for an edge and for its reverse, to the last bit."""
    x = gap[0] + dot((a, b, c), (cell[0][0], cell[1][0], cell[2][0]))
    y = gap[1] + dot((a, b, c), (cell[0][1], cell[1][1], cell[2][1]))
    z = gap[2] + dot((a, b, c), (cell[0][2], cell[1][2], cell[2][2]))
    return dot((x, y, z), (x, y, z))


@inline
def _vector(rows: Any, row: int) -> Any:
    at = np.uint64(row)
    return rows[at, 0], rows[at, 1], rows[at, 2]


@inline
def _matrix(rows: Any, graph: int) -> Any:
    return _vector(rows, 3 * graph), _vector(rows, 3 * graph + 1), _vector(rows, 3 * graph + 2)


@inline
def _less(one: Any, other: Any) -> Any:
    return one[0] - other[0], one[1] - other[1], one[2] - other[2]


@helper
def _nearest(squares: Any, cap: int) -> Any:
    """The places of the `cap` least of more `squares`, in order. A tie goes to the first."""
    keys, places = squares.copy(), np.empty(len(squares), np.int64)
    select(keys, places, 0, len(keys), cap)
    bound, ties, kept = keys[cap], cap, 0
    for square in squares:
        ties -= square < bound
    for at in range(len(squares)):
        is_tie = squares[at] == bound and ties > 0
        places[kept], kept, ties = at, kept + (is_tie or squares[at] < bound), ties - is_tie
    return places[:cap]


@helper
def _keep_nearest(found: Any, start: int, stop: int, pos: Any, cell: Any, cap: int) -> None:
    """Move the `cap` shortest of the edges `start:stop` to the front of those."""
    squares = np.empty(stop - start, np.float64)
    for at in range(start, stop):
        gap = _less(_vector(pos, found[0, at]), _vector(pos, found[1, at]))
        squares[at - start] = _square(gap, float(found[2, at]), float(found[3, at]), float(found[4, at]), cell)
    for kept, place in enumerate(_nearest(squares, cap)):
        for row in range(5):
            found[row, start + kept] = found[row, start + place]


@kernel
def _all_pairs(
    pos: Any, shares: Any, ptr: Any, cells: Any, reaches: Any, limit: float, cap: int, found: Any, first: int
) -> Any:
    """Rows of `found`: source, target, shift. It stops before a target that might not fit, and says where.

    Args:
        pos, shares: float64 [N, 3], the positions and their fractional coordinates.
        cells: float64 [3 * B, 3].
        reaches: float64 [B, 3], how many cells the cutoff spans.
        ptr: int64 [B + 1].
        limit: the squared cutoff.
        found: int64 [5, room], to fill.
        first: the target to begin with.
    """
    used, graph, columns = np.uint64(0), 0, found.shape[1]
    for target in range(first, len(pos)):
        while ptr[graph + 1] <= target:
            graph += 1
        cell, reach, target_pos, place = (
            _matrix(cells, graph),
            _vector(reaches, graph),
            _vector(pos, target),
            _vector(shares, target),
        )
        most = (int(2 * reach[0]) + 2) * (int(2 * reach[1]) + 2) * (int(2 * reach[2]) + 2)
        if used + most * (ptr[graph + 1] - ptr[graph]) >= columns:
            return target, np.int64(used)
        start = np.int64(used)
        for source in range(ptr[graph], ptr[graph + 1]):
            gap, (u, v, w) = _less(_vector(pos, source), target_pos), _less(place, _vector(shares, source))
            low = np.int64(np.ceil(u - reach[0])), np.int64(np.ceil(v - reach[1])), np.int64(np.ceil(w - reach[2]))
            high = np.int64(np.floor(u + reach[0])), np.int64(np.floor(v + reach[1])), np.int64(np.floor(w + reach[2]))
            (a, b, c), sizes = low, (high[0] - low[0] + 1, high[1] - low[1] + 1, high[2] - low[2] + 1)
            for _ in range(min(int(sizes[0] * sizes[1] * sizes[2]), most)):  # one loop, since each end is mispredicted
                found[0, used], found[1, used], found[2, used], found[3, used], found[4, used] = source, target, a, b, c
                is_other = (source != target) | (a | b | c != 0)
                used += np.uint64((_square(gap, float(a), float(b), float(c), cell) < limit) & is_other)
                b += c == high[2]
                c = low[2] if c == high[2] else c + 1
                a += b > high[1]
                b = low[1] if b > high[1] else b
        if np.int64(used) - start > cap:
            _keep_nearest(found, start, np.int64(used), pos, cell, cap)
            used = np.uint64(start + cap)
    return len(pos), np.int64(used)


@kernel
def _transpose(found: Any, count: int, index: Any, shifts: Any, start: int) -> None:
    """Copy `count` columns of `found` [5, room] to `index` [2, E] and `shifts` [E, 3], from the edge `start` on."""
    for at in range(count):
        edge = np.uint64(start + at)
        index[0, edge], index[1, edge] = found[0, at], found[1, at]
        shifts[edge, 0], shifts[edge, 1], shifts[edge, 2] = found[2, at], found[3, at], found[4, at]


def _results(total: int, out: Edges | None) -> Edges:
    """With room for `total` edges."""
    if out is not None and total <= len(out[1]):
        return out
    return empty((2, total), torch.int64), empty((total, 3), torch.int64)


def _first(total: int, index: Tensor, shifts: Tensor) -> Edges:
    return (index, shifts) if total == len(shifts) else (index[:, :total], shifts[:total])


def all_pairs(pos: Tensor, ptr: Tensor, lattice: Any, cutoff: float, cap: int, out: Edges | None) -> Edges:
    arrays = [tensor.numpy() for tensor in (pos, lattice.shares, ptr, lattice.cell.view(-1, 3), lattice.reach)]
    parts, done, room = [], 0, 48 * len(pos) + 1024
    while done < len(pos):
        found = np.empty((5, room), np.int64)
        done, count = _all_pairs(*arrays, cutoff * cutoff, cap, found, done)
        parts.append((found, count))
        room *= 2
    total, start = sum(count for _, count in parts), 0
    index, shifts = _results(total, out)
    for found, count in parts:
        _transpose(found, count, index.numpy(), shifts.numpy(), start)
        start += count
    return _first(total, index, shifts)


@kernel
def _images(pos: Any, shares: Any, graphs: Any, cells: Any, reaches: Any, out: Any) -> int:
    """Each atom with each shift that brings it within reach of its system's first cell, in order. Returns their number.

    `out` is their positions, their atoms with their shifts, and the image of each atom in that cell; or has no rows.

    Args:
        pos, shares: float64 [N, 3], the positions and their fractional coordinates.
        cells: float64 [3 * B, 3].
        reaches: float64 [B, 3], how many cells the cutoff spans.
        graphs: int64 [N].
        out: float64 [images, 3], int32 [images, 4] and int64 [N].
    """
    (points, images, homes), count = out, 0
    for atom in range(len(pos)):
        cell, (p, q, r), (u, v, w) = _matrix(cells, graphs[atom]), _vector(reaches, graphs[atom]), _vector(shares, atom)
        home = -np.int64(np.floor(u)), -np.int64(np.floor(v)), -np.int64(np.floor(w))
        for a in _shifts(u, p, home[0]):
            for b in _shifts(v, q, home[1]):
                for c in _shifts(w, r, home[2]):
                    if len(points):
                        images[count, 0], images[count, 1], images[count, 2], images[count, 3] = atom, a, b, c
                        homes[atom] = count if (a, b, c) == home else homes[atom]
                        for axis in range(3):
                            points[count, axis] = pos[atom, axis] + (
                                a * cell[0][axis] + b * cell[1][axis] + c * cell[2][axis]
                            )
                    count += 1
    return count


@inline
def _shifts(share: float, reach: float, home: int) -> Any:
    high = int(np.floor(1 + reach - share)) if reach else home
    return range(min(int(np.ceil(-reach - share)), home), max(high, home) + 1)


@inline
def _square_between(images: Any, image: int, home: int, pos: Any, cell: Any) -> float:
    a, b, c = _less(_vector(images[:, 1:], image), _vector(images[:, 1:], home))
    gap = _less(_vector(pos, images[image, 0]), _vector(pos, images[home, 0]))
    return _square(gap, float(a), float(b), float(c), cell)


@kernel
def _cap(runs: Any, firsts: Any, images: Any, homes: Any, pos: Any, graphs: Any, cells: Any, cap: int) -> int:
    """Keep the `cap` shortest edges of each target. Returns the number of edges.

    Args:
        runs: from `find`: the sources int32 [found], and where each image's begin and how many they are, int64
            [images].
        firsts: int64 [B + 1], the offsets of each system's images.
        images: int32 [images, 4], an atom and its shift.
        homes, graphs: int64 [N], each atom's image in the first cell, and its system.
        pos, cells: float64 [N, 3] and [3 * B, 3].
    """
    (found, starts, counts), total = runs, 0
    for target in range(len(pos)):
        home, first, cell = homes[target], firsts[graphs[target]], _matrix(cells, graphs[target])
        if counts[home] > cap:
            sources, squares = found[starts[home] :], np.empty(counts[home], np.float64)
            for at in range(len(squares)):
                squares[at] = _square_between(images, first + sources[at], home, pos, cell)
            for kept, place in enumerate(_nearest(squares, cap)):
                sources[kept] = sources[place]
            counts[home] = cap
        total += counts[home]
    return total


@kernel
def _settle(runs: Any, firsts: Any, images: Any, homes: Any, pos: Any, graphs: Any, cells: Any, limit: float) -> int:
    """Keep or drop each edge that lies so near the cutoff that rounding has a say. Returns the number of edges.

    The arrays are those of `_cap`, and `limit` is the squared cutoff.
    """
    (found, starts, counts), total = runs, 0
    for target in range(len(pos)):
        home, first, cell = homes[target], firsts[graphs[target]], _matrix(cells, graphs[target])
        used = starts[home]
        for at in range(starts[home], starts[home] + counts[home]):
            source, stays = found[np.uint64(at)], True
            if source < 0:
                source, stays = ~source, _square_between(images, first + ~source, home, pos, cell) < limit
            found[np.uint64(used)], used = source, used + stays
        counts[home] = used - starts[home]
        total += counts[home]
    return total


@kernel
def _write(runs: Any, firsts: Any, images: Any, homes: Any, graphs: Any, index: Any, shifts: Any) -> None:
    """Write the edges out, by target.

    Args:
        runs: from `find`: the sources int32 [found], and where each image's begin and how many they are, int64
            [images].
        firsts: int64 [B + 1], the offsets of each system's images.
        images: int32 [images, 4], an atom and its shift.
        homes, graphs: int64 [N], each atom's image in the first cell, and its system.
        index, shifts: int64 [2, E or more] and [E or more, 3], to fill.
    """
    (found, starts, counts), edge = runs, np.uint64(0)
    for target in range(len(homes)):
        home, first = homes[target], firsts[graphs[target]]
        a, b, c = images[home, 1], images[home, 2], images[home, 3]
        coming = homes[min(target + 2, len(homes) - 1)]
        for line in range(0, 4 * counts[coming], 64):
            prefetch(np.int64(found.ctypes.data) + 4 * starts[coming] + line)
        for at in range(np.uint64(starts[home]), np.uint64(starts[home] + counts[home])):
            prefetch(np.int64(images.ctypes.data) + 4 * images.itemsize * (first + found[at]))
        for at in range(np.uint64(starts[home]), np.uint64(starts[home] + counts[home])):
            image = np.uint64(first + found[at])
            index[0, edge], index[1, edge] = images[image, 0], target
            shifts[edge, 0], shifts[edge, 1], shifts[edge, 2] = (
                images[image, 1] - a,
                images[image, 2] - b,
                images[image, 3] - c,
            )
            edge += np.uint64(1)


def among_images(
    pos: Tensor, ptr: Tensor, lattice: Any, cutoff: float, slack: float, cap: int, out: Edges | None
) -> Edges | None:
    """An ordinary search, from each atom's image in the first cell. None if its numbers do not fit int32."""
    given = [tensor.numpy() for tensor in (pos, lattice.shares, lattice.graph, lattice.cell.view(-1, 3), lattice.reach)]
    if np.abs(given[1]).max() > MAX_POINTS // 4:
        return None
    homes = np.zeros(len(pos), np.int64)
    if (count := _images(*given, (np.empty((0, 3)), np.empty((0, 4), np.int32), homes))) > MAX_POINTS:
        return None
    points, images, wanted = np.empty((count, 3)), np.empty((count, 4), np.int32), np.zeros(count, bool)
    _images(*given, (points, images, homes))
    wanted[homes], firsts = True, np.searchsorted(images[:, 0], ptr.numpy())
    options = (cutoff * (1 + slack)) ** 2, (cutoff * (1 - slack)) ** 2, count, True, True
    runs = find(points, points, firsts, firsts, wanted, options)[:3]
    total = _settle(runs, firsts, images, homes, given[0], given[2], given[3], cutoff * cutoff)
    if cap < total:
        total = _cap(runs, firsts, images, homes, given[0], given[2], given[3], cap)
    index, shifts = _results(total, out)
    _write(runs, firsts, images, homes, given[2], index.numpy(), shifts.numpy())
    return _first(total, index, shifts)
