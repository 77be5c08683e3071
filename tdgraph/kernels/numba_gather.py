"""Copy chosen segments out of packed tensors, on the CPU, in two calls whatever their number.

The source is one or more *parts* with the same columns, numbered through. `locate` finds the chosen segments
and the offsets of the result. `copy` then fills every column, and shifts those that hold indices. A tensor is
read in place as [lanes, rows, items] with any strides, where rows is its ragged dimension.
It is serial: it is bound by memory, and must work in forked workers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph.internals.torch import is_raw
from tdgraph.kernels.numba_tools import copy_bytes, inline, kernel, pointer, prefetch

ADDRESS, LANE_STRIDE, ROW_STRIDE, ITEM_STRIDE, ROWS = range(5)  # a tensor of one part; strides in bytes
SET, LANES, ITEMS, ITEM_SIZE, MARKERS, TARGETS = range(6)  # a column; its targets, one a lane, come last
AHEAD = 4  # segments between a prefetch and its use
_CPU = torch.device("cpu")


class Column(NamedTuple):
    """One tensor of each part. Sets are positions in the list of offsets."""

    tensors: Sequence[Tensor]
    dim: int
    set: int
    targets: tuple[int, ...] = ()  # the sets that its values count in: one for all, or one a lane
    markers: bool = False  # negative values stay as they are


@kernel
def _locate(offsets: Any, firsts: Any, index: Any) -> Any:
    sets, count = offsets.shape[1], len(index)
    where = np.empty((sets + 1, count), np.int64)  # the first row in each set, then the part
    ptrs = np.zeros((sets, count + 1), np.int64)
    for i in range(count):
        if not 0 <= index[i] < firsts[-1]:
            raise IndexError("a segment's number is out of range")
        part = 0 if len(firsts) == 2 else np.searchsorted(firsts, index[i], side="right") - 1
        where[sets, i] = part
        for s in range(sets):
            ptr = pointer(offsets[part, s] + 8 * (index[i] - firsts[part]), np.int64(0))
            where[s, i] = ptr[0]
            ptrs[s, i + 1] = ptrs[s, i] + ptr[1] - ptr[0]
    return where, ptrs


@inline
def _move(out: int, source: int, count: int, stride: int, like: Any) -> None:
    for i in range(count):
        pointer(out, like)[i] = pointer(source + i * stride, like)[0]


@inline
def _copy_run(out: int, source: int, count: int, stride: int, size: int) -> None:
    """`count` items of `size` bytes, `stride` apart."""
    if stride == size:
        copy_bytes(out, source, count * size)
    elif size == 8:
        _move(out, source, count, stride, np.int64(0))
    elif size == 4:
        _move(out, source, count, stride, np.int32(0))
    else:
        for i in range(count):
            copy_bytes(out + i * size, source + i * stride, size)


@inline
def _shift_run(out: Any, source: Any, count: int, step: int, shift: int, limit: int, markers: bool) -> bool:
    """Whether any of the `count` values lies outside 0..limit."""
    signs = 0
    if step == 1 and not markers:
        for i in range(count):
            value = np.int64(source[i])
            signs |= value | (limit - 1 - value)
            out[i] = value + shift
    else:
        for i in range(count):
            value = np.int64(source[i * step])
            marker = markers and value < 0
            signs |= 0 if marker else value | (limit - 1 - value)
            out[i] = value if marker else value + shift
    return signs < 0


@kernel
def _copy(tensors: Any, columns: Any, outs: Any, where: Any, ptrs: Any) -> int:
    """`outs` holds each column's address, then each one's item size, then an address or 0 for each set."""
    count, parts, strays = where.shape[1], where[-1], 0
    wide, narrow = np.int64(0), np.int32(0)
    for f in range(len(columns)):
        s, items, size = columns[f, SET], columns[f, ITEMS], columns[f, ITEM_SIZE]
        out, out_size, markers = outs[f], outs[len(columns) + f], columns[f, MARKERS] != 0
        for lane in range(columns[f, LANES]):
            target = columns[f, min(TARGETS + lane, columns.shape[1] - 1)]
            for i in range(count):
                if i + AHEAD < count:
                    p = parts[i + AHEAD]
                    coming = tensors[p, f, ADDRESS] + lane * tensors[p, f, LANE_STRIDE]
                    coming += where[s, i + AHEAD] * tensors[p, f, ROW_STRIDE]
                    span = (ptrs[s, i + AHEAD + 1] - ptrs[s, i + AHEAD]) * tensors[p, f, ROW_STRIDE]
                    for byte in range(0, min(span, 2048), 64):
                        prefetch(coming + byte)
                p, start, rows = parts[i], where[s, i], ptrs[s, i + 1] - ptrs[s, i]
                if start < 0 or rows < 0 or start + rows > tensors[p, f, ROWS]:
                    raise IndexError("offsets lie outside the values")
                row_stride, stride = tensors[p, f, ROW_STRIDE], tensors[p, f, ITEM_STRIDE]
                source = tensors[p, f, ADDRESS] + lane * tensors[p, f, LANE_STRIDE] + start * row_stride
                runs, length, item = rows, items, size
                if row_stride == items * stride:
                    runs, length = 1, rows * items
                elif target < 0 and stride == size:  # a slice of columns: each row is one item
                    runs, length, stride, item = 1, rows, row_stride, items * size
                for _ in range(runs):
                    if target < 0:
                        _copy_run(out, source, length, stride, item)
                    else:
                        shift = ptrs[target, i]
                        limit = ptrs[target, i + 1] - shift
                        if size == 8:
                            into, values = pointer(out, wide), pointer(source, wide)
                            stray = _shift_run(into, values, length, stride >> 3, shift, limit, markers)
                        elif out_size == 8:
                            into, small = pointer(out, wide), pointer(source, narrow)
                            stray = _shift_run(into, small, length, stride >> 2, shift, limit, markers)
                        else:
                            tight, small = pointer(out, narrow), pointer(source, narrow)
                            stray = _shift_run(tight, small, length, stride >> 2, shift, limit, markers)
                        strays |= np.int64(stray) << min(f, 62)
                    out += length * (item if target < 0 else out_size)
                    source += row_stride
    for s in range(len(ptrs)):
        address = outs[2 * len(columns) + s]
        if address:
            for i in range(count):
                owners = pointer(address + 8 * ptrs[s, i], wide)
                for r in range(ptrs[s, i + 1] - ptrs[s, i]):
                    owners[r] = i
    return strays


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


def can_copy(column: Column) -> bool:
    """Whether `Plan` can serve `column`. It records no gradient."""
    first, dim = column.tensors[0], column.dim
    rest = first.shape[:dim], first.shape[dim + 1 :]
    if column.targets and first.dtype not in (torch.int64, torch.int32):
        return False
    if len(column.targets) > 1 and rest != ((len(column.targets),), ()):
        return False
    return all(
        tensor.is_cpu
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
    """

    def __init__(self, offsets: Sequence[Sequence[np.ndarray]], columns: Sequence[Column]) -> None:
        self._owners = offsets, columns  # keeps the memory alive
        self._offsets = np.array([[ptr.ctypes.data for ptr in part] for part in offsets], np.int64)
        self._firsts = np.cumsum([0] + [len(part[0]) - 1 for part in offsets], dtype=np.int64)
        self._tensors = np.zeros((len(offsets), len(columns), 5), np.int64)
        self._columns = np.zeros((len(columns), TARGETS + max([1] + [len(c.targets) for c in columns])), np.int64)
        self._shapes = []
        for f, (tensors, dim, ragged, targets, markers) in enumerate(columns):
            before, after = tuple(tensors[0].shape[:dim]), tuple(tensors[0].shape[dim + 1 :])
            self._shapes.append((before, ragged, after))
            self._tensors[:, f] = [_describe(tensor, dim) for tensor in tensors]
            self._columns[f] = targets[-1] if targets else -1
            head = ragged, math.prod(before), math.prod(after), tensors[0].element_size(), markers, *targets
            self._columns[f, : len(head)] = head

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the segments `index` lie, for `copy`; and the offsets of the result, [sets, len(index) + 1]."""
        return _locate(self._offsets, self._firsts, index)

    def copy(
        self, where: np.ndarray, ptrs: np.ndarray, dtypes: Sequence[torch.dtype], numbered: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor], int]:
        """The columns in `dtypes`; each row's segment, for the sets `numbered`; and a bit set of the columns
        with an index outside its segment, in which bit 62 stands for all later columns too.

        Only an int32 index may change its type, to int64.
        """
        totals = ptrs[:, -1].tolist()
        outs = [
            torch.empty((*before, totals[ragged], *after), dtype=dtype, device=_CPU)
            for (before, ragged, after), dtype in zip(self._shapes, dtypes)
        ]
        owners = [torch.empty(totals[ragged], dtype=torch.int64, device=_CPU) for ragged in numbered]
        addresses = [out.data_ptr() for out in outs] + [dtype.itemsize for dtype in dtypes] + [0] * len(totals)
        for ragged, owner in zip(numbered, owners):
            addresses[2 * len(outs) + ragged] = owner.data_ptr()
        return outs, owners, _copy(self._tensors, self._columns, np.array(addresses, np.int64), where, ptrs)
