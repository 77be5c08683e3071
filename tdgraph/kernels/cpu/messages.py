"""ops/messages.py on the CPU: one loop over the edges as they come, since a graph's rows are in the cache anyway.

Each thread looks at all edges, and takes those that end in its own rows. So the thread count changes no bit.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import ZERO
from tdgraph.kernels.cpu.simd import LINE, add_line, dot_line, scale_line
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import add_freely, cast, inline, kernel, pointer, size_of
from tdgraph.kernels.edges import EDGE, EQUAL, OPEN, POSITIVE, RECTIFIED, Gate
from tdgraph.kernels.memory import dense, empty
from tdgraph.kernels.statistics import accumulator

NEEDS_ADJACENCY = False
THREADED_VALUES = 1 << 18  # of all messages; below this, waking threads costs more than it saves
_ABSENT, _BLOCK = (0, 0), 64


@inline
def edge_row(operand: Any, end: int, index: Any, count: int, edge: int, pitch: int) -> int:
    """The address of an edge's row. An operand is an address and a number of rows."""
    row = edge if end == EDGE else index[end * count + edge]
    if np.uint64(row) >= np.uint64(operand[1]):
        raise IndexError("an edge lies outside the nodes")
    return operand[0] + row * pitch


@inline
def _gate_rows(mode: int, gate: Any, index: Any, count: int, edge: int, pitch: int, zero: Any) -> Any:
    (a, b, edge_term, end, slope, blank), weight = gate, cast(1, zero)
    first = second = third = blank
    if mode != OPEN:
        first = edge_row(a, end, index, count, edge, pitch)
        second = edge_row(b, 1 - end, index, count, edge, pitch) if b[0] else blank
    if (mode == POSITIVE) | (mode == RECTIFIED) and edge_term[0]:
        third = edge_term[0] + edge * pitch
    if mode == EQUAL and edge_term[0]:
        weight = pointer(edge_term[0], zero)[edge]
    return pointer(first, zero), pointer(second, zero), pointer(third, zero), weight, cast(slope, zero)


@inline
def _gated(mode: int, rows: Any, column: int, value: Any) -> Any:
    a, b, edge_term, weight, slope = rows
    if mode == POSITIVE:
        leak = value * slope if slope != 0 else slope  # 0 even for an infinite value
        return leak if a[column] + b[column] + edge_term[column] <= 0 else value
    if mode == RECTIFIED:
        total = value + edge_term[column]
        return cast(0, value) if total <= 0 else total
    if mode == EQUAL:
        product = a[column] * weight
        return value if (product == b[column]) | (product != product) else cast(0, value)
    return value


@inline
def _add_messages(given: Any, heads: int, lines: int) -> None:
    """A sum with no gate, in which a head is so many vectors wide. With none, it is one value."""
    edges, x, out, ends, weights, zero, low, high = given
    index, count, pitch = pointer(edges[0], np.int64(0)), edges[1], max(heads * lines * LINE, 1) * size_of(zero)
    for edge in range(count):
        address = edge_row(out, ends[1], index, count, edge, pitch)
        if not low * pitch <= address - out[0] < high * pitch:
            continue
        totals, values = pointer(address, zero), pointer(edge_row(x, ends[0], index, count, edge, pitch), zero)
        for head in range(heads):
            weight = pointer(weights, zero)[edge * heads + head] if weights else cast(1, zero)
            if not lines:
                totals[0] += values[0] * weight
            for line in range(lines):
                add_line(totals, values, (head * lines + line) * LINE, weight)


@functools.cache
def _gspmm(mode: int, reduce: str) -> Any:
    sign = {"sum": 0, "max": 1, "min": -1}[reduce]

    def gspmm(
        edges: Any, x: Any, out: Any, ends: Any, weights: int, loops: Any, heads: int, width: int, gate: Any, zero: Any,
        low: int, high: int,
    ) -> None:  # fmt: skip
        """Fill the blocks `low:high` of the result's rows.

        Args:
            edges: the address of int64 [2, E], and E.
            x, out: the address of [rows, F], and its rows.
            ends: the source and the target.
            weights: [E, heads].
            loops: the address of [rows or 1, 1] or 0, and its rows.
            width: F.
            gate: its `a`, `b` and `edge`, each as an address and its rows; its end and slope; and the address of F
                zeros.
        """
        index, count, pitch, span = pointer(edges[0], np.int64(0)), edges[1], width * size_of(zero), width // heads
        low, high = low * _BLOCK, min(high * _BLOCK, out[1])
        is_reached, filled = np.zeros(high - low if sign else 0, np.bool_), pointer(out[0] + low * pitch, zero)
        for row in range(low, high if loops[0] else low):
            features, totals = pointer(x[0] + row * pitch, zero), pointer(out[0] + row * pitch, zero)
            factor = pointer(loops[0], zero)[row if loops[1] > 1 else 0]
            for line in range(width // LINE):
                scale_line(totals, features, line * LINE, factor)
            for c in range(width - width % LINE, width):
                totals[c] = features[c] * factor
        for at in range(0 if loops[0] else (high - low) * width):
            filled[at] = cast(-sign * np.inf, zero) if sign else zero
        if mode == OPEN and sign == 0 and (width == 1 or span % LINE == 0):
            given = edges, x, out, ends, weights, zero, low, high
            if width == 1:  # constants remove the loops that they bound
                _add_messages(given, 1, 0)
            elif span == LINE and heads == 4:
                _add_messages(given, 4, 1)
            elif span == LINE:
                _add_messages(given, heads, 1)
            elif heads == 1 and span == 4 * LINE:
                _add_messages(given, 1, 4)
            elif heads == 1:
                _add_messages(given, 1, span // LINE)
            else:
                _add_messages(given, heads, span // LINE)
            return
        for edge in range(count):
            totals = pointer(edge_row(out, ends[1], index, count, edge, pitch), zero)
            row = edge if ends[1] == EDGE else index[ends[1] * count + edge]
            if not low <= row < high:
                continue
            values = pointer(edge_row(x, ends[0], index, count, edge, pitch), zero)
            rows = _gate_rows(mode, gate, index, count, edge, pitch, zero)
            if mode == OPEN and sign == 0 and span == 1:  # a weight for each column
                factors = pointer(weights + edge * pitch, zero)
                for c in range(width):
                    totals[c] += values[c] * factors[c]
                continue
            if sign:
                is_reached[row - low] = True
            for head in range(heads):
                weight = pointer(weights, zero)[edge * heads + head] if weights else cast(1, zero)
                for step in range(span):
                    c = head * span + step
                    value = _gated(mode, rows, c, values[c] * weight)
                    if sign:
                        wins = (value > totals[c] if sign > 0 else value < totals[c]) | (value != value)
                        totals[c] = value if wins else totals[c]
                    else:
                        totals[c] += value
        for row in range(len(is_reached)):
            for c in range(0 if is_reached[row] else width):
                filled[row * width + c] = zero

    gspmm.__name__ = gspmm.__qualname__ = f"gspmm_{mode}_{reduce}"  # names its cache
    return kernel(gspmm)


@functools.cache
def _gsddmm(mode: int) -> Any:
    def gsddmm(
        edges: Any, x: Any, y: Any, ends: Any, out: int, heads: int, width: int, gate: Any, zero: Any,
        low: int, high: int,
    ) -> None:  # fmt: skip
        """Fill the blocks `low:high` of the edges.

        Args:
            edges: the address of int64 [2, E], and E.
            x, y: the address of [rows, F], and its rows.
            ends: those at which `x` and `y` are taken.
            out: [E, heads], to fill.
            width: F.
            gate: its `a`, `b` and `edge`, each as an address and its rows; its end and slope; and the address of F
                zeros.
        """
        index, count, pitch, span = pointer(edges[0], np.int64(0)), edges[1], width * size_of(zero), width // heads
        for edge in range(low * _BLOCK, min(high * _BLOCK, count)):
            one = pointer(edge_row(x, ends[0], index, count, edge, pitch), zero)
            other = pointer(edge_row(y, ends[1], index, count, edge, pitch), zero)
            if mode == OPEN and span == 1:
                products = pointer(out + edge * pitch, zero)
                for c in range(width):
                    products[c] = one[c] * other[c]
                continue
            if mode == OPEN and span == LINE:
                for head in range(heads):
                    pointer(out, zero)[edge * heads + head] = dot_line(one, other, head * LINE)
                continue
            rows = _gate_rows(mode, gate, index, count, edge, pitch, zero)
            for head in range(heads):
                total = zero
                for step in range(span):
                    c = head * span + step
                    total = add_freely(total, _gated(mode, rows, c, one[c] * other[c]))
                pointer(out, zero)[edge * heads + head] = total

    gsddmm.__name__ = gsddmm.__qualname__ = f"gsddmm_{mode}"
    return kernel(gsddmm)


def _run(function: Any, rows: int, values: int, *args: Any) -> None:
    """Threads take blocks of the result's rows. If one fails, a single thread goes again, and raises the error."""
    blocks = -(-rows // _BLOCK) or 1
    with contextlib.suppress(RuntimeError):
        if values >= THREADED_VALUES and run_threaded(function, np.arange(blocks), blocks, *args):
            return
    function(*args, 0, blocks)


def operand(tensor: Tensor | None) -> tuple[int, int]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), tensor.shape[0])


def _prepared(like: Tensor, gate: Gate, *tensors: Tensor | None) -> tuple[list[Any], tuple[Any, ...]]:
    """`tensors` as the kernels read them, with what the gate needs kept alive after them; and the gate's numbers."""
    dtype = accumulator(like.dtype)
    ready = [tensor if tensor is None else dense(tensor, dtype) for tensor in (*tensors, gate.a, gate.b, gate.edge)]
    ready.append(like.new_zeros(like.shape[1], dtype=dtype) if gate.mode else None)
    return ready, (*map(operand, ready[-4:-1]), gate.end, gate.slope, operand(ready[-1])[0])


def gspmm(
    x: Tensor, weight: Tensor | None, index: Tensor, source: int, target: int, size: int, reduce: str, gate: Gate,
    loops: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With `loops` [size or 1, 1], a sum starts from `loops * x`."""
    (values, weights, loops, *_alive), numbers = _prepared(x, gate, x, weight, loops)
    out, heads = empty((size, x.shape[1]), values.dtype), 1 if weight is None else weight.shape[1]
    operands = (index.data_ptr(), index.shape[1]), operand(values), operand(out), (source, target)
    rest = operand(weights)[0], operand(loops), heads, x.shape[1], numbers, ZERO[values.dtype]
    _run(_gspmm(gate.mode, reduce), size, index.shape[1] * x.shape[1], *operands, *rest)
    return out if out.dtype is x.dtype else out.to(x.dtype)


def gsddmm(x: Tensor, y: Tensor, index: Tensor, source: int, target: int, heads: int, gate: Gate) -> Tensor:
    (one, other, *_alive), numbers = _prepared(x, gate, x, y)
    count, out = index.shape[1], empty((index.shape[1], heads), one.dtype)
    operands = (index.data_ptr(), count), operand(one), operand(other), (source, target), out.data_ptr()
    _run(_gsddmm(gate.mode), count, count * x.shape[1], *operands, heads, x.shape[1], numbers, ZERO[one.dtype])
    return out if out.dtype is x.dtype else out.to(x.dtype)
