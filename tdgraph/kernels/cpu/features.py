"""The operations of ops/features.py on the CPU, each in one pass over a graph while it is in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.segment_loops import max_or_min_of
from tdgraph.kernels.cpu.simd import RUN, sum_run
from tdgraph.kernels.cpu.tools import cast, kernel, pointer, size_of
from tdgraph.kernels.memory import empty

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@kernel
def _normalize(x: Any, out: Any, ptr: Any) -> None:
    """x: [N, F], ptr: [B + 1]. `out` [N, F] gets x less its segment's minimum, over max(its row's sum, 1)."""
    width, zero = x.shape[1], x.dtype.type(0)
    row = np.zeros(width + RUN, x.dtype)  # `sum_run` reads beyond the row
    scratch = pointer(np.int64(row.ctypes.data), zero)
    for s in range(len(ptr) - 1):
        first = pointer(np.int64(x.ctypes.data) + ptr[s] * width * size_of(zero), zero)
        max_or_min_of(True, scratch, first, ptr[s + 1] - ptr[s], width, zero)
        least = row[0]
        for c in range(width):
            least = row[c] if row[c] < least or row[c] != row[c] else least
        for r in range(ptr[s], ptr[s + 1]):
            values, result, total = x[r], out[r], zero
            for c in range(width):
                scratch[c] = values[c] - least
            for c in range(0, width, RUN):
                total += sum_run(pointer(np.int64(row.ctypes.data) + c * size_of(zero), zero), min(width - c, RUN))
            total = cast(1, zero) if total < 1 else total
            for c in range(width):
                result[c] = (values[c] - least) / total
    row[0] = 0  # numba frees an array after its last use


@kernel
def _mask(x: Any, stays: Any, out: Any, ptr: Any) -> None:
    """x: [N, F], stays: [B, F] of 0 and 1, ptr: [B + 1]. `out` [N, F] gets their product."""
    for s in range(len(ptr) - 1):
        flags = stays[s]
        for r in range(ptr[s], ptr[s + 1]):
            values, result = x[r], out[r]
            for c in range(len(flags)):
                result[c] = values[c] * flags[c]


def normalize_rows(x: Tensor, ptr: np.ndarray) -> Tensor:
    out = empty(x.shape, x.dtype)
    _normalize(x.detach().contiguous().numpy(), out.numpy(), ptr)
    return out


def mask_columns(x: Tensor, stays: Tensor, ptr: np.ndarray) -> Tensor:
    bits = x.detach().contiguous().view(_INTEGERS[x.element_size()])  # so that 0 times NaN is 0
    out = empty(x.shape, bits.dtype)
    _mask(bits.numpy(), stays.to(bits.dtype).numpy(), out.numpy(), ptr)
    return out.view(x.dtype)
