"""ops/batch_norm.py on the CPU. Each way takes sums over blocks of rows, merges them in float64, and writes the result.

The blocks do not depend on the number of threads, so that changes no bit. A kernel takes addresses, of which 0 means
absent; `scratch`; the `sizes` (real rows, C); a `zero` of the values' type; and perhaps the blocks `low:high`.

`scratch` is [PARTS + 2 * blocks, C rounded up to whole runs]: the rows named below, then two sums for each block. A
row's last run reaches into the next row, since a masked store is slow. Those lanes go to the spare columns of
`scratch`, or are overwritten in their turn, and only the end of a thread's rows is masked.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import THREADED_ELEMENTS, ZERO
from tdgraph.kernels.cpu.simd import RUN, load_run
from tdgraph.kernels.cpu.threads import run_threaded
from tdgraph.kernels.cpu.tools import cast, inline, kernel, pointer
from tdgraph.kernels.cpu.vectors import full, gated, load, store
from tdgraph.kernels.memory import HUGE, dense, empty
from tdgraph.kernels.statistics import accumulator

BLOCK = 32  # rows, which stay in the cache for a second look
SWEEP = 4  # rows that are read side by side; with more, wide rows push each other out of the cache
# The result is (x - MEAN) * FACTOR + BIAS, and the gradient of x is grad * FACTOR - (x - MEAN) * TILT - LEVEL.
MEAN, FACTOR, BIAS, TILT, LEVEL, PARTS = range(6)


@inline
def _row(scratch: Any, row: int, column: int = 0) -> Any:
    return pointer(np.int64(scratch.ctypes.data) + (row * scratch.shape[1] + column) * scratch.itemsize, scratch[0, 0])


@inline
def _run_of(scratch: Any, row: int, column: int) -> Any:
    return load_run(_row(scratch, row, column))


@kernel
def _moments(
    x: int,  # [N, C]
    scratch: Any,  # gets each block's mean less its first row, and its squared deviations
    sizes: Any, zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    (count, width), values, end = sizes, pointer(x, zero), sizes[0] * sizes[1]
    for block in range(low, high):
        start, stop = block * BLOCK, min(block * BLOCK + BLOCK, count)
        for column in range(0, width, RUN):
            first, total, squares = load(values, start * width + column, end), full(zero), full(zero)
            for row in range(start, stop):
                total = total + (load(values, row * width + column, end) - first)
            centre = total * full(cast(1 / (stop - start), zero))
            for row in range(start, stop):
                deviation = load(values, row * width + column, end) - first - centre
                squares = squares + deviation * deviation
            store(_row(scratch, PARTS + 2 * block, column), 0, RUN, centre)
            store(_row(scratch, PARTS + 2 * block + 1, column), 0, RUN, squares)


@kernel
def _merge_moments(
    x: int,  # [N, C]
    running: Any,  # the mean and the variance, [C] each
    statistics: int,  # [4, C], to fill
    momentum: float, eps: float, advance: bool, scratch: Any, sizes: Any, zero: Any,
) -> None:  # fmt: skip
    (count, width), values, out = sizes, pointer(x, zero), pointer(statistics, zero)
    means, squares = np.zeros(width), np.zeros(width)
    for start in range(0, count, BLOCK):
        rows, part = min(count - start, BLOCK), PARTS + 2 * (start // BLOCK)
        share = rows / (start + rows)
        for column in range(width):
            step = np.float64(values[start * width + column]) - means[column] + scratch[part, column]
            means[column] += step * share
            squares[column] += scratch[part + 1, column] + step * (start * share) * step
    for column in range(width):
        out[column], out[width + column] = means[column], 1 / np.sqrt(squares[column] / max(count, 1) + eps)
        for row, now in enumerate((means[column], squares[column] / max(count - 1, 1))):
            kept = pointer(running[row], zero)
            following = momentum * now + ((1 - momentum) * kept[column] if running[row] else 0.0)
            out[(2 + row) * width + column] = following
            if advance and running[row]:
                kept[column] = following


@kernel
def _set_affine(
    weight: int, bias: int,  # [C]
    statistics: int,  # [4, C]
    scratch: Any,  # gets MEAN, FACTOR and BIAS, and zeros in the rest of the named rows
    sizes: Any, zero: Any,
) -> None:  # fmt: skip
    width, known = sizes[1], pointer(statistics, zero)
    for at in range(PARTS * scratch.shape[1]):
        _row(scratch, 0)[at] = zero
    for column in range(width):
        scratch[MEAN, column] = known[column]
        scratch[FACTOR, column] = known[width + column] * (pointer(weight, zero)[column] if weight else cast(1, zero))
        scratch[BIAS, column] = pointer(bias, zero)[column] if bias else zero


@inline
def _affine(centred: Any, scratch: Any, column: int) -> Any:
    """Both passes use this, so that they round alike, and agree on which values the ReLU lets through."""
    return centred * _run_of(scratch, FACTOR, column) + _run_of(scratch, BIAS, column)


@kernel
def _normalize(
    x: int,  # [N, C]
    result: int,  # [N, C], to fill
    relu: bool, scratch: Any, sizes: Any, zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    width, stop = sizes[1], min(high * BLOCK, sizes[0])
    for row in range(low * BLOCK, stop):
        for column in range(0, width, RUN):
            at, end = row * width + column, stop * width
            y = _affine(load(pointer(x, zero), at, end) - _run_of(scratch, MEAN, column), scratch, column)
            store(pointer(result, zero), at, end, gated(y, y) if relu else y)


@inline
def _centred_and_grad(x: int, grad: int, at: int, end: int, relu: bool, scratch: Any, column: int, zero: Any) -> Any:
    centred, slope = (
        load(pointer(x, zero), at, end) - _run_of(scratch, MEAN, column),
        load(pointer(grad, zero), at, end),
    )
    return centred, gated(slope, _affine(centred, scratch, column)) if relu else slope


@kernel
def _gradient_sums(
    x: int, grad: int,  # [N, C]
    relu: bool,
    scratch: Any,  # gets each block's sums of grad * (x - MEAN), and of grad
    sizes: Any, zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    count, width = sizes
    for start in range(low * BLOCK, min(high * BLOCK, count), SWEEP):
        part = PARTS + 2 * (start // BLOCK)
        for column in range(0, width, RUN):
            products = _run_of(scratch, part, column) if start % BLOCK else full(zero)
            total = _run_of(scratch, part + 1, column) if start % BLOCK else full(zero)
            for row in range(start, min(start + SWEEP, count)):
                centred, slope = _centred_and_grad(
                    x, grad, row * width + column, count * width, relu, scratch, column, zero
                )
                products, total = products + slope * centred, total + slope
            store(_row(scratch, part, column), 0, RUN, products)
            store(_row(scratch, part + 1, column), 0, RUN, total)


@kernel
def _merge_sums(
    statistics: int,  # [4, C]
    sums: int,  # [2, C], to fill: the gradients of the weight and of the bias
    scratch: Any,  # gets TILT and LEVEL
    sizes: Any, zero: Any,
) -> None:  # fmt: skip
    (count, width), totals, out = sizes, np.zeros((2, sizes[1])), pointer(sums, zero)
    for part in range(len(scratch) - PARTS):
        for column in range(width):
            totals[part % 2, column] += scratch[PARTS + part, column]
    for column in range(width):
        scale, share = pointer(statistics, zero)[width + column], scratch[FACTOR, column] / max(count, 1)
        out[column], out[width + column] = totals[0, column] * scale, totals[1, column]
        scratch[TILT, column] = totals[0, column] * scale * scale * share
        scratch[LEVEL, column] = totals[1, column] * share


@kernel
def _input_gradient(
    x: int, grad: int,  # [N, C]
    result: int,  # [N, C], to fill
    relu: bool, scratch: Any, sizes: Any, zero: Any, low: int, high: int,
) -> None:  # fmt: skip
    width, stop = sizes[1], min(high * BLOCK, sizes[0])
    for row in range(low * BLOCK, stop):
        for column in range(0, width, RUN):
            at, end = row * width + column, stop * width
            centred, slope = _centred_and_grad(x, grad, at, end, relu, scratch, column, zero)
            common = centred * _run_of(scratch, TILT, column) + _run_of(scratch, LEVEL, column)
            store(pointer(result, zero), at, end, slope * _run_of(scratch, FACTOR, column) - common)


def _run(function: Any, *args: Any) -> None:
    count, width = args[-2]
    blocks = -(-count // BLOCK)
    if count * width < THREADED_ELEMENTS or not run_threaded(function, np.arange(blocks), blocks, *args):
        function(*args, 0, blocks)


def _prepared(x: Tensor, count: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
    """The result, with zeros in its padding; the kernels' last arguments; the addresses of `x` and `others` in the
    accumulator's type; and what keeps those alive."""
    (rows, width), dtype = x.shape, accumulator(x.dtype)
    real, zero = rows if count is None else min(max(int(count), 0), rows), ZERO[dtype]
    tensors: list[Any] = [tensor if tensor is None else dense(tensor, dtype) for tensor in (x, *others)]
    out = tensors[0].new_empty(rows, width) if rows * width * dtype.itemsize < HUGE else empty((rows, width), dtype)
    if real < rows:
        out[real:].zero_()
    scratch = np.empty((PARTS + 2 * -(-real // BLOCK), -(-width // RUN) * RUN), zero.dtype)
    return (
        out,
        (scratch, (real, width), zero),
        [0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        tensors,
    )


def forward(
    x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, relu: bool, advance: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """With `advance` it also writes to the running statistics, which must be dense and of the accumulator's type."""
    out, last, (values, *vectors), _alive = _prepared(x, count, weight, bias, running_mean, running_var)
    statistics = out.new_empty(4, x.shape[1])
    _run(_moments, values, *last)
    _merge_moments(values, (vectors[2], vectors[3]), statistics.data_ptr(), momentum, eps, advance, *last)
    _set_affine(vectors[0], vectors[1], statistics.data_ptr(), *last)
    _run(_normalize, values, out.data_ptr(), relu, *last)
    return out if out.dtype is x.dtype else out.to(x.dtype), statistics


def backward(
    grad: Tensor, x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, statistics: Tensor,
    relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, last, (values, slopes, *given), _alive = _prepared(x, count, grad, weight, bias, statistics)
    sums = out.new_empty(2, x.shape[1])
    _set_affine(*given, *last)
    _run(_gradient_sums, values, slopes, relu, *last)
    _merge_sums(given[2], sums.data_ptr(), *last)
    _run(_input_gradient, values, slopes, out.data_ptr(), relu, *last)
    return out if out.dtype is x.dtype else out.to(x.dtype), sums
