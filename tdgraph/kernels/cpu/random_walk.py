"""`return_probabilities` on the CPU. The walks from RUN nodes of a graph advance together, as one vector."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.simd import RUN, add_run, load_run, store_run
from tdgraph.kernels.cpu.tools import helper, inline, kernel, pointer


@helper
def _explore(links: Any, members: Any, places: Any, count: int, hops: int) -> int:
    """Append to the first `count` of `members` all nodes within `hops` of them. Returns their new number."""
    (ptr, neighbors), done = links, 0
    for _ in range(hops):
        frontier, done = range(done, count), count
        for member in frontier:
            for at in range(ptr[members[member]], ptr[members[member] + 1]):
                if places[neighbors[at]] < 0:
                    members[count], places[neighbors[at]] = neighbors[at], count
                    count += 1
    return count


@inline
def _restrict(edges: Any, members: Any, places: Any, count: int, among: Any) -> None:
    """Fill `among` with the edges between the first `count` of `members`, which are numbered by their `places`."""
    (ptr, col, probability), (starts, targets, probabilities), used = edges, among, 0
    for member in range(count):
        starts[member] = used
        for edge in range(ptr[members[member]], ptr[members[member] + 1]):
            targets[used], probabilities[used] = places[col[edge]], probability[edge]
            used += targets[used] >= 0
    starts[count] = used


@inline
def _advance(among: Any, count: int, first: int, states: Any, out: Any) -> None:
    """Fill `out` [walks, steps] for the members from `first` on."""
    (starts, targets, probabilities), zero = among, np.float32(0)
    blank = np.int64(states[0, -1].ctypes.data)  # that row stays 0
    states[0, :count] = 0
    for walk in range(len(out)):
        states[0, first + walk, walk] = 1
    for step in range(out.shape[1]):
        old, new = states[step % 2], states[1 - step % 2]
        source, target = np.int64(old.ctypes.data), np.int64(new.ctypes.data)
        for member in range(count):
            total = load_run(pointer(blank, zero))
            for at in range(np.uint64(starts[member]), np.uint64(starts[member + 1])):
                total = add_run(total, pointer(source + 4 * RUN * targets[at], zero), probabilities[at])
            store_run(pointer(target + 4 * RUN * member, zero), total)
        for walk in range(len(out)):
            out[walk, step] = new[first + walk, walk]


@kernel
def _walk(offsets: Any, edges: Any, links: Any, whole: int, out: Any) -> None:
    """The return probabilities of all nodes.

    Args:
        offsets: int64 [B + 1], of the graphs' nodes.
        edges: in CSR form: int64 [N + 1], the targets int64 [E], and the probabilities float32 [E].
        links: likewise the offsets and the targets of the edges in both directions.
        whole: the nodes up to which a graph is walked whole.
        out: float32 [N, steps], to fill.
    """
    (ptr, col, _), longest, most = edges, 0, 0
    for graph in range(len(offsets) - 1):
        first, stop = offsets[graph], offsets[graph + 1]
        longest, most = max(longest, stop - first), max(most, ptr[stop] - ptr[first])
        for edge in range(ptr[first], ptr[stop]):
            if not first <= col[edge] < stop:
                raise IndexError("an edge leaves its graph")
    states = np.zeros((2, longest + 1, RUN), np.float32)
    among = np.empty(longest + 1, np.int64), np.empty(most, np.int64), np.empty(most, np.float32)
    members, places = np.empty(longest, np.int64), np.full(len(out), -1, np.int64)
    for graph in range(len(offsets) - 1):
        first, stop = offsets[graph], offsets[graph + 1]
        is_whole = stop - first <= whole
        for low in range(first, stop, whole if is_whole else RUN):
            high = stop if is_whole else min(low + RUN, stop)
            for node in range(low, high):
                members[node - low], places[node] = node, node - low
            count = high - low if is_whole else _explore(links, members, places, high - low, out.shape[1] // 2)
            _restrict(edges, members, places, count, among)
            for block in range(low, high, RUN):
                _advance(among, count, block - low, states, out[block : min(block + RUN, high)])
            for member in range(count):
                places[members[member]] = -1


def return_probabilities(
    edges: tuple[Tensor, Tensor, Tensor], links: tuple[Tensor, Tensor], offsets: np.ndarray, whole: int, steps: int
) -> Tensor:
    """`links` is read only for the graphs that have more than `whole` nodes."""
    out = edges[2].new_empty(offsets[-1], steps)
    arrays = (tuple(part.detach().contiguous().numpy() for part in parts) for parts in (edges, links))
    _walk(offsets, *arrays, whole, out.numpy())
    return out
