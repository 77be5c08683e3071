"""`segment_softmax` on the CPU: one loop over whole segments where that suits, and else by statistics."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tdgraph.kernels import statistics
from tdgraph.kernels.cpu.reduce import broadcast_grads, reduce_stats
from tdgraph.kernels.cpu.segment_loops import (
    NARROW,
    Arrays,
    SegmentLoop,
    can_run,
    finite,
    max_or_min_of,
    row_at,
    total_of,
)
from tdgraph.kernels.cpu.tools import cast, exp, pointer
from tdgraph.kernels.memory import dense
from tdgraph.kernels.statistics import DOT, SUM

GROUP = 4096  # the elements of narrow rows whose exponentials are taken in one loop


def _softmax(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    row = pointer(at.scratch, zero)
    while low < high:
        stop = low + 1
        while width < NARROW and stop < high and (ptr[stop + 1] - ptr[low]) * width <= GROUP:
            stop += 1
        for s in range(low, stop):
            rows, x, y = ptr[s + 1] - ptr[s], row_at(at.x, ptr[s], width, zero), row_at(at.out, ptr[s], width, zero)
            max_or_min_of(False, row, x, rows, width, zero)
            for c in range(width):
                row[c] = finite(row[c])
            for r in range(rows):
                for c in range(width):
                    centred = x[r * width + c] - row[c]
                    y[r * width + c] = centred if width < NARROW else exp(centred)
        if width < NARROW:
            y = row_at(at.out, ptr[low], width, zero)
            for i in range((ptr[stop] - ptr[low]) * width):
                y[i] = exp(y[i])
        for s in range(low, stop):
            total_of(SUM, row, at.out, at.out, ptr[s], ptr[s + 1], width, at.scratch, zero)
            for c in range(width):
                row[c] = cast(1, zero) / row[c]
            y = row_at(at.out, ptr[s], width, zero)
            for r in range(ptr[s + 1] - ptr[s]):
                for c in range(width):
                    y[r * width + c] *= row[c]
        low = stop


def _softmax_backward(flag: bool, ptr: Any, low: int, high: int, width: int, at: Arrays, zero: Any) -> None:
    row = pointer(at.scratch, zero)
    for s in range(low, high):
        total_of(DOT, row, at.x, at.grad, ptr[s], ptr[s + 1], width, at.scratch, zero)
        y, grad = row_at(at.x, ptr[s], width, zero), row_at(at.grad, ptr[s], width, zero)
        out = row_at(at.out, ptr[s], width, zero)
        for r in range(ptr[s + 1] - ptr[s]):
            for c in range(width):
                out[r * width + c] = y[r * width + c] * (grad[r * width + c] - row[c])


_FORWARD, _BACKWARD = SegmentLoop(_softmax, fills_rows=True), SegmentLoop(_softmax_backward, fills_rows=True)


def forward(x: Tensor, ptr: Tensor) -> Tensor:
    if can_run(ptr, x.shape[0], x):
        return _FORWARD.run(False, ptr, x.shape[0], dense(x))
    return statistics.softmax(reduce_stats, broadcast_grads, x, ptr)


def backward(y: Tensor, ptr: Tensor, grad: Tensor) -> Tensor:
    if can_run(ptr, y.shape[0], y):
        return _BACKWARD.run(False, ptr, y.shape[0], dense(y), dense(grad, y.dtype))
    return statistics.softmax_backward(reduce_stats, broadcast_grads, y, ptr, grad)
