"""`farthest_points` on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.rounding import squared
from tdgraph.kernels.cpu.tools import inline, kernel
from tdgraph.kernels.cpu.tree import TREE_WIDTH, build, squared_gap

ALL_POINTS = 2048  # of a graph, up to which a tree costs more than it saves


@kernel
def _sample(axes: Any, ptr: Any, offsets: Any, firsts: Any, graphs: Any, out: Any) -> None:
    """Each choice looks at all points of its graph.

    Args:
        axes: float64 [D, N], the points by coordinate.
        ptr: int64 [B + 1], the offsets of the graphs' points.
        offsets: int64 [B + 1], the offsets of the graphs' choices in `out`.
        firsts: int64 [B], the first choice, counted within its graph.
        graphs: int64 [at most B], those to sample.
        out: int64 [offsets[-1]], to fill.
    """
    nearest, squares = np.full(axes.shape[1], np.inf), np.empty(axes.shape[1], np.float64)
    for graph in graphs:
        start, stop, latest = ptr[graph], ptr[graph + 1], firsts[graph]
        distances, new = nearest[start:stop], squares[start:stop]
        keys = distances.view(np.int64)  # they have the order of the floats, and LLVM vectorises their maximum
        for slot in range(offsets[graph], offsets[graph + 1]):
            out[slot], distances[latest], most = start + latest, -1.0, np.int64(0)
            for axis in range(len(axes)):
                values = axes[axis, start:stop]
                centre = values[latest]
                for at in range(len(distances)):
                    new[at] = (new[at] if axis else 0.0) + squared(values[at] - centre)
            for at in range(len(distances)):
                distances[at] = new[at] if new[at] < distances[at] else distances[at]
            for at in range(len(distances)):
                most = max(most, keys[at])
            for at in range(len(distances)):
                if keys[at] == most:
                    latest = at
                    break


@inline
def _farther(nearest: Any, one: int, other: int) -> int:
    return one if (nearest[one], other) > (nearest[other], one) else other


@kernel
def _sample_in_tree(points: Any, latest: int, out: Any) -> None:
    """For one graph. A choice looks only at the cells in which it could be some point's nearest.

    Args:
        points: float64 [n, D].
        latest: the first choice.
        out: int64 [choices], to fill.
    """
    (ids, spans, boxes), nearest = build(points), np.full(len(points), np.inf)
    farthest, visits = ids[spans[1:, 0]], np.empty(len(spans), np.int64)  # at node - 1: its farthest point
    for slot in range(len(out)):
        out[slot], centre, visits[0], count, done = latest, points[latest], 1, 1, 0
        while done < count:
            node, done = visits[done], done + 1
            for child in range(2 * node, 2 * node + 2 if node < len(spans) // 2 else 0):
                top = farthest[child - 1]
                if top == latest or squared_gap(boxes[child, 0], boxes[child, 1], centre) < nearest[top]:
                    visits[count], count = child, count + 1
        nearest[latest] = -1.0
        for node in visits[:count][::-1]:  # children before their parents
            if node < len(spans) // 2:
                farthest[node - 1] = _farther(nearest, farthest[2 * node - 1], farthest[2 * node])
                continue
            top = ids[spans[node, 0]]
            for point in ids[spans[node, 0] : spans[node, 1]]:
                nearest[point] = min(nearest[point], squared_gap(points[point], points[point], centre))
                top = _farther(nearest, top, point)
            farthest[node - 1] = top
        latest = farthest[0]


def farthest_points(x: Tensor, ptr: Tensor, offsets: Tensor, firsts: Tensor, out: Tensor) -> None:
    bounds, slots, starts, chosen = (tensor.numpy() for tensor in (ptr, offsets, firsts, out))
    # Building a tree costs as much as a few hundred choices.
    has_tree = (np.diff(bounds) > ALL_POINTS) & (np.diff(slots) > 512) & (x.shape[1] <= TREE_WIDTH)
    _sample(x.T.contiguous().numpy(), bounds, slots, starts, np.flatnonzero(~has_tree), chosen)
    for graph in np.flatnonzero(has_tree):
        places = chosen[slots[graph] : slots[graph + 1]]
        _sample_in_tree(x.numpy()[bounds[graph] : bounds[graph + 1]], starts[graph], places)
        places += bounds[graph]
