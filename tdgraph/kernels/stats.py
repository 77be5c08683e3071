"""The two functions that a segment back end provides, and the statistics that they speak of.

    reduce(x, ptr, want, weight=None) -> {statistic: [B, F]}
    spread(x, ptr, stats, grads, shape, dtype, weight=None) -> [N, F]

`x` and `weight` are contiguous floating [N, F], `ptr` is contiguous [B + 1], and statistics are float32
(float64 for a float64 `x`). `reduce` computes those in `want`. `spread` gives each row the sum of one term
for each entry of `grads`, and gives 0 to rows outside all segments:

    SUM      g
    MEAN     g / n
    MAX      g / MAX_TIES where the row is a maximum; MIN likewise
    VAR      g * 2 * (x - mean) / n
    SUMEXP   g * exp(x - MAX) / SUMEXP
    DOT      x * (weight - g)
"""

from __future__ import annotations

import torch
from torch import Tensor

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
COUNT = 10

# Merging a statistic over the pieces of a segment needs this one merged first. Most name themselves.
BUILDS_ON = (SUM, MEAN, MAX, MIN, MAX, MIN, CENTRE, CENTRE, MAX, DOT)

Stats = dict[int, Tensor]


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
