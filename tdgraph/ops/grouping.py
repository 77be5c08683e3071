"""From the group of each row to segments."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import assert_on_device, assume, is_traced
from tdgraph.ops.rows import IndexRows
from tdgraph.ops.tracing import group_count


class Groups(NamedTuple):
    ptr: Tensor
    order: Tensor | None  # the stable order that brings each group's rows together, unless they already are

    def sort(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(0, self.order)

    def unsort(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else torch.empty_like(rows).index_copy(0, self.order, rows)


def _checked(index: Tensor) -> Tensor:
    if index.dim() != 1 or index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"The index must be int64 or int32 [rows], not {index.dtype} {list(index.shape)}")
    return (index.as_tensor() if hasattr(index, "as_tensor") else index).contiguous()


def _survey(index: Tensor, size: int | None) -> tuple[int, bool]:
    """The number of groups, and whether the rows are in their order. On a GPU this waits for the device."""
    if not len(index):
        return _fitting(0, -1, size), True
    if kernel := kernels.eager_kernel("index", index):
        low, high, ordered = kernel.survey(index.numpy())
    else:
        low, high, ordered = torch.stack([*index.aminmax(), (index[1:] >= index[:-1]).all()]).tolist()
    return _fitting(low, high, size), bool(ordered)


def _fitting(low: int, high: int, size: int | None) -> int:
    size = size if size is None else int(size)  # often `batch.max() + 1`
    if low < 0 or (size is not None and high >= size):
        limit = "is negative" if low < 0 else f"does not fit the size {size}"
        raise IndexError(f"The index holds {low if low < 0 else high}, which {limit}")
    return high + 1 if size is None else size


def _offsets(ordered: Tensor, size: int) -> Tensor:
    if kernel := kernels.eager_kernel("index", ordered):
        return torch.from_numpy(kernel.sorted_offsets(ordered.numpy(), size))
    return torch.searchsorted(ordered, torch.arange(size + 1, device=ordered.device, dtype=ordered.dtype))


def group(index: Tensor, size: int | None) -> Groups:
    """index: [N], in any order. With `size`, a traced or captured call reads nothing on the host."""
    index = _checked(index)
    if (ptr := offsets_if_sorted(index, size)) is not None:
        return Groups(ptr, None)
    capturing = index.is_cuda and not is_traced(index) and torch.cuda.is_current_stream_capturing()
    if is_traced(index) or capturing or index.is_meta:
        size = (int(index.max()) + 1 if index.numel() else 0) if size is None else size
        size = int(size) if isinstance(size, Tensor) else size
        assume(size >= 0)
        assert_on_device(((index >= 0) & (index < size)).all(), "the index does not fit the size")
    else:
        size, ordered = _survey(index, size)
        if ordered:
            return Groups(_offsets(index, size), None)
    index, order = index.sort(stable=True)
    return Groups(_offsets(index, size), order)


def index_rows(index: Tensor, size: int | None) -> IndexRows:
    """What takes the place of `group` in plain operations."""
    index = _checked(index)
    return IndexRows(index, group_count(index, size))


def offsets_if_sorted(index: Tensor, size: int | None) -> Tensor | None:
    """The offsets of a CPU index that never decreases, if the numba kernels would serve them."""
    if not (kernel := kernels.eager_kernel("index", index)):
        return None
    values = _checked(index).numpy()
    low, high, ordered = kernel.survey(values) if len(values) else (0, -1, True)
    size = _fitting(low, high, size)
    return torch.from_numpy(kernel.sorted_offsets(values, size)) if ordered else None
