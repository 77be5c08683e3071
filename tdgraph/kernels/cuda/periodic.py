"""`periodic_graph` on CUDA, by all pairs. One program takes one target, and works out its system's lattice itself.

Its candidates are each source of the system with each of the few shifts that may bring it within reach. A first
launch counts the edges, and a second writes them. So with fixed shapes, the host never waits.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdgraph.kernels.cells import FARTHEST
from tdgraph.kernels.cuda.search import INF, UNFUSED, as_bits, between, from_bits

ALL_PAIRS = 4096  # the atoms of a system up to which a search among images costs more than it saves
HAS_FIXED_SHAPES = True
LANES = tl.constexpr(128)
FAR = tl.constexpr(FARTHEST)
BAD_PTR, BAD_POS, SINGULAR, TOO_MANY, OVERFLOW = map(tl.constexpr, range(5))  # the places of the flags


@triton.jit
def _vector(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    x, y = tl.load(address, mask, 0).to(tl.float64), tl.load(address + 1, mask, 0).to(tl.float64)
    return x, y, tl.load(address + 2, mask, 0).to(tl.float64)


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def _cross(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def _mix(weights: tl.tuple, a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tuple:
    return _dot(weights, (a[0], b[0], c[0])), _dot(weights, (a[1], b[1], c[1])), _dot(weights, (a[2], b[2], c[2]))


@triton.jit
def _axis(row: tl.tuple, is_periodic: tl.tensor, volume: tl.tensor, cell: tl.tuple, radius: tl.tensor) -> tl.tuple:
    """From a row of the Gram matrix's adjugate: the reciprocal vector, the reach in cells, and the shifts to try."""
    dual = _mix((row[0] / volume, row[1] / volume, row[2] / volume), cell[0], cell[1], cell[2])
    reach = tl.where(is_periodic, tl.sqrt(_dot(dual, dual)) * radius, 0)
    return dual, reach, tl.floor(2 * reach) + 1


@triton.jit
def _system_of(ptr: tl.tensor, B: tl.tensor, atom: tl.tensor) -> tl.tensor:
    low, high = tl.zeros((), tl.int64), B.to(tl.int64) - 1
    while low < high:
        middle = (low + high + 1) // 2
        is_before = tl.load(ptr + middle) <= atom
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle - 1)
    return low


@triton.jit
def _pad(block: tl.tensor, N: tl.tensor, ends: tl.tensor, outs: tl.tuple, size: tl.tensor, flags: tl.tensor) -> None:
    index, shifts, mask = outs
    total, slot = tl.load(ends + N - 1), block * LANES + tl.arange(0, LANES)
    is_spare = (slot >= total) & (slot < size)
    tl.store(flags + OVERFLOW, total, total > size)
    tl.store(mask + slot, slot < total, slot < size)
    tl.store(index + slot, slot * 0 + N - 1, is_spare)
    tl.store(index + size + slot, slot * 0 + N - 1, is_spare)
    for axis in tl.static_range(3):
        tl.store(shifts + 3 * slot + axis, slot * 0, is_spare)


@triton.jit
def _squares(system: tl.tuple, candidates: tl.tuple, done: tl.tensor) -> tl.tuple:
    """The next sources and shifts, and their squared distances, which are infinite for those that do not count."""
    pos, target, target_pos, cell, duals, reach, limit = system
    first, count, shifts_per_atom, along_v, along_w = candidates
    at = done + tl.arange(0, LANES)
    source, image = first + at // shifts_per_atom, (at % shifts_per_atom).to(tl.int32)
    other = _vector(pos + 3 * source, at < count)
    gap = other[0] - target_pos[0], other[1] - target_pos[1], other[2] - target_pos[2]
    shift = (
        tl.ceil(-_dot(gap, duals[0]) - reach[0]) + image // (along_v * along_w),
        tl.ceil(-_dot(gap, duals[1]) - reach[1]) + image // along_w % along_v,
        tl.ceil(-_dot(gap, duals[2]) - reach[2]) + image % along_w,
    )
    move = _mix(shift, cell[0], cell[1], cell[2])
    vector = gap[0] + move[0], gap[1] + move[1], gap[2] + move[2]
    squares = _dot(vector, vector)
    is_near = (at < count) & (squares < limit) & ((source != target) | (_dot(shift, shift) > 0))
    return source, shift, tl.where(is_near, squares, INF)


@triton.jit
def _count_within(system: tl.tuple, candidates: tl.tuple, bound: tl.tensor) -> tl.tuple:
    """How many edges have a square of at most `bound`, and the squares on either side of it."""
    found, done = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    below, above = tl.zeros((), tl.float64), tl.full((), INF, tl.float64)
    while done < candidates[1]:
        squares = _squares(system, candidates, done)[2]
        is_within = (squares <= bound) & (squares < INF)
        found += tl.sum(is_within.to(tl.int32), 0)
        below = tl.maximum(below, tl.max(tl.where(is_within, squares, 0), 0))
        above = tl.minimum(above, tl.min(tl.where(is_within, INF, squares), 0))
        done += LANES
    return found, below, above


@triton.jit
def _write(
    system: tl.tuple, candidates: tl.tuple, found: tl.tensor, outs: tl.tuple, size: tl.tensor, bounds: tl.tensor,
    ties: tl.tensor,
) -> None:  # fmt: skip
    target, done, tied = system[1], tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while done < candidates[1]:
        source, shift, squares = _squares(system, candidates, done)
        if bounds is None:
            is_near = squares < INF
        else:
            bound = tl.load(bounds + target)
            is_tie = (squares == bound).to(tl.int32)
            is_near = (squares < bound) | ((is_tie > 0) & (tied + tl.cumsum(is_tie, 0) <= tl.load(ties + target)))
            tied += tl.sum(is_tie, 0)
        slot = found + tl.cumsum(is_near.to(tl.int32), 0) - 1
        tl.store(outs[0] + slot, source, is_near & (slot < size))
        tl.store(outs[0] + size + slot, target + source * 0, is_near & (slot < size))
        for axis in tl.static_range(3):
            tl.store(outs[1] + 3 * slot + axis, shift[axis].to(tl.int64), is_near & (slot < size))
        found += tl.sum(is_near.to(tl.int32), 0)
        done += LANES


@triton.jit
def _edges(
    target: tl.tensor, given: tl.tuple, limits: tl.tuple, ends: tl.tensor, outs: tl.tuple, size: tl.tensor,
    flags: tl.tensor, FILL: tl.constexpr, cap: tl.tensor, bounds: tl.tensor, ties: tl.tensor,
) -> None:  # fmt: skip
    pos, cells, pbc, ptr, N, B = given
    cutoff, images, flat, slack = limits
    graph = _system_of(ptr, B, target)
    first, last = tl.load(ptr + graph), tl.load(ptr + graph + 1)
    in_order = (first >= 0) & (first <= target) & (target < last) & (last <= N)
    in_order &= (tl.load(ptr) == 0) & (tl.load(ptr + B) == N)
    target_pos = _vector(pos + 3 * target, True)
    p, q, r = tl.load(pbc + 3 * graph) != 0, tl.load(pbc + 3 * graph + 1) != 0, tl.load(pbc + 3 * graph + 2) != 0
    a, b, c = _vector(cells + 9 * graph, p), _vector(cells + 9 * graph + 3, q), _vector(cells + 9 * graph + 6, r)
    one = tl.where(p, _dot(a, a), 1), _dot(a, b), _dot(a, c)
    two = one[1], tl.where(q, _dot(b, b), 1), _dot(b, c)
    three = one[2], two[2], tl.where(r, _dot(c, c), 1)
    volume, radius = _dot(one, _cross(two, three)), cutoff + cutoff * slack
    u, reach_u, size_u = _axis(_cross(two, three), p, volume, (a, b, c), radius)
    v, reach_v, size_v = _axis(_cross(three, one), q, volume, (a, b, c), radius)
    w, reach_w, size_w = _axis(_cross(one, two), r, volume, (a, b, c), radius)
    is_solid, is_few = volume > flat * one[0] * two[1] * three[2], size_u * size_v * size_w <= images
    if not FILL:
        tl.store(flags + BAD_PTR, graph, in_order == 0)
        tl.store(
            flags + BAD_POS,
            graph,
            ((tl.abs(target_pos[0]) < FAR) & (tl.abs(target_pos[1]) < FAR) & (tl.abs(target_pos[2]) < FAR)) == 0,
        )
        tl.store(flags + SINGULAR, graph, is_solid == 0)
        tl.store(flags + TOO_MANY, graph, is_solid & (is_few == 0))
    is_fine = in_order & is_solid & is_few
    along_v, along_w = tl.where(is_fine, size_v, 1).to(tl.int32), tl.where(is_fine, size_w, 1).to(tl.int32)
    shifts_per_atom = tl.where(is_fine, size_u, 1).to(tl.int32) * along_v * along_w
    system = pos, target, target_pos, (a, b, c), (u, v, w), (reach_u, reach_v, reach_w), cutoff * cutoff
    candidates = first, tl.where(is_fine, (last - first) * shifts_per_atom, 0), shifts_per_atom, along_v, along_w
    if FILL:
        _write(system, candidates, tl.load(ends + target - 1, target > 0, 0), outs, size, bounds, ties)
    else:
        low = tl.zeros((), tl.float64)
        found, high, _ = _count_within(system, candidates, tl.full((), INF, tl.float64))
        if bounds is not None:
            nearer = tl.zeros((), tl.int64)  # than `low`
            while (found > cap) & (low < high):
                count, below, above = _count_within(system, candidates, between(low, high))
                is_enough = count >= cap
                low, high = tl.where(is_enough, low, above), tl.where(is_enough, below, high)
                found, nearer = tl.where(is_enough, count, found), tl.where(is_enough, nearer, count)
            tl.store(bounds + target, high)
            tl.store(ties + target, tl.where(found > cap, cap - nearer, found))
            found = tl.minimum(found, cap)
        tl.store(ends + target, found)


@triton.jit(do_not_specialize=["N", "B", "cutoff", "images", "flat", "slack", "size", "cap"])
def periodic_kernel(
    pos: tl.tensor, cells: tl.tensor, pbc: tl.tensor, ptr: tl.tensor, N: tl.tensor, B: tl.tensor,
    cutoff: tl.tensor, images: tl.tensor, flat: tl.tensor, slack: tl.tensor, flags: tl.tensor, ends: tl.tensor,
    index: tl.tensor, shifts: tl.tensor, mask: tl.tensor, size: tl.tensor, FILL: tl.constexpr,
    PADDED: tl.constexpr = False, cap: tl.tensor = 0, bounds: tl.tensor = None, ties: tl.tensor = None,
) -> None:  # fmt: skip
    """The programs after the N-th fill the spare edges. With PADDED, the atoms past the last offset have no edges.

    With `bounds` and `ties` [N], a target keeps its `cap` nearest. The first launch leaves there the square of the
    farthest, and how many may be just that far.

    Args:
        pos: [N, 3].
        cells: [B, 3, 3].
        pbc: bool [B, 3].
        ptr: int64 [B + 1].
        cutoff, images, flat, slack: the bits of a float64: the cutoff, and MAX_IMAGES, FLAT and SLACK of
            ops/periodic.py.
        flags: int64 [5], which gets the graph of each kind of fault, or the number of edges for OVERFLOW.
        ends: int64 [N]. It gets each target's number of edges; with FILL, it holds their running sum.
        index, shifts, mask: int64 [2, size], int64 [size, 3] and bool [size], to fill with FILL.
        bounds, ties: float64 [N] and int64 [N], or None.
    """
    program, outs = tl.program_id(0).to(tl.int64), (index, shifts, mask)
    atoms = tl.minimum(tl.load(ptr + B), N) if PADDED else N
    if program < atoms:
        limits = from_bits(cutoff), from_bits(images), from_bits(flat), from_bits(slack)
        _edges(program, (pos, cells, pbc, ptr, atoms, B), limits, ends, outs, size, flags, FILL, cap, bounds, ties)
    elif FILL:
        if program >= N:
            _pad(program - N, N, ends, outs, size, flags)
    else:
        tl.store(ends + program, 0)


def search(
    pos: Tensor, cell: Tensor, pbc: Tensor, ptr: Tensor, limits: tuple[float, ...], cap: int | None,
    size: int | None, flags: Tensor, is_padded: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The edges, their shifts and their mask, of the length `size` if that is given; and each atom's last edge + 1."""
    ends, pbc = ptr.new_empty(len(pos)), pbc.contiguous()
    shared = pos.contiguous(), cell.contiguous(), pbc, ptr, len(pos), len(cell), *map(as_bits, limits), flags
    capping = () if cap is None else (cap, pos.new_empty(len(pos), dtype=torch.float64), torch.empty_like(ends))
    with torch.cuda.device_of(pos):
        periodic_kernel[(len(pos),)](*shared, ends, ends, ends, pbc, 0, False, is_padded, *capping, **UNFUSED)
        ends = ends.cumsum(0)
        size = int(ends[-1]) if size is None else size
        outs = ptr.new_empty(2, size), ptr.new_empty(size, 3), pbc.new_empty(size)
        programs = len(pos) + size // LANES.value + 1
        periodic_kernel[(programs,)](*shared, ends, *outs, size, True, is_padded, *capping, **UNFUSED)
    return *outs, ends
