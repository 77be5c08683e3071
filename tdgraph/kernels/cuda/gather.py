"""The gather of ../gather.py on a GPU: one small upload and one launch for all columns, and the host never waits.

A *job* is one lane of a column, or the numbering of one set. The grid is segments x jobs x shares; the shares
of a segment take its blocks in turn, so that one large graph does not set the time. Jobs that do not fit one
grid take further launches. Indices are not checked here, since nobody could read the result without waiting.
"""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels import gather

CHECKS_INDICES = False
BLOCK = 512
MAX_SHARES = 64
MAX_AXIS = 65_535  # of a CUDA grid, after the first
MAX_PROGRAMS = 2**31 - 1  # Triton's launcher counts them in an int32
COLUMN, OUT, SET, LANE, ITEMS, PIECES, SIZE, OUT_SIZE, TARGET, MARKERS = map(tl.constexpr, range(10))  # a job
JOB = tl.constexpr(10)
ADDRESS, LANE_STRIDE, ROW_STRIDE, ITEM_STRIDE, ROWS = map(tl.constexpr, range(5))


@triton.jit
def _load(address: tl.tensor, mask: tl.tensor, size: tl.tensor) -> tl.tensor:
    if size == 8:
        value = tl.load(address.to(tl.pointer_type(tl.int64)), mask, 0)
    elif size == 4:
        value = tl.load(address.to(tl.pointer_type(tl.int32)), mask, 0).to(tl.int64)
    elif size == 2:
        value = tl.load(address.to(tl.pointer_type(tl.int16)), mask, 0).to(tl.int64)
    else:
        value = tl.load(address.to(tl.pointer_type(tl.int8)), mask, 0).to(tl.int64)
    return value


@triton.jit
def _store(address: tl.tensor, value: tl.tensor, mask: tl.tensor, size: tl.tensor) -> None:
    if size == 8:
        tl.store(address.to(tl.pointer_type(tl.int64)), value, mask)
    elif size == 4:
        tl.store(address.to(tl.pointer_type(tl.int32)), value.to(tl.int32), mask)
    elif size == 2:
        tl.store(address.to(tl.pointer_type(tl.int16)), value.to(tl.int16), mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.int8)), value.to(tl.int8), mask)


@triton.jit(do_not_specialize=["where_at", "jobs_at", "tensors_at", "sets", "columns", "real"])
def gather_kernel(
    table: tl.tensor, where_at: tl.tensor, jobs_at: tl.tensor, tensors_at: tl.tensor,
    sets: tl.tensor, columns: tl.tensor, real: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one job of one of S segments.

    Args:
        table: int64, end to end: ptrs [sets, S + 1], where [sets + 1, real], the jobs [jobs, JOB] and the tensors
            [parts, columns, 5]. Addresses in it lead to the sources and the results.
        where_at, jobs_at, tensors_at: the offsets of the last three in `table`.
        real: segments from this one on are padding.
        BLOCK: the items copied at once.
    """
    segment, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    job = table + jobs_at + tl.program_id(1) * JOB
    column, ragged, target = tl.load(job + COLUMN), tl.load(job + SET), tl.load(job + TARGET)
    items, pieces, size = tl.load(job + ITEMS), tl.load(job + PIECES), tl.load(job + SIZE)
    out_size, markers = tl.load(job + OUT_SIZE), tl.load(job + MARKERS) != 0
    ptr = table + ragged * (count + 1) + segment
    first = tl.load(ptr)
    rows = tl.load(ptr + 1) - first

    reads = (segment < real) & (column >= 0)
    start = tl.load(table + where_at + ragged * real + segment, reads, 0)
    part = tl.load(table + where_at + sets * real + segment, reads, 0)
    tensor = table + tensors_at + (part * columns + column) * 5
    row_stride, item_stride = tl.load(tensor + ROW_STRIDE, reads, 0), tl.load(tensor + ITEM_STRIDE, reads, 0)
    source = tl.load(tensor + ADDRESS, reads, 0) + start * row_stride
    source += tl.load(job + LANE) * tl.load(tensor + LANE_STRIDE, reads, 0)
    reads = reads & (start >= 0) & (start + rows <= tl.load(tensor + ROWS, reads, 0))
    shift = tl.load(table + target * (count + 1) + segment, reads & (target >= 0), 0)
    shift = tl.where(column < 0, segment, shift)

    width = items * pieces
    out = tl.load(job + OUT) + first * width * out_size
    packed = (item_stride == pieces * size) & (row_stride == width * size)
    done = tl.program_id(2).to(tl.int64) * BLOCK
    while done < rows * width:
        at = done + tl.arange(0, BLOCK)
        inside = at < rows * width
        if packed:
            offset = at * size
        else:
            offset = at // width * row_stride + at % width // pieces * item_stride + at % pieces * size
        value = _load(source + offset, at < tl.where(reads, rows * width, 0), size)
        _store(out + at * out_size, tl.where(markers & (value < 0), value, value + shift), inside, out_size)
        done += tl.num_programs(2).to(tl.int64) * BLOCK


def _jobs(columns: np.ndarray, outs: np.ndarray, totals: list[int]) -> np.ndarray:
    addresses, jobs = outs.tolist(), []
    for at, column in enumerate(columns.tolist()):
        ragged, items, size = column[gather.SET], column[gather.ITEMS], column[gather.ITEM_SIZE]
        out_size, pieces = addresses[len(columns) + at], max(size // 8, 1)  # a complex128 is two pieces
        for lane in range(column[gather.LANES]):
            out = addresses[at] + lane * totals[ragged] * items * out_size
            target = column[min(gather.TARGETS + lane, len(column) - 1)]
            sizes = size // pieces, out_size // pieces
            jobs.append((at, out, ragged, lane, items, pieces, *sizes, target, column[gather.MARKERS]))
    for ragged, out in enumerate(addresses[2 * len(columns) :]):
        if out:
            jobs.append((-1, out, ragged, 0, 1, 1, 8, 8, -1, 0))
    return np.array(jobs, np.int64).reshape(-1, JOB.value)


def copy(
    tensors: np.ndarray,
    columns: np.ndarray,
    outs: np.ndarray,
    where: np.ndarray,
    ptrs: np.ndarray,
    device: torch.device,
) -> tuple[list[Tensor], int]:
    jobs = _jobs(columns, outs, ptrs[:, -1].tolist())
    parts = [array.reshape(-1) for array in (ptrs, where, jobs, tensors)]
    ends = np.cumsum([len(part) for part in parts]).tolist()
    host = torch.empty(ends[-1], dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    np.concatenate(parts, out=host.numpy())
    table = host.to(device, non_blocking=True)
    if len(jobs) and ptrs.shape[1] > 1:
        longest = (np.diff(ptrs).max(1)[jobs[:, SET.value]] * jobs[:, ITEMS.value]).max()
        segments, shares = ptrs.shape[1] - 1, int(np.clip(longest // (8 * BLOCK), 1, MAX_SHARES))
        step = min(MAX_AXIS, MAX_PROGRAMS // (segments * shares))
        with torch.cuda.device_of(table):
            for first in range(0, len(jobs), step):
                grid, jobs_at = (segments, min(step, len(jobs) - first), shares), ends[1] + first * JOB.value
                gather_kernel[grid](table, ends[0], jobs_at, ends[2], len(ptrs), len(columns), where.shape[1], BLOCK)
    # Through `data`, so that each has a version counter of its own.
    return [row.data for row in table[: ends[0]].view(ptrs.shape)], 0
