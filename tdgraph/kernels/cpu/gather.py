"""The gather of ../gather.py on the CPU. It is serial: it is bound by memory, and must work in forked workers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tdgraph.kernels.cpu.tools import copy_bytes, inline, kernel, pointer, prefetch
from tdgraph.kernels.gather import (
    ADDRESS,
    ITEM_SIZE,
    ITEM_STRIDE,
    ITEMS,
    LANE_STRIDE,
    LANES,
    MARKERS,
    ROW_STRIDE,
    ROWS,
    SET,
    SHIFTED,
    TARGETS,
)

CHECKS_INDICES = True
AHEAD = 8  # segments between a prefetch and its use
LINE, SHORT = 64, 1 << 14  # a short run is copied line by line, which beats a call of memcpy


@kernel
def locate(offsets: Any, firsts: Any, index: Any) -> Any:
    """Find S segments. Returns `where` [sets + 1, S] and the result's offsets `ptrs` [sets, S + 1].

    Args:
        offsets: int64 [parts, sets], the address of each one's int64 [segments + 1].
        firsts: int64 [parts + 1], the number of each part's first segment.
        index: [S], the segments' numbers.
    """
    sets, count = offsets.shape[1], len(index)
    where = np.empty((sets + 1, count), np.int64)  # the first row in each set, then the part
    ptrs = np.zeros((sets, count + 1), np.int64)
    for i in range(count):
        number = index[i] + firsts[-1] if index[i] < 0 else index[i]
        if not 0 <= number < firsts[-1]:
            raise IndexError("a segment's number is out of range")
        part, last = 0, len(firsts) - 2
        while part < last:
            middle = (part + last + 1) // 2
            part, last = (middle, last) if firsts[middle] <= number else (part, middle - 1)
        where[sets, i] = part
        for s in range(sets):
            where[s, i] = offsets[part, s] + 8 * (number - firsts[part])
            prefetch(where[s, i])
    for s in range(sets):
        for i in range(count):
            ptr = pointer(where[s, i], np.int64(0))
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
    if stride == size and LINE <= count * size <= SHORT:
        for done in range(0, count * size - LINE, LINE):
            copy_bytes(out + done, source + done, LINE)
        copy_bytes(out + count * size - LINE, source + count * size - LINE, LINE)
    elif stride == size:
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
    signs: Any = 0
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
    """Fill every column. Returns a bit set of those with an index outside its segment.

    Args:
        tensors: int64 [parts, columns, 5], and `columns` int64 [columns, TARGETS + lanes]: see ../gather.py.
        outs: int64 [2 * columns + sets]: each column's address, then each one's item size, then for each set the
            address of its rows' segments or 0.
        where: int64 [sets + 1, S], from `locate`.
        ptrs: int64 [sets, S + padding + 1].
    """
    count, parts, faulty = where.shape[1], where[-1], 0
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
                    for byte in range(0, min(span, 2048), LINE):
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
                        shift, limit = ptrs[target, i] * columns[f, SHIFTED], ptrs[target, i + 1] - ptrs[target, i]
                        if size == 8:
                            into, values = pointer(out, wide), pointer(source, wide)
                            outside = _shift_run(into, values, length, stride >> 3, shift, limit, markers)
                        elif out_size == 8:
                            into, small = pointer(out, wide), pointer(source, narrow)
                            outside = _shift_run(into, small, length, stride >> 2, shift, limit, markers)
                        else:
                            tight, small = pointer(out, narrow), pointer(source, narrow)
                            outside = _shift_run(tight, small, length, stride >> 2, shift, limit, markers)
                        faulty |= 1 << min(f, 62) if outside else 0
                    out += length * (item if target < 0 else out_size)
                    source += row_stride
            padding = (ptrs[s, -1] - ptrs[s, count]) * items * out_size
            zeros = pointer(out, np.int8(0))
            for byte in range(padding):
                zeros[byte] = 0
            out += padding
    for s in range(len(ptrs)):
        address = outs[2 * len(columns) + s]
        if address:
            for i in range(ptrs.shape[1] - 1):
                owners = pointer(address + 8 * ptrs[s, i], wide)
                for r in range(ptrs[s, i + 1] - ptrs[s, i]):
                    owners[r] = i
    return faulty


@kernel
def join_runs(text: Any, offsets: Any, index: Any, marks: bytes) -> Any:
    """The runs `index` of `text`, between `marks[0]` and `marks[2]`, with `marks[1]` from one to the next.

    Args:
        text: uint8 [bytes].
        offsets: [runs + 1].
        index: [S].
        marks: three bytes.
    """
    size = 1 + max(len(index), 1)
    for at in index:
        if not (0 <= at < len(offsets) - 1 and 0 <= offsets[at] <= offsets[at + 1] <= len(text)):
            raise IndexError("offsets lie outside the values")
        prefetch(text.ctypes.data + offsets[at])
        size += offsets[at + 1] - offsets[at]
    joined, end = np.empty(size, np.uint8), 1
    for at in index:
        length = offsets[at + 1] - offsets[at]
        copy_bytes(joined.ctypes.data + end, text.ctypes.data + offsets[at], length)
        joined[end + length] = marks[1]
        end += length + 1
    joined[0], joined[-1] = marks[0], marks[2]
    return joined


@kernel
def put_runs(target: int, rows: int, source: int, starts: Any, lengths: Any, pitch: int) -> None:
    """The rows at `source`, of `pitch` bytes each, go to these runs of the `rows` at `target`.

    Args:
        target: [rows, pitch] bytes.
        source: [lengths.sum(), pitch] bytes.
        starts, lengths: [S].
    """
    for i in range(len(starts)):
        if starts[i] < 0 or lengths[i] < 0 or starts[i] + lengths[i] > rows:
            raise IndexError("offsets lie outside the values")
    for i in range(len(starts)):
        copy_bytes(target + starts[i] * pitch, source, lengths[i] * pitch)
        source += lengths[i] * pitch


def copy(tensors: Any, columns: Any, outs: Any, where: Any, ptrs: Any, device: Any) -> tuple[Any, int]:
    return map(torch.from_numpy, ptrs.copy()), _copy(tensors, columns, outs, where, ptrs)
