"""From the group of each row, such as `batch`, to the offsets `ptr` of segments."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.dispatch import ASSERT
from tdgraph.internals.torch import assert_on_device, assume, is_traced, is_transformed
from tdgraph.ops.recorded import is_recorded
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


def _min_max_sorted(index: Tensor) -> tuple[int, int, bool]:
    """The least and the greatest of `index`, and whether it never decreases. On a GPU this waits for the device."""
    if not len(index):
        return 0, -1, True
    if kernel := kernels.eager_kernel("index", index):
        return kernel.min_max_sorted(index.numpy())
    found = torch.stack([*index.aminmax(), (index[1:] >= index[:-1]).all()])
    low, high, is_sorted = map(int, found) if is_transformed() else found.tolist()  # `functionalize` has no `tolist`
    return low, high, bool(is_sorted)


def _fitting(low: int, high: int, size: int | None) -> int:
    size = size if size is None else int(size)  # often `batch.max() + 1`
    if low < 0 or (size is not None and high >= size):
        limit = "is negative" if low < 0 else f"does not fit the size {size}"
        raise IndexError(f"The index holds {low if low < 0 else high}, which {limit}")
    return high + 1 if size is None else size


def _offsets(ordered: Tensor, size: int) -> Tensor:
    if kernel := kernels.eager_kernel("index", ordered):
        return torch.from_numpy(kernel.index_to_ptr(ordered.numpy(), size))
    return sorted_index_to_ptr(ordered, size)


def sorted_index_to_ptr(index: Tensor, size: int) -> Tensor:
    """index: [N], which never decreases -> int64 [size + 1]. It checks nothing, and reads nothing on the host."""
    return torch.searchsorted(index, torch.arange(size + 1, device=index.device, dtype=index.dtype))


def index_to_ptr(index: Tensor, size: int) -> Tensor:
    """index: [N], in any order and within 0:size -> int64 [size + 1], the offsets that it would have if sorted."""
    return torch.nn.functional.pad(index.bincount(minlength=size).cumsum(0), (1, 0))


def batch_to_ptr(batch: Tensor, name: str, size: int | None) -> Tensor:
    """batch: [N] -> int64 [B + 1], for `size` graphs, or else up to the last that `batch` holds.

    It must be sorted. An error calls it by `name`, and a recording of `capture` asserts the same.
    """
    batch = (batch.as_tensor() if hasattr(batch, "as_tensor") else batch).contiguous()
    if not len(batch):
        return batch.new_zeros((size or 0) + 1, dtype=torch.int64)
    if is_recorded(batch):
        ASSERT((batch >= torch.cat([batch.new_zeros(1), batch])[:-1]).all())
        if size is not None:
            ASSERT((batch < size).all())
        return sorted_index_to_ptr(batch, int(batch.max()) + 1 if size is None else size)
    low, high, is_sorted = _min_max_sorted(batch)
    if low < 0 or not is_sorted:
        row = int((batch.diff(prepend=batch.new_zeros(1)) < 0).nonzero()[0])
        raise ValueError(f"{name!r} holds graph {int(batch[row])} at row {row}. It must be sorted, and not negative.")
    if size is not None and high >= size:
        raise ValueError(f"{name!r} holds graph {high}, but batch_size is {size}")
    return sorted_index_to_ptr(batch, high + 1 if size is None else size)


def batch_to_ptr_without_sync(batch: Tensor) -> Tensor:
    """batch: [N], sorted -> offsets, for a caller to whom empty segments do not matter.

    A GPU or a tracer is not asked for the number of graphs: it gets N segments, of which the spare ones are empty.
    """
    if batch.is_cpu and not is_traced(batch):
        ptr, order = group(batch, None)
        if order is not None:
            raise ValueError("'batch' must be sorted")
        return ptr
    steps = batch.diff(prepend=batch[:1])
    assert_on_device((steps >= 0).all(), "'batch' must be sorted")
    return sorted_index_to_ptr((steps != 0).cumsum(0), batch.shape[0])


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
        low, high, is_sorted = _min_max_sorted(index)
        size = _fitting(low, high, size)
        if is_sorted:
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
    low, high, ordered = kernel.min_max_sorted(values) if len(values) else (0, -1, True)
    size = _fitting(low, high, size)
    return torch.from_numpy(kernel.index_to_ptr(values, size)) if ordered else None
