"""`segment_attention` on the CPU. One head of one segment is copied to scratch memory, in whole vectors.

Its queries then go in blocks, so the scores take memory in proportion to the segment's length, not to its square.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels import draws
from tdgraph.kernels.cpu.segment_loops import ZERO
from tdgraph.kernels.cpu.simd import LINE, LINES, add_product, max_line
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import add_freely, cast, exp, helper, inline, kernel, pointer
from tdgraph.kernels.memory import dense, zeros
from tdgraph.kernels.statistics import accumulator, check_offsets

WIDEST = 1 << 30
THREADED_PAIRS = 1 << 14
_QUERIES = 32
_mixed = inline(draws.mixed)


@inline
def _rounded(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@helper
def _multiply(items: Any, c: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
    """c += a @ b, for matrices as `add_product` takes them. It rounds `rows` and `columns` up."""
    for row in range(0, rows, LINES):
        for column in range(0, columns, LINE):
            corner = c[0] + row * c[1] + column, c[1]
            add_product(items, corner, (a[0] + row * a[1], a[1], a[2]), (b[0] + column, b[1]), depth)


@helper
def _clear(items: Any, start: int, count: int) -> None:
    for at in range(count):
        items[start + at] = 0


@helper
def _copy(target: Any, to: Any, source: Any, at: Any, rows: int, columns: int) -> None:
    """`to` is a start, and the steps between rows and between columns. `at` is a start, and the step between rows."""
    for row in range(rows):
        for column in range(columns):
            target[to[0] + row * to[1] + column * to[2]] = source[at[0] + row * at[1] + column]


@helper
def _softmax(items: Any, start: int, count: int, room: int, scale: Any) -> None:
    """Of `count` scores times `scale`, followed by zeros up to `room`."""
    top, total = cast(-np.inf, scale), cast(0, scale)
    for at in range(room):
        items[start + at] = items[start + at] * scale if at < count else top
    for at in range(0, room, LINE):
        top = max(top, max_line(items, start + at))
    for at in range(room):
        items[start + at] = weight = exp(items[start + at] - top)
        total = add_freely(total, weight)
    for at in range(room):
        items[start + at] *= cast(1, scale) / total


@kernel
def _attend(tensors: Any, outs: Any, offsets: int, sizes: Any, drop: Any, scale: Any, low: int, high: int) -> None:
    """The result, or the gradients, of the segments `low:high`.

    Args:
        tensors: the addresses of q and k [N, heads, width], and of v and the result's gradient [N, heads,
            value_width]. The last is 0 in the forward pass.
        outs: three addresses, to fill: the result and two zeros, or the gradients of q, k and v.
        offsets: int64 [B + 1].
        sizes: heads, width and value_width.
        drop: the seed, the threshold and the gain of the dropout.
        scale: the factor on the scores, in the values' type.
    """
    ptr, (heads, width, value_width), (seed, threshold, gain) = pointer(offsets, np.int64(0)), sizes, drop
    q, k, v, grad = (
        pointer(tensors[0], scale),
        pointer(tensors[1], scale),
        pointer(tensors[2], scale),
        pointer(tensors[3], scale),
    )
    first_out, pitch, longest = pointer(outs[0], scale), _rounded(max(width, value_width), LINE), 0
    for segment in range(low, high):
        longest = max(longest, ptr[segment + 1] - ptr[segment])
    scratch = np.full(_rounded(longest, LINE) * (5 * pitch + 2 * _QUERIES) + 3 * _QUERIES * pitch + 1, scale)
    items = pointer(scratch.ctypes.data, scale)
    for task in range(low * heads, high * heads):
        head, start = task % heads, ptr[task // heads]
        count = ptr[task // heads + 1] - start
        room, block = _rounded(count, LINE), _QUERIES * pitch
        # The places of the matrices. Those named "across" have a row for each column of their tensor.
        keys_across, rows, values_across, to_keys, to_values = (
            0,
            room * pitch,
            2 * room * pitch,
            3 * room * pitch,
            4 * room * pitch,
        )
        weights, slopes, queries = 5 * room * pitch, room * (5 * pitch + _QUERIES), room * (5 * pitch + 2 * _QUERIES)
        given, result = queries + block, queries + 2 * block
        wide, narrow = (
            ((start * heads + head) * width, heads * width),
            ((start * heads + head) * value_width, heads * value_width),
        )
        _clear(items, 0, room * pitch * (5 if tensors[3] else 2))
        _copy(items, (keys_across, 1, room), k, wide, count, width)
        if tensors[3]:
            _copy(items, (rows, pitch, 1), k, wide, count, width)
            _copy(items, (values_across, 1, room), v, narrow, count, value_width)
        else:
            _copy(items, (rows, pitch, 1), v, narrow, count, value_width)
        for first in range(0, count, _QUERIES):
            some, query_rows, value_rows = (
                min(_QUERIES, count - first),
                (wide[0] + first * wide[1], wide[1]),
                (narrow[0] + first * narrow[1], narrow[1]),
            )
            _clear(items, weights, 2 * _QUERIES * room + 3 * block)
            _copy(items, (queries, pitch, 1), q, query_rows, some, width)
            _multiply(items, (weights, room), (queries, pitch, 1), (keys_across, room), some, count, width)
            if tensors[3]:
                _copy(items, (given, pitch, 1), grad, value_rows, some, value_width)
                _multiply(items, (slopes, room), (given, pitch, 1), (values_across, room), some, count, value_width)
            for row in range(some):
                p, d, mean = weights + row * room, slopes + row * room, cast(0, scale)
                state = _mixed(_mixed(seed, head), start + first + row)
                _softmax(items, p, count, room, scale)
                for at in range(room if tensors[3] and threshold else 0):
                    items[d + at] *= cast(gain if _mixed(state, start + at) >= threshold else 0.0, scale)
                for at in range(count if tensors[3] else 0):
                    mean = add_freely(mean, items[p + at] * items[d + at])
                for at in range(room if tensors[3] else 0):
                    items[d + at] = items[p + at] * (items[d + at] - mean) * scale
                for at in range(room if threshold else 0):
                    items[p + at] *= cast(gain if _mixed(state, start + at) >= threshold else 0.0, scale)
            if tensors[3]:
                _multiply(items, (result, pitch), (slopes, room, 1), (rows, pitch), some, width, count)
                _multiply(items, (to_keys, pitch), (slopes, 1, room), (queries, pitch), count, width, some)
                _multiply(items, (to_values, pitch), (weights, 1, room), (given, pitch), count, value_width, some)
                _copy(first_out, (query_rows[0], query_rows[1], 1), items, (result, pitch), some, width)
            else:
                _multiply(items, (result, pitch), (weights, room, 1), (rows, pitch), some, value_width, count)
                _copy(first_out, (value_rows[0], value_rows[1], 1), items, (result, pitch), some, value_width)
        if tensors[3]:
            _copy(pointer(outs[1], scale), (wide[0], wide[1], 1), items, (to_keys, pitch), count, width)
            _copy(pointer(outs[2], scale), (narrow[0], narrow[1], 1), items, (to_values, pitch), count, value_width)
    scratch[0] = 0  # numba frees an array after its last use


def _run(
    tensors: Sequence[Tensor], likes: Sequence[Tensor], ptr: Tensor, seed: Tensor, dropout: float, scale: float
) -> list[Tensor]:
    q, dtype, ptr = tensors[0], accumulator(tensors[0].dtype), dense(ptr, torch.int64)
    check_offsets(ptr, len(q))
    ready, outs = [dense(tensor, dtype) for tensor in tensors], [zeros(tensor.shape, dtype) for tensor in likes]
    addresses = (*(tensor.data_ptr() for tensor in ready), 0)[:4], (*(tensor.data_ptr() for tensor in outs), 0, 0)[:3]
    drop = int(seed), draws.threshold(dropout), draws.gain(dropout)
    args = *addresses, ptr.data_ptr(), (*q.shape[1:], tensors[2].shape[2]), drop, np.array(scale, ZERO[dtype].dtype)[()]
    pairs = np.append(0, np.cumsum(np.diff(ptr.numpy()) ** 2))
    if pairs[-1] < THREADED_PAIRS or not run_threaded(_attend, pairs[:-1], pairs[-1], *args):
        _attend(*args, 0, len(ptr) - 1)
    return [out.to(q.dtype) for out in outs]


def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return _run((q, k, v), (v,), *rest)[0]


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return _run((q, k, v, grad), (q, k, v), *rest)
