"""ops/messages.py on the CPU: one loop over the edges as they come, since a graph's rows are in the cache anyway."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import ZERO
from tdgraph.kernels.cpu.tools import cast, inline, kernel, pointer, size_of
from tdgraph.kernels.edges import EDGE, EQUAL, OPEN, POSITIVE, Gate
from tdgraph.kernels.memory import dense, empty
from tdgraph.kernels.statistics import accumulator

NEEDS_ADJACENCY = False
_ABSENT = (0, 0)


@inline
def _row(operand: Any, end: int, index: Any, count: int, edge: int, pitch: int) -> int:
    """The address of an edge's row. An operand is an address and a number of rows."""
    row = edge if end == EDGE else index[end * count + edge]
    if np.uint64(row) >= np.uint64(operand[1]):
        raise IndexError("an edge lies outside the nodes")
    return operand[0] + row * pitch


@inline
def _gate_rows(mode: int, gate: Any, index: Any, count: int, edge: int, pitch: int, zero: Any) -> Any:
    (a, b, own, end, slope, blank), weight = gate, cast(1, zero)
    first = second = third = blank
    if mode != OPEN:
        first = _row(a, end, index, count, edge, pitch)
        second = _row(b, 1 - end, index, count, edge, pitch) if b[0] else blank
    if mode == POSITIVE and own[0]:
        third = own[0] + edge * pitch
    if mode == EQUAL and own[0]:
        weight = pointer(own[0], zero)[edge]
    return pointer(first, zero), pointer(second, zero), pointer(third, zero), weight, cast(slope, zero)


@inline
def _gated(mode: int, rows: Any, column: int, value: Any) -> Any:
    a, b, own, weight, slope = rows
    if mode == POSITIVE:
        leak = value * slope if slope != 0 else slope  # 0 even for an infinite value
        return leak if a[column] + b[column] + own[column] <= 0 else value
    if mode == EQUAL:
        product = a[column] * weight
        return value if (product == b[column]) | (product != product) else cast(0, value)
    return value


@numba.njit(fastmath={"reassoc", "contract"}, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _add(total: Any, value: Any) -> Any:
    """In any order, so that a loop of these is vectorised. The order is still the same on every run."""
    return total + value


@functools.cache
def _scatter(mode: int, reduce: str) -> Any:
    sign = {"sum": 0, "max": 1, "min": -1}[reduce]

    def scatter(
        edges: Any, x: Any, out: Any, ends: Any, weights: int, heads: int, width: int, gate: Any, zero: Any
    ) -> None:
        index, count, pitch, span = pointer(edges[0], np.int64(0)), edges[1], width * size_of(zero), width // heads
        is_reached, filled = np.zeros(out[1] if sign else 0, np.bool_), pointer(out[0], zero)
        for at in range(out[1] * width):
            filled[at] = cast(-sign * np.inf, zero) if sign else zero
        for edge in range(count):
            values = pointer(_row(x, ends[0], index, count, edge, pitch), zero)
            totals = pointer(_row(out, ends[1], index, count, edge, pitch), zero)
            rows = _gate_rows(mode, gate, index, count, edge, pitch, zero)
            if sign:
                is_reached[edge if ends[1] == EDGE else index[ends[1] * count + edge]] = True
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

    scatter.__qualname__ = f"scatter_{mode}_{reduce}"  # names its cache
    return kernel(scatter)


@functools.cache
def _dot(mode: int) -> Any:
    def dot(edges: Any, x: Any, y: Any, ends: Any, out: int, heads: int, width: int, gate: Any, zero: Any) -> None:
        index, count, pitch, span = pointer(edges[0], np.int64(0)), edges[1], width * size_of(zero), width // heads
        for edge in range(count):
            one = pointer(_row(x, ends[0], index, count, edge, pitch), zero)
            other = pointer(_row(y, ends[1], index, count, edge, pitch), zero)
            rows = _gate_rows(mode, gate, index, count, edge, pitch, zero)
            for head in range(heads):
                total = zero
                for step in range(span):
                    c = head * span + step
                    total = _add(total, _gated(mode, rows, c, one[c] * other[c]))
                pointer(out, zero)[edge * heads + head] = total

    dot.__qualname__ = f"dot_{mode}"
    return kernel(dot)


def _operand(tensor: Tensor | None) -> tuple[int, int]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), tensor.shape[0])


def _prepared(like: Tensor, gate: Gate, *tensors: Tensor | None) -> tuple[list[Any], tuple[Any, ...]]:
    """`tensors` as the kernels read them, with what the gate needs kept alive after them; and the gate's numbers."""
    dtype = accumulator(like.dtype)
    ready = [each if each is None else dense(each, dtype) for each in (*tensors, gate.a, gate.b, gate.edge)]
    ready.append(like.new_zeros(like.shape[1], dtype=dtype) if gate.mode else None)
    return ready, (*map(_operand, ready[-4:-1]), gate.end, gate.slope, _operand(ready[-1])[0])


def scatter(
    x: Tensor,
    weight: Tensor | None,
    index: Tensor,
    source: int,
    target: int,
    size: int,
    reduce: str,
    gate: Gate,
    *_: Any,
) -> Tensor:
    (values, weights, *_alive), numbers = _prepared(x, gate, x, weight)
    out, heads = empty((size, x.shape[1]), values.dtype), 1 if weight is None else weight.shape[1]
    operands = (index.data_ptr(), index.shape[1]), _operand(values), _operand(out), (source, target)
    _scatter(gate.mode, reduce)(*operands, _operand(weights)[0], heads, x.shape[1], numbers, ZERO[values.dtype])
    return out if out.dtype is x.dtype else out.to(x.dtype)


def dot(x: Tensor, y: Tensor, index: Tensor, source: int, target: int, heads: int, gate: Gate, *_: Any) -> Tensor:
    (one, other, *_alive), numbers = _prepared(x, gate, x, y)
    out = empty((index.shape[1], heads), one.dtype)
    operands = (index.data_ptr(), index.shape[1]), _operand(one), _operand(other), (source, target)
    _dot(gate.mode)(*operands, out.data_ptr(), heads, x.shape[1], numbers, ZERO[one.dtype])
    return out if out.dtype is x.dtype else out.to(x.dtype)
