"""ops/batch_norm.py on CUDA, in two launches each way, with no atomics.

A program has C of the F columns, and takes tiles of R rows in turn with the others that have those columns. The first
launch leaves each program's sums in `parts`. In the second, every program merges those, and writes its tiles. The grid
depends on shapes alone, and rows from `count` on are not read. Any of `count` and the vectors [F] may be None.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels.cuda.search import as_bits
from tdgraph.kernels.memory import dense
from tdgraph.kernels.statistics import accumulator

PARTS = tl.constexpr(64)  # at most so many programs share a column in the first launch
WRITERS = 256  # and in the second


@triton.jit
def _real_rows(count: tl.tensor, N: tl.tensor) -> tl.tensor:
    real = N.to(tl.int64)
    if count is not None:
        real = tl.minimum(tl.maximum(tl.load(count).to(tl.int64), 0), real)
    return real


@triton.jit
def _vector(values: tl.tensor, column: tl.tensor, F: tl.tensor, absent: tl.constexpr, wide: tl.constexpr) -> tl.tensor:
    result = tl.full(column.shape, absent, wide)
    if values is not None:
        result = tl.load(values + column, column < F, 0).to(wide)
    return result


@triton.jit
def _tile(start: tl.tensor, stop: tl.tensor, column: tl.tensor, F: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """[R, C]: the offsets of the rows from `start` on, and which of them lie before the row `stop`."""
    row = start + tl.arange(0, R)[:, None]
    return row * F + column[None, :], (row < stop) & (column[None, :] < F)


@triton.jit
def _merged(rows: tl.tensor, means: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """The count, the mean and the squared deviations of groups [G, C], for all of them together: [C] each."""
    total = tl.sum(rows, 0)
    mean = tl.sum(rows * means, 0) / tl.maximum(total, 1)
    step = means - mean[None, :]
    return total, mean, tl.sum(squares + rows * step * step, 0)


@triton.jit(do_not_specialize=["N"])
def norm_moments_kernel(
    x: tl.tensor,  # [N, F]
    count: tl.tensor,  # int64 []
    parts: tl.tensor,  # [programs, 3, F], to fill: the rows, their mean less x[0], and their squared deviations
    N: tl.tensor, F: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = parts.dtype.element_ty
    column, part = tl.program_id(0).to(tl.int64) * C + tl.arange(0, C), tl.program_id(1).to(tl.int64)
    real, start, first = _real_rows(count, N), part * R, _vector(x, column, F, 0, wide)
    rows, means, squares = tl.zeros((R, C), wide), tl.zeros((R, C), wide), tl.zeros((R, C), wide)
    while start < real:  # Welford's update, in each lane
        at, is_real = _tile(start, real, column, F, R)
        step = tl.where(is_real, tl.load(x + at, is_real, 0).to(wide) - first[None, :] - means, 0)
        rows += is_real.to(wide)
        shift = step / tl.maximum(rows, 1)
        means += shift
        squares += step * (step - shift)
        start += tl.num_programs(1) * R
    moments = _merged(rows, means, squares)
    for row in tl.static_range(3):
        tl.store(parts + (part * 3 + row) * F + column, moments[row], column < F)


@triton.jit(do_not_specialize=["N", "programs", "momentum", "eps"])
def normalize_kernel(
    x: tl.tensor,  # [N, F]
    count: tl.tensor,  # int64 []
    weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,  # [F]
    parts: tl.tensor,  # [programs, 3, F]
    out: tl.tensor,  # [N, F], to fill
    statistics: tl.tensor,  # [4, F], to fill
    momentum: tl.tensor, eps: tl.tensor,  # the bits of a float64
    programs: tl.tensor, RELU: tl.constexpr, N: tl.tensor, F: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = parts.dtype.element_ty
    column, real = tl.program_id(0).to(tl.int64) * C + tl.arange(0, C), _real_rows(count, N)
    part = tl.arange(0, PARTS).to(tl.int64)[:, None]
    place, exists = parts + part * 3 * F + column[None, :], (part < programs) & (column[None, :] < F)
    rows, mean, squares = _merged(
        tl.load(place, exists, 0), tl.load(place + F, exists, 0), tl.load(place + F + F, exists, 0)
    )
    mean = tl.where(rows > 0, mean + _vector(x, column, F, 0, wide), 0)
    scale = 1 / tl.sqrt(squares / tl.maximum(rows, 1) + eps.to(tl.int64).to(tl.float64, bitcast=True).to(wide))
    if tl.program_id(1) == 0:
        rate = momentum.to(tl.int64).to(tl.float64, bitcast=True)
        new, old = rate.to(wide), (1 - rate).to(wide)
        next_mean = new * mean + old * _vector(running_mean, column, F, 0, wide)
        next_var = new * squares / tl.maximum(rows - 1, 1) + old * _vector(running_var, column, F, 0, wide)
        results, target = (mean, scale, next_mean, next_var), statistics + column
        for row in tl.static_range(4):
            tl.store(target, results[row], column < F)
            target += F
    factor, offset = _vector(weight, column, F, 1, wide), _vector(bias, column, F, 0, wide)
    start = tl.program_id(1).to(tl.int64) * R
    while start < N:
        at, is_real = _tile(start, real, column, F, R)
        y = _affine(_normed(x + at, is_real, mean, scale), factor, offset)
        if RELU:
            y = tl.where(y <= 0, 0, y)
        tl.store(out + at, tl.where(is_real, y, 0).to(out.dtype.element_ty), _tile(start, N, column, F, R)[1])
        start += tl.num_programs(1) * R


@triton.jit
def _normed(place: tl.tensor, is_real: tl.tensor, mean: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(is_real, (tl.load(place, is_real, 0).to(mean.dtype) - mean[None, :]) * scale[None, :], 0)


@triton.jit
def _affine(normed: tl.tensor, factor: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Fused by hand, so that both passes round alike, and agree on which values the ReLU lets through."""
    return tl.fma(
        normed, tl.broadcast_to(factor[None, :], normed.shape), tl.broadcast_to(offset[None, :], normed.shape)
    )


@triton.jit(do_not_specialize=["N", "programs"])
def norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor,  # [N, F]
    count: tl.tensor,  # int64 []
    weight: tl.tensor, bias: tl.tensor,  # [F]
    statistics: tl.tensor,  # [4, F]
    parts: tl.tensor,  # [programs, 2, F]: shares of `sums`, which the first launch fills
    sums: tl.tensor,  # [2, F], to fill: the gradients of the weight and the bias; None in the first launch
    out: tl.tensor,  # [N, F], to fill; None in the first launch
    programs: tl.tensor, RELU: tl.constexpr, N: tl.tensor, F: tl.tensor, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = parts.dtype.element_ty
    column, program = tl.program_id(0).to(tl.int64) * C + tl.arange(0, C), tl.program_id(1).to(tl.int64)
    mean, scale = _vector(statistics, column, F, 0, wide), _vector(statistics + F, column, F, 0, wide)
    factor, offset = _vector(weight, column, F, 1, wide), _vector(bias, column, F, 0, wide)
    real, start = _real_rows(count, N), program * R
    if out is None:
        to_weight, to_bias, stop = tl.zeros((R, C), wide), tl.zeros((R, C), wide), real
    else:
        part, stop = tl.arange(0, PARTS).to(tl.int64)[:, None], N
        place, exists = parts + part * 2 * F + column[None, :], (part < programs) & (column[None, :] < F)
        to_weight, to_bias = tl.sum(tl.load(place, exists, 0), 0), tl.sum(tl.load(place + F, exists, 0), 0)
        if program == 0:
            tl.store(sums + column, to_weight, column < F)
            tl.store(sums + F + column, to_bias, column < F)
        rows = tl.maximum(real, 1).to(wide)
        to_weight, to_bias = (to_weight / rows)[None, :], (to_bias / rows)[None, :]
    while start < stop:
        at, is_real = _tile(start, real, column, F, R)
        normed, slope = _normed(x + at, is_real, mean, scale), tl.load(grad + at, is_real, 0).to(wide)
        if RELU:
            slope = tl.where(_affine(normed, factor, offset) <= 0, 0, slope)
        if out is None:
            to_weight += slope * normed
            to_bias += slope
        else:
            to_x = tl.where(is_real, (slope - to_bias - normed * to_weight) * (scale * factor)[None, :], 0)
            tl.store(out + at, to_x.to(out.dtype.element_ty), _tile(start, N, column, F, R)[1])
        start += tl.num_programs(1) * R
    if out is None:
        tl.store(parts + program * 2 * F + column, tl.sum(to_weight, 0), column < F)
        tl.store(parts + (program * 2 + 1) * F + column, tl.sum(to_bias, 0), column < F)


def _layout(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int, int, int]]:
    """The grids of both launches, and the kernels' last arguments: N, F, R and C."""
    (rows, width), lanes = x.shape, min(triton.next_power_of_2(x.shape[1]), 32)
    height = 1024 // lanes
    across, tiles = -(-width // lanes), -(-rows // height)
    return (across, min(tiles, PARTS.value)), (across, min(tiles, WRITERS)), (rows, width, height, lanes)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor if tensor is None else dense(tensor) for tensor in tensors]


def forward(
    x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (first, second, sizes), given = _layout(x), _dense(x, count, weight, bias, running_mean, running_var)
    out, statistics = x.new_empty(x.shape), x.new_empty(4, x.shape[1], dtype=accumulator(x.dtype))
    parts = statistics.new_empty(first[1], 3, x.shape[1])
    with torch.cuda.device_of(x):
        norm_moments_kernel[first](*given[:2], parts, *sizes)
        normalize_kernel[second](
            *given, parts, out, statistics, as_bits(momentum), as_bits(eps), first[1], relu, *sizes
        )
    return out, statistics


def backward(
    grad: Tensor, x: Tensor, count: Tensor | None, weight: Tensor | None, bias: Tensor | None, statistics: Tensor,
    relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (first, second, sizes), given = _layout(x), _dense(grad, x, count, weight, bias, statistics)
    out, sums = x.new_empty(x.shape), x.new_empty(2, x.shape[1], dtype=accumulator(x.dtype))
    parts = sums.new_empty(first[1], 2, x.shape[1])
    with torch.cuda.device_of(x):
        norm_backward_kernel[first](*given, parts, None, None, first[1], relu, *sizes)
        norm_backward_kernel[second](*given, parts, sums, out, first[1], relu, *sizes)
    return out, sums
