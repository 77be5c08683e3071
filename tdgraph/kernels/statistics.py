"""Reductions in terms of statistics, so that one pass over the rows serves several. A back end provides:

    reduce_stats(x, ptr, want, weight=None) -> {statistic: [B, F]}
    broadcast_grads(x, ptr, stats, grads, shape, dtype, weight=None) -> [N, F]

`x` and `weight` are contiguous floating [N, F], `ptr` is contiguous [B + 1], and statistics are float32
(float64 for a float64 `x`). `reduce_stats` computes those in `want`. `broadcast_grads` gives each row the sum of
one term for each entry of `grads`, and gives 0 to rows outside all segments:

    SUM      g
    MEAN     g / n
    MAX      g / MAX_TIES where the row is a maximum; MIN likewise
    VAR      g * 2 * (x - mean) / n
    SUMEXP   g * exp(x - MAX) / SUMEXP
    DOT      x * (weight - g)
    PROD     g * the product of the other rows
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdgraph.kernels.memory import dense

SUM = 0
MEAN = 1
MAX = 2  # NaN if any row is; 0 for an empty segment
MIN = 3
MAX_TIES = 4  # rows that equal MAX or are NaN
MIN_TIES = 5
CENTRE = 6  # mean of x minus the segment's first row: small even when x is far from zero
VAR = 7  # needs CENTRE
SUMEXP = 8  # sum of exp(x - MAX), with 0 for a MAX that is not finite; 1 for an empty segment
DOT = 9  # sum of x * weight
PROD = 10  # of the rows that are not 0
ZEROS = 11  # rows that are 0
COUNT = 12

# Merging a statistic over the pieces of a segment needs this one merged first. Most name themselves.
BUILDS_ON = (SUM, MEAN, MAX, MIN, MAX, MIN, CENTRE, CENTRE, MAX, DOT, PROD, ZEROS)

Stats = dict[int, Tensor]

# For each reduction: the statistics that its result needs, with its own first; those that its gradient needs.
NEEDS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "sum": ((SUM,), ()),
    "mean": ((MEAN,), ()),
    "max": ((MAX,), (MAX, MAX_TIES)),
    "min": ((MIN,), (MIN, MIN_TIES)),
    "var": ((VAR, CENTRE), (CENTRE,)),
    "std": ((VAR, CENTRE), (CENTRE, VAR)),
    "logsumexp": ((SUMEXP, MAX), (MAX, SUMEXP)),
    "prod": ((PROD, ZEROS), (PROD, ZEROS)),
}


@functools.cache
def kept_stats(names: tuple[str, ...]) -> tuple[int, ...]:
    """The statistics that the backward pass of `names` needs."""
    return tuple(sorted({stat for name in names for stat in NEEDS[name][1]}))


@functools.cache
def _wanted(names: tuple[str, ...], keep: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*keep, *(stat for name in names for stat in NEEDS[name][0])}))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which floating values of `dtype` are added up."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def check_offsets(ptr: Tensor, rows: int) -> None:
    """Raise unless `ptr`, on the CPU, never decreases and stays within `rows`."""
    wrong = (ptr < 0) | (ptr > rows)
    wrong[1:] |= ptr[1:] < ptr[:-1]
    if wrong.any():
        at = int(wrong.nonzero()[0])
        value = int(ptr[at])
        fault = f"is less than ptr[{at - 1}] = {int(ptr[at - 1])}"
        if not 0 <= value <= rows:
            fault = f"lies outside the {rows} rows of the input"
        raise ValueError(f"ptr[{at}] = {value} {fault}")


def forward(
    reduce_stats: Callable[..., Stats], x: Tensor, ptr: Tensor, names: tuple[str, ...], for_backward: bool
) -> list[Tensor]:
    """The result of each of `names`, followed by `kept_stats(names)` if `for_backward`."""
    keep = kept_stats(names) if for_backward else ()
    stats = reduce_stats(dense(x), ptr, _wanted(names, keep))
    results = []
    for name in names:
        stat = NEEDS[name][0][0]
        result = stats[stat]
        if name == "std":
            result = result.sqrt()
        elif name == "logsumexp":
            result = result.log().add_(stats[MAX].nan_to_num(0, 0, 0))
        elif name == "prod":
            result = result * (stats[ZEROS] == 0)
        elif stat in keep and result.dtype is x.dtype:
            result = result.clone()  # the caller may write to its result
        results.append(result if result.dtype is x.dtype else result.to(x.dtype))
    return results + [stats[stat] for stat in keep]


def backward(
    broadcast_grads: Callable[..., Tensor],
    x: Tensor | None,
    ptr: Tensor,
    names: tuple[str, ...],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
    rows: int,
) -> Tensor:
    """The gradient of `x`, which sums and means do not need. `kept` is `kept_stats(names)`."""
    dtype, stats = grads[0].dtype, dict(zip(kept_stats(names), map(dense, kept)))
    terms: Stats = {}
    for name, grad in zip(names, grads):
        stat, grad = NEEDS[name][0][0], dense(grad, accumulator(dtype))
        if name == "std":
            grad = (grad / (2 * stats[VAR].sqrt())).masked_fill_(stats[VAR] == 0, 0)
        terms[stat] = terms[stat] + grad if stat in terms else grad
    x = x if x is None else dense(x, dtype)
    return broadcast_grads(x, ptr, stats, terms, (rows, grads[0].shape[1]), dtype)


def softmax(
    reduce_stats: Callable[..., Stats], broadcast_grads: Callable[..., Tensor], x: Tensor, ptr: Tensor
) -> Tensor:
    x = dense(x)
    stats = reduce_stats(x, ptr, (MAX, SUMEXP))
    return broadcast_grads(x, ptr, stats, {SUMEXP: torch.ones_like(stats[MAX])}, x.shape, x.dtype)


def softmax_backward(
    reduce_stats: Callable[..., Stats], broadcast_grads: Callable[..., Tensor], y: Tensor, ptr: Tensor, grad: Tensor
) -> Tensor:
    y, grad = dense(y), dense(grad, y.dtype)
    return broadcast_grads(y, ptr, {}, reduce_stats(y, ptr, (DOT,), grad), y.shape, y.dtype, grad)
