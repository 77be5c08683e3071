"""`padded_index`: check an index that has padding, and make it safe to use, in one pass.

A back end's module has `padded_index(index, padding, size, rows, wraps, slots)` for a vector, with the same results.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.ops.checks import is_count

FAULT_SLOTS = 16  # so that a GPU's programs need no atomics, and no launch that clears a flag first


@torch.library.custom_op("tdgraph::padded_index", mutates_args=())
def padded_index(index: Tensor, padding: Tensor | None, size: Tensor, rows: int, wraps: bool) -> tuple[Tensor, Tensor]:
    """An index whose entries all lie in `[0, rows)`, whatever the values of the arguments.

    Args:
        index: int32 or int64, of any shape.
        padding: bool, of the same shape: the entries that may hold anything. The one at the flat place `i` becomes
            `size + i % (rows - size)` if `0 <= size < rows`, and else `i % rows`, so that no row takes them all.
        size: int64 [], the number of real rows that the index points into.
        rows: their capacity, at least 1.
        wraps: a negative entry counts from `size`.

    Returns:
        The contiguous int64 index; and int64 [FAULT_SLOTS], all 0 unless a real entry lies outside `[0, size)`.
    """
    flat, mask = index.reshape(-1), None if padding is None else padding.reshape(-1)
    if index.dtype not in (torch.int32, torch.int64) or rows < 1:
        raise ValueError(f"padded_index needs int32 or int64 and at least one row, not {index.dtype} and {rows}")
    if padding is not None and (padding.dtype, padding.shape, padding.device) != (
        torch.bool,
        index.shape,
        index.device,
    ):
        raise ValueError(f"padding must be bool {list(index.shape)} on {index.device}, as the index is")
    kernel = kernels.kernel_for("padded_index", index) if index.numel() and is_count(size, index) else None
    safe, fault = (kernel.padded_index if kernel else _formula)(flat, mask, size, rows, wraps, FAULT_SLOTS)
    return safe.view(index.shape), fault


def _formula(
    index: Tensor, padding: Tensor | None, size: Tensor, rows: int, wraps: bool, slots: int
) -> tuple[Tensor, Tensor]:
    index = torch.where(index < 0, index.long() + size, index) if wraps else index.long()
    is_bad, safe = (index < 0) | (index >= size), index.clamp(0, rows - 1)
    if padding is not None:
        first = size * ((size >= 0) & (size < rows))
        spread = first + torch.arange(len(index), device=index.device) % (rows - first)
        is_bad, safe = is_bad & ~padding, torch.where(padding, spread, safe)
    return safe, is_bad.any().long().repeat(slots)


padded_index.register_fake(
    lambda index, *_: tuple(index.new_empty(shape, dtype=torch.int64) for shape in (index.shape, (FAULT_SLOTS,)))
)
