"""ops/padded_index.py on CUDA, in one launch. Each program has a slot of `fault` to itself, and always writes it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit(do_not_specialize=["count", "rows"])
def padded_index_kernel(
    index: tl.tensor,  # int32 or int64 [count]
    index_stride: tl.tensor,
    padding: tl.tensor,  # bool [count], or None
    padding_stride: tl.tensor,
    size: tl.tensor,  # int64 []
    safe: tl.tensor,  # int64 [count], to fill
    fault: tl.tensor,  # int64 [programs], to fill
    count: tl.tensor,
    rows: tl.tensor,
    WRAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    real_rows = tl.load(size).to(tl.int64)
    first = tl.where((real_rows >= 0) & (real_rows < rows), real_rows, 0)
    start, is_bad = tl.program_id(0).to(tl.int64) * BLOCK, tl.zeros((BLOCK,), tl.int32)
    while start < count:
        at = start + tl.arange(0, BLOCK)
        is_real = at < count
        entry = tl.load(index + at * index_stride, is_real, 0).to(tl.int64)
        if WRAPS:
            entry = tl.where(entry < 0, entry + real_rows, entry)
        result = tl.minimum(tl.maximum(entry, 0), rows - 1)
        if padding is not None:
            is_real = is_real & (tl.load(padding + at * padding_stride, is_real, 0) == 0)
            result = tl.where(is_real, result, first + at % (rows - first))
        is_bad |= (is_real & ((entry < 0) | (entry >= real_rows))).to(tl.int32)
        tl.store(safe + at, result, at < count)
        start += tl.num_programs(0) * BLOCK
    tl.store(fault + tl.program_id(0), tl.max(is_bad, 0).to(tl.int64))


def padded_index(
    index: Tensor, padding: Tensor | None, size: Tensor, rows: int, wraps: bool, slots: int
) -> tuple[Tensor, Tensor]:
    safe, fault = (index.new_empty(length, dtype=torch.int64) for length in (index.shape[0], slots))
    vectors = index, index.stride(0), padding, 0 if padding is None else padding.stride(0)
    with torch.cuda.device_of(index):
        padded_index_kernel[(slots,)](*vectors, size, safe, fault, len(safe), rows, wraps, BLOCK, num_warps=8)
    return safe, fault
