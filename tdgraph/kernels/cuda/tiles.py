"""How the segment kernels divide their work, and read it.

The work is divided by rows. The input is cut into tiles of TILE rows. A segment's *head* runs from its first
row to the first tile border that is at least TILE rows on, and each tile after that holds one *tail* piece of
it. No piece has 2 * TILE rows or more, and short segments are never cut. A program takes G pieces, as blocks
of [G, R rows, C lanes]. Heads write to the output and tails to a scratch buffer, and a second launch merges
them in a fixed order. There are no atomics, and the grid depends on shapes alone, so the host never waits.

Rows of fewer than four columns are read PACK at a time, as one aligned row of PACK * F lanes. For wider rows,
the width F is `units * UNIT`, and only UNIT is compiled in: it says how rows are aligned, which wide loads need.
Triton makes a constant of an argument that is 1, so a narrow row, which is one unit, has a constant width.

Every offset is clamped to the input before it is used. No mask is made of a scalar comparison and a block,
since Triton 3.9's interpreter gives that an integer type. Triton reads a kernel's annotations too, and refuses
`typing.Any` on Python 3.10, so they name Triton's own types.
"""

from __future__ import annotations

import functools
import math

import triton
import triton.language as tl

TILE = tl.constexpr(256)
MAX_AXIS = 65_535  # of a CUDA grid, after the first
INF = tl.constexpr(math.inf)


@triton.jit
def segment_bounds(ptr: tl.tensor, segment: tl.tensor, B: tl.tensor, N: tl.tensor) -> tl.tuple:
    """A segment's first row, the end of its head and its end. Segments -1 and B are the rows outside."""
    first = tl.load(ptr + segment, (segment >= 0) & (segment <= B), 0).to(tl.int64)
    last = tl.load(ptr + segment + 1, segment < B, 0).to(tl.int64)
    first = tl.minimum(tl.maximum(first, 0), N)
    last = tl.where(segment == B, N, tl.minimum(tl.maximum(last, first), N))
    return first, tl.minimum(last, (first + 2 * TILE - 1) // TILE * TILE), last


@triton.jit
def program_pieces(ptr: tl.tensor, B: tl.tensor, N: tl.tensor, tiles: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """This program's G pieces. The programs for tails come first, so that long work starts early."""
    program = tl.program_id(0).to(tl.int64)
    tile_programs = (tiles + G - 1) // G
    is_tail = program < tile_programs
    tile = program * G + tl.arange(0, G)
    segment = tile - tile_programs * G - 1
    if is_tail:  # bisect for the segment that holds the tile's first row
        segment = tl.full((G,), -1, tl.int64)
        step = tl.full((), 1, tl.int64)
        while step * 2 <= B + 1:
            step *= 2
        while step > 0:
            probe = segment + step
            offset = tl.load(ptr + probe, probe <= B, 0)
            segment = tl.where((probe <= B) & (offset <= tile * TILE), probe, segment)
            step //= 2
    first, head_end, last = segment_bounds(ptr, segment, B, N)
    start = tl.where(is_tail, tile * TILE, first)
    tail_end = tl.where(start >= head_end, tl.maximum(tl.minimum(last, start + TILE), start), start)
    stop = tl.where(is_tail, tail_end, head_end)
    return is_tail, tile, segment, start, stop, first, head_end, last


@triton.jit
def program_lanes(PACK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """This program's C lanes. The blocks of a row are numbered through the grid's second and third axes."""
    lane = tl.arange(0, C)
    if PACK == 1:  # a packed row is one block
        lane = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * C + lane
    return lane


@triton.jit
def next_block(
    start: tl.tensor,
    stop: tl.tensor,
    done: tl.tensor,
    lane: tl.tensor,
    F: tl.tensor,
    PACK: tl.constexpr,
    R: tl.constexpr,
) -> tl.tuple:
    """Offsets of the next block, which of them are in the pieces, and the same rounded out to packed rows."""
    row = ((start // PACK + done)[:, None] + tl.arange(0, R)[None, :])[:, :, None]
    lanes = lane[None, None, :]
    near = (row * PACK < stop[:, None, None]) & (lanes < F * PACK)
    inside = near
    if PACK > 1:
        input_row = row * PACK + lanes // F
        inside = near & (input_row >= start[:, None, None]) & (input_row < stop[:, None, None])
    return row * (F * PACK) + lanes, inside, near


@triton.jit
def read_block(
    x: tl.tensor, offsets: tl.tensor, inside: tl.tensor, near: tl.tensor, ragged: tl.tensor, PACK: tl.constexpr
) -> tl.tensor:
    """A wide load, unless the input may end within one of these packed rows."""
    block = tl.load(x + offsets, near.to(tl.int32) > ragged.to(tl.int32), 0)
    if PACK > 1 and ragged:
        block = tl.load(x + offsets, inside, 0)
    return block


@triton.jit
def column_sums(block: tl.tensor, lane: tl.tensor, F: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """[G, R, C] -> [G, C]: each lane gets the sum of its column."""
    total = tl.sum(block, 1)
    if PACK > 1:
        same = lane[None, :, None] % F == lane[None, None, :] % F
        total = tl.sum(tl.where(same, total[:, :, None], 0), 1)
    return total


@triton.jit
def column_maxima(block: tl.tensor, lane: tl.tensor, F: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """As `column_sums`, for the maximum. `tl.max` skips NaN, so those are summed beside it."""
    top = tl.max(tl.where(block == block, block, -INF), 1)
    if PACK > 1:
        same = lane[None, :, None] % F == lane[None, None, :] % F
        top = tl.max(tl.where(same, top[:, :, None], -INF), 1)
    return top + column_sums(tl.where(block == block, 0, block), lane, F, PACK)


def _units(width: int, itemsize: int) -> dict[str, int]:
    unit = width if width < 4 else math.gcd(width, 16 // itemsize)
    if width >= 2**31:  # `units * UNIT` has the type of `units`, and this makes that int64
        unit = 1
    return {"units": width // unit, "UNIT": unit}


@functools.cache
def block_shape(width: int, itemsize: int) -> dict[str, int]:
    """A block of 16 bytes a thread for 4 warps, about as tall as a small graph."""
    vector = 16 // itemsize
    pack = vector // math.gcd(width, vector) if width < 4 else 1
    lanes = min(triton.next_power_of_2(width * pack), 16 * vector)
    elements = min(256 * vector, 1024)
    rows = min(max(32 // pack, 1), elements // lanes)
    return {**_units(width, itemsize), "PACK": pack, "G": elements // (rows * lanes), "R": rows, "C": lanes}


@functools.cache
def merge_shape(width: int, itemsize: int) -> dict[str, int]:
    """Tall and narrow, so that many programs share one long segment."""
    lanes = min(triton.next_power_of_2(width), 16)
    return {**_units(width, itemsize), "R": min(1024 // lanes, 256), "C": lanes}


def across(width: int, lanes: int) -> tuple[int, int]:
    """The grid's second and third axes, for `program_lanes`. Blocks beyond the row's end are masked."""
    blocks = -(-width // lanes)
    layers = -(-blocks // MAX_AXIS)
    return -(-blocks // layers), layers


def grid_of(segments: int, tiles: int, width: int, shape: dict[str, int]) -> tuple[int, int, int]:
    group = shape["G"]
    return -(-tiles // group) + -(-(segments + 2) // group), *across(width, shape["C"])
