"""A k-d tree, whose leaves are cells of at most LEAF points however unevenly those lie.

Node 1 is the root, node i has the children 2i and 2i + 1, and the second half of the nodes are the leaves. A tree is
`(ids, spans, boxes)`: a node has the points `ids[spans[node, 0]:spans[node, 1]]`, between the corners `boxes[node]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdgraph.kernels.cpu.rounding import squared
from tdgraph.kernels.cpu.simd import lowest_bit
from tdgraph.kernels.cpu.tools import helper, inline

LEAF = 48
TREE_WIDTH = 8  # in more dimensions, a tree rules out too little
ONE = np.uint64(1)


@helper
def select(keys: Any, ids: Any, low: int, high: int, nth: int) -> None:
    """Reorder `low:high` of both, so that no key before `nth` is greater than that one, and none after it less."""
    high -= 1
    while low < high:
        a, b, c = keys[low + (high - low) // 4], keys[(low + high) // 2], keys[high - (high - low) // 4]
        pivot, left, right = max(min(a, b), min(max(a, b), c)), low, high
        while left <= right:
            while keys[np.uint64(left)] < pivot:
                left += 1
            while keys[np.uint64(right)] > pivot:
                right -= 1
            if left <= right:
                i, j = np.uint64(left), np.uint64(right)
                keys[i], keys[j], ids[i], ids[j] = keys[j], keys[i], ids[j], ids[i]
                left, right = left + 1, right - 1
        low, high = left if nth > right else low, right if nth < left else high


@inline
def _enclose(boxes: Any, node: int, points: Any, ids: Any, low: int, high: int) -> None:
    for axis in range(points.shape[1]):
        least, most = np.inf, -np.inf
        for at in range(low, high):
            value = points[np.uint64(ids[np.uint64(at)]), axis]
            least, most = min(least, value), max(most, value)
        boxes[node, 0, axis], boxes[node, 1, axis] = least, most


@helper
def build(points: Any) -> Any:
    (count, width), leaves = points.shape, 1
    while count > leaves * LEAF:
        leaves *= 2
    ids, keys = np.empty(count, np.int64), np.empty(count, np.float64)
    spans, boxes = np.empty((2 * leaves, 2), np.int64), np.empty((2 * leaves, 2, width), np.float64)
    for at in range(count):
        ids[at] = at
    spans[1, 0], spans[1, 1] = 0, count
    for node in range(1, 2 * leaves):
        low, high, widest = spans[node, 0], spans[node, 1], 0
        _enclose(boxes, node, points, ids, low, high)
        if node >= leaves:
            continue
        for axis in range(width):
            if boxes[node, 1, axis] - boxes[node, 0, axis] > boxes[node, 1, widest] - boxes[node, 0, widest]:
                widest = axis
        for at in range(low, high):
            keys[at] = points[np.uint64(ids[at]), widest]
        middle = (low + high) // 2
        select(keys, ids, low, high, middle)
        spans[2 * node, 0], spans[2 * node, 1], spans[2 * node + 1, 0], spans[2 * node + 1, 1] = (
            low,
            middle,
            middle,
            high,
        )
    return ids, spans, boxes


@helper
def near_box(tree: Any, points: Any, box: Any, reach: float, most: int, marks: Any, names: Any) -> tuple[int, float]:
    """Put the points whose squared distance from `box` is at most `reach` into `names`, in increasing order.

    Returns their number, and a squared distance that no other point is nearer than. It gives up once that number is
    above `most`. `marks` is a bit for each point, and then a bit for each word of those; it is left all 0. Reading
    those back is faster than sorting.
    """
    (ids, spans, boxes), node, beyond, words = tree, 1, np.inf, (len(points) >> 6) + 1
    while node and most >= 0:
        gap = 0.0
        for axis in range(box.shape[1]):
            gap += max(boxes[node, 0, axis] - box[1, axis], box[0, axis] - boxes[node, 1, axis], 0.0) ** 2
        if gap > reach:
            beyond = min(beyond, gap)
        elif node < len(spans) // 2:
            node *= 2
            continue
        for at in range(spans[node, 0], spans[node, 1] if gap <= reach else 0):
            point, gap = np.uint64(ids[np.uint64(at)]), 0.0
            for axis in range(box.shape[1]):
                gap += max(points[point, axis] - box[1, axis], box[0, axis] - points[point, axis], 0.0) ** 2
            marks[point >> 6] |= np.uint64(gap <= reach) << (point & 63)
            marks[np.uint64(words) + (point >> 12)] |= ONE << (point >> 6 & 63)
            beyond, most = min(beyond, gap) if gap > reach else beyond, most - (gap <= reach)
        node = (node >> lowest_bit(np.uint64(~node))) + 1  # up past the right children, then to the sibling
        node *= node > 1
    return _read_marks(marks, words, names), beyond


@inline
def _read_marks(marks: Any, words: int, names: Any) -> int:
    count = 0
    for group in range((words >> 6) + 1):
        used, marks[words + group] = marks[words + group], 0
        while used:
            word = 64 * group + lowest_bit(used)
            bits, marks[word], used = marks[word], 0, used & (used - ONE)
            while bits:
                names[np.uint64(count)] = 64 * word + lowest_bit(bits)
                count, bits = count + 1, bits & (bits - ONE)
    return count


@inline
def squared_gap(low: Any, high: Any, point: Any) -> float:
    """From `point` to the box between two corners. A point is a box too, so no box rounds to more than its points."""
    total = 0.0
    for axis in range(len(point)):
        total += squared(max(low[axis] - point[axis], point[axis] - high[axis], 0.0))
    return total


@helper
def lowest_ids(tree: Any) -> Any:
    """The least of each node's `ids`."""
    ids, spans, _ = tree
    lowest = np.empty(len(spans), np.int64)
    for node in range(len(spans) - 1, 0, -1):
        if node < len(spans) // 2:
            lowest[node] = min(lowest[2 * node], lowest[2 * node + 1])
            continue
        lowest[node] = len(ids)
        for at in range(spans[node, 0], spans[node, 1]):
            lowest[node] = min(lowest[node], ids[at])
    return lowest


@inline
def _is_nearer(square: float, name: int, other_square: float, other_name: int) -> bool:
    return square < other_square or (square == other_square and name < other_name)


@inline
def _replace_farthest(squares: Any, names: Any, square: float, name: int) -> None:
    """In a heap whose first entry is the farthest."""
    at = 0
    while 2 * at + 1 < len(names):
        left, right = 2 * at + 1, min(2 * at + 2, len(names) - 1)
        child = right if _is_nearer(squares[left], names[left], squares[right], names[right]) else left
        if _is_nearer(squares[child], names[child], square, name):
            break
        squares[at], names[at] = squares[child], names[child]
        at = child
    squares[at], names[at] = square, name


@helper
def nearest(tree: Any, lowest: Any, points: Any, point: Any, limit: float, skipped: int, best: Any) -> None:
    """Fill the heap `best` with the squared distances and ids of the points nearest to `point`, but for `skipped`.

    The id is -1 where too few are below `limit`. A tie goes to the lower id, so `lowest` rules out whole nodes even
    among equal points.
    """
    (ids, spans, boxes), (squares, names) = tree, best
    for at in range(len(names)):
        squares[at], names[at] = limit, -1
    stack, gaps = np.empty(64, np.int64), np.empty(64, np.float64)  # a node waits for each level at most
    stack[0], gaps[0], depth = 1, 0.0, 1
    while depth:
        depth -= 1
        node = stack[depth]
        if not _is_nearer(gaps[depth], lowest[node], squares[0], names[0]):
            continue
        if node < len(spans) // 2:
            left, right = 2 * node, 2 * node + 1
            to_left = squared_gap(boxes[left, 0], boxes[left, 1], point)
            to_right = squared_gap(boxes[right, 0], boxes[right, 1], point)
            place = np.int64(_is_nearer(to_left, lowest[left], to_right, lowest[right]))  # the nearer goes on top
            stack[depth + place], gaps[depth + place] = left, to_left
            stack[depth + 1 - place], gaps[depth + 1 - place] = right, to_right
            depth += 2
            continue
        for at in range(spans[node, 0], spans[node, 1]):
            square = squared_gap(points[ids[at]], points[ids[at]], point)
            if _is_nearer(square, ids[at], squares[0], names[0]) and ids[at] != skipped:
                _replace_farthest(squares, names, square, ids[at])
