"""`periodic_graph` on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.tools import inline, kernel
from tdgraph.kernels.memory import empty

ALL_PAIRS = 100  # the atoms of a system up to which a search among images costs more than it saves
HAS_FIXED_SHAPES = False


@inline
def _square(gap: Any, a: float, b: float, c: float, cell: Any) -> float:
    """The same for an edge and for its reverse, to the last bit."""
    x = gap[0] + (a * cell[0][0] + b * cell[1][0] + c * cell[2][0])
    y = gap[1] + (a * cell[0][1] + b * cell[1][1] + c * cell[2][1])
    z = gap[2] + (a * cell[0][2] + b * cell[1][2] + c * cell[2][2])
    return x * x + y * y + z * z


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


@kernel
def _all_pairs(pos: Any, shares: Any, ptr: Any, cells: Any, reaches: Any, limit: float, found: Any, first: int) -> Any:
    """Rows of `found`: source, target, shift. It stops before a target that might not fit, and says where."""
    used, graph, columns = np.uint64(0), 0, found.shape[1]
    for target in range(first, len(pos)):
        while ptr[graph + 1] <= target:
            graph += 1
        cell, reach, own, place = (
            _matrix(cells, graph),
            _vector(reaches, graph),
            _vector(pos, target),
            _vector(shares, target),
        )
        most = (int(2 * reach[0]) + 2) * (int(2 * reach[1]) + 2) * (int(2 * reach[2]) + 2)
        if used + most * (ptr[graph + 1] - ptr[graph]) >= columns:
            return target, np.int64(used)
        for source in range(ptr[graph], ptr[graph + 1]):
            gap, (u, v, w) = _less(_vector(pos, source), own), _less(place, _vector(shares, source))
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
    return len(pos), np.int64(used)


@kernel
def _transpose(found: Any, count: int, index: Any, shifts: Any, start: int) -> None:
    for at in range(count):
        edge = np.uint64(start + at)
        index[0, edge], index[1, edge] = found[0, at], found[1, at]
        shifts[edge, 0], shifts[edge, 1], shifts[edge, 2] = found[2, at], found[3, at], found[4, at]


def all_pairs(pos: Tensor, ptr: Tensor, lattice: Any, cutoff: float) -> tuple[Tensor, Tensor]:
    arrays = [each.numpy() for each in (pos, lattice.shares, ptr, lattice.cell.view(-1, 3), lattice.reach)]
    parts, done, room = [], 0, 48 * len(pos) + 1024
    while done < len(pos):
        found = np.empty((5, room), np.int64)
        done, count = _all_pairs(*arrays, cutoff * cutoff, found, done)
        parts.append((found, count))
        room *= 2
    total, start = sum(count for _, count in parts), 0
    index, shifts = empty((2, total), torch.int64), empty((total, 3), torch.int64)
    for found, count in parts:
        _transpose(found, count, index.numpy(), shifts.numpy(), start)
        start += count
    return index, shifts


@kernel
def _from_images(pairs: Any, images: Any, homes: Any, pos: Any, ptr: Any, cells: Any, limit: float, out: Any) -> Any:
    """Overwrites `pairs` with the edges, and `out` with their shifts."""
    used, graph = np.uint64(0), 0
    for at in range(pairs.shape[1]):
        image, target = np.uint64(pairs[0, at]), pairs[1, at]
        while ptr[graph + 1] <= target:
            graph += 1
        source, (a, b, c) = images[image, 0], _vector(homes, target)
        a, b, c = images[image, 1] + a, images[image, 2] + b, images[image, 3] + c
        square = _square(
            _less(_vector(pos, source), _vector(pos, target)), float(a), float(b), float(c), _matrix(cells, graph)
        )
        pairs[0, used], pairs[1, used], out[used, 0], out[used, 1], out[used, 2] = source, target, a, b, c
        used += np.uint64((square < limit) & ((source != target) | (a | b | c != 0)))
    flat = pairs.reshape(-1)
    for at in range(np.int64(used)):  # the second row moves up to the end of the first
        flat[np.int64(used) + at] = flat[pairs.shape[1] + at]
    return np.int64(used)


def from_images(
    pairs: Tensor, images: Tensor, homes: Tensor, pos: Tensor, ptr: Tensor, cell: Tensor, cutoff: float
) -> tuple[Tensor, Tensor]:
    shifts = empty((pairs.shape[1], 3), torch.int64)
    arrays = (each.numpy() for each in (pairs, images, homes, pos, ptr, cell.view(-1, 3)))
    count = _from_images(*arrays, cutoff * cutoff, shifts.numpy())
    return pairs.view(-1)[: 2 * count].view(2, count), shifts[:count]
