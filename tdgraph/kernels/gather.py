"""Copy chosen segments out of packed tensors, in two calls whatever their number.

The source is one or more *parts* with the same columns, numbered through. `locate` finds the chosen segments
and the offsets of the result. `copy` then fills every column, and shifts those that hold indices. A tensor is
read in place as [lanes, rows, items] with any strides, where rows is its ragged dimension. This file describes
the tensors in tables, which the kernels of cpu/gather.py and cuda/gather.py read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.internals.torch import is_raw
from tdgraph.kernels import memory

ADDRESS, LANE_STRIDE, ROW_STRIDE, ITEM_STRIDE, ROWS = range(5)  # a tensor of one part; strides in bytes
SET, LANES, ITEMS, ITEM_SIZE, MARKERS, SHIFTED, TARGETS = range(7)  # a column; its targets, one a lane, come last


class Column(NamedTuple):
    """One tensor of each part. Sets are positions in the list of offsets."""

    tensors: Sequence[Tensor]
    dim: int
    set: int
    targets: tuple[int, ...] = ()  # the sets that its values count in: one for all, or one a lane
    markers: bool = False  # negative values stay as they are
    shifted: bool = True  # else its values are only checked, which the CPU alone does


class Buffers(NamedTuple):
    """Contiguous tensors for a result: each column, and for each set its rows' segments or None."""

    columns: list[Tensor]
    owners: list[Tensor | None]


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these dimensions taken as one, if there is one."""
    spans = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(spans)):
        return None
    return spans[-1][1] if spans else 1


def _describe(tensor: Tensor, dim: int) -> tuple[int, ...] | None:
    shape, strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    lane, item = _one_stride(shape[:dim], strides[:dim]), _one_stride(shape[dim + 1 :], strides[dim + 1 :])
    if lane is None or item is None:
        return None
    if math.prod(shape[dim + 1 :]) == 1:
        item = strides[dim]
    return tensor.data_ptr(), lane * size, strides[dim] * size, item * size, shape[dim]


def can_copy(column: Column, device: torch.device) -> bool:
    """Whether `Plan` can serve `column`. It records no gradient."""
    first, dim = column.tensors[0], column.dim
    rest = first.shape[:dim], first.shape[dim + 1 :]
    if column.targets and first.dtype not in (torch.int64, torch.int32):
        return False
    if len(column.targets) > 1 and rest != ((len(column.targets),), ()):
        return False
    return all(
        tensor.device == device
        and is_raw(tensor)
        and not tensor.requires_grad
        and tensor.dtype is first.dtype
        and (tensor.shape[:dim], tensor.shape[dim + 1 :]) == rest
        and _describe(tensor, dim) is not None
        for tensor in column.tensors
    )


class Plan:
    """The addresses of a source. They hold only until a tensor's storage moves: see `Selector`.

    Args:
        offsets: for each part and each set, contiguous int64 [segments + 1].
        columns: those that pass `can_copy`.
        numbered: for each set, whether to give the segment of each of its rows.
        kernel: the back end's module.
    """

    def __init__(
        self,
        offsets: Sequence[Sequence[np.ndarray]],
        columns: Sequence[Column],
        numbered: Sequence[bool],
        device: torch.device,
        kernel: Any,
    ) -> None:
        self._device, self._numbered = device, numbered
        self._host, self._kernel = kernels.on_host("gather"), kernel
        self._new: Any = (
            memory.empty
            if device.type == "cpu"
            else lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)
        )
        self._owners = offsets, columns  # keeps the memory alive
        self._offsets = np.array([[ptr.ctypes.data for ptr in part] for part in offsets], np.int64)
        self._firsts = np.cumsum([0] + [len(part[0]) - 1 for part in offsets], dtype=np.int64)
        self._tensors = np.zeros((len(offsets), len(columns), 5), np.int64)
        self._columns = np.zeros((len(columns), TARGETS + max([1] + [len(c.targets) for c in columns])), np.int64)
        self._shapes = []
        for f, (tensors, dim, ragged, targets, markers, shifted) in enumerate(columns):
            before, after = tuple(tensors[0].shape[:dim]), tuple(tensors[0].shape[dim + 1 :])
            self._shapes.append((before, ragged, after))
            self._tensors[:, f] = np.array([_describe(tensor, dim) for tensor in tensors])
            self._columns[f] = targets[-1] if targets else -1
            head = ragged, math.prod(before), math.prod(after), tensors[0].element_size(), markers, shifted, *targets
            self._columns[f, : len(head)] = head

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the segments `index` lie, for `copy`; and the offsets of the result, [sets, len(index) + 1]."""
        return self._host.locate(self._offsets, self._firsts, index)

    def copy(
        self, where: np.ndarray, ptrs: np.ndarray, dtypes: Sequence[torch.dtype], out: Buffers | None = None
    ) -> tuple[list[Tensor], list[Any], Iterable[Tensor], int]:
        """Segments that `ptrs` has beyond those of `where` are filled with zeros.

        Only an int32 index may change its type, to int64. `out` must have just the layout of the result.

        Returns:
            The columns in `dtypes`. For each set, each row's segment if it is `numbered`, or None. Copies of the
            rows of `ptrs` as tensors. And from the CPU, a bit set of the columns with an index outside its
            segment, in which bit 62 stands for all later columns too.
        """
        totals, new = ptrs[:, -1].tolist(), self._new
        if out is None:
            outs = [
                new((*before, totals[ragged], *after), dtype)
                for (before, ragged, after), dtype in zip(self._shapes, dtypes)
            ]
            owners = [new((total,), torch.int64) if wanted else None for total, wanted in zip(totals, self._numbered)]
        else:
            outs, owners = out
        addresses = [*map(Tensor.data_ptr, outs), *[dtype.itemsize for dtype in dtypes]]
        addresses += [0 if owner is None else owner.data_ptr() for owner in owners]
        tables = self._tensors, self._columns, np.array(addresses, np.int64), where, ptrs
        offsets, outside = self._kernel.copy(*tables, self._device)
        return outs, owners, offsets, outside
