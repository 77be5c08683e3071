"""ops/padded_index.py on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.kernels.cpu.tools import kernel, pointer
from tdgraph.kernels.memory import empty

_ZERO = {torch.int32: np.int32(0), torch.int64: np.int64(0)}


@kernel
def _make_safe(
    index: Any,  # [count] of the type of `zero`, as its address and its stride
    padding: Any,  # bool [count], likewise; the address is 0 if there is none
    safe: int,  # int64 [count], to fill
    count: int, size: int, rows: int, wraps: bool, zero: Any,
) -> bool:  # fmt: skip
    """Whether a real entry lies outside."""
    entries, is_padding, out = pointer(index[0], zero), pointer(padding[0], np.uint8(0)), pointer(safe, np.int64(0))
    first, is_bad = size if 0 <= size < rows else 0, False
    spare = first  # counted up, since a division for each entry would take most of the time
    for at in range(count):
        if padding[0] and is_padding[at * padding[1]]:
            out[at] = spare
        else:
            entry = np.int64(entries[at * index[1]])
            entry += size if wraps and entry < 0 else 0
            is_bad |= bool((entry < 0) | (entry >= size))
            out[at] = min(max(entry, 0), rows - 1)
        spare = spare + 1 if spare + 1 < rows else first
    return is_bad


def padded_index(
    index: Tensor, padding: Tensor | None, size: Tensor, rows: int, wraps: bool, slots: int
) -> tuple[Tensor, Tensor]:
    count, safe = index.shape[0], empty(index.shape, torch.int64)
    vectors = ((0, 0) if vector is None else (vector.data_ptr(), vector.stride(0)) for vector in (index, padding))
    is_bad = _make_safe(*vectors, safe.data_ptr(), count, int(size), rows, wraps, _ZERO[index.dtype])
    return safe, safe.new_full((slots,), int(is_bad))
