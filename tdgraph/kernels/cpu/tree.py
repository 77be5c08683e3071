"""A k-d tree, whose leaves are cells of at most LEAF points however unevenly those lie.

Node 1 is the root, node i has the children 2i and 2i + 1, and the second half of the nodes are the leaves. A tree is
`(ids, spans, boxes)`: a node has the points `ids[spans[node, 0]:spans[node, 1]]`, between the corners `boxes[node]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdgraph.kernels.cpu.simd import lowest_bit
from tdgraph.kernels.cpu.tools import helper, inline

LEAF = 48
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
def near_box(tree: Any, points: Any, box: Any, reach: float, marks: Any, names: Any) -> tuple[int, float]:
    """Put the points whose squared distance from `box` is at most `reach` into `names`, in increasing order.

    Returns their number, and a squared distance that no other point is nearer than. `marks` is a bit for each
    point, and then a bit for each word of those; it is left all 0. Reading those back is faster than sorting.
    """
    (ids, spans, boxes), node, beyond, words = tree, 1, np.inf, (len(points) >> 6) + 1
    while node:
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
            beyond = min(beyond, gap) if gap > reach else beyond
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
