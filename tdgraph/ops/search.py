"""The one search behind radius and nearest-neighbour graphs."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.kernels.cells import FARTHEST, Candidates, candidates
from tdgraph.ops.errors import BadGraph
from tdgraph.ops.recorded import as_operator, buffer, check_covered, device_kernel, fill, real_rows, size_and_fault

PAIRS = 1 << 22  # the coordinates of candidates that the formula holds at once


def as_points(x: Tensor, name: str, ptr: Tensor) -> Tensor:
    """[N, D] in float64, in which every back end compares distances. `ptr` is there to name a bad graph."""
    points = x.detach().reshape(len(x), x.shape[1:].numel()).to(torch.float64).contiguous()
    if (
        not points.view(-1).dot(points.view(-1)) < FARTHEST**2
        and not (is_near := (points.abs() < FARTHEST).all(1)).all()
    ):
        row = int((~is_near).nonzero()[0])
        graph = int(torch.searchsorted(ptr, row, right=True)) - 1
        fault = f"is beyond {FARTHEST:g}" if points[row].isfinite().all() else "is not finite"
        raise BadGraph(f"{name!r} of {{graph}} {fault} at node {row - int(ptr[graph])}", graph)
    return points


def search(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor,
    ptr_y: Tensor,
    cutoff: float,
    cap: int,
    skip_self: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, bool]:
    """For each target in `y`, its `cap` nearest sources in `x` that are of its graph and nearer than `cutoff`.

    Args:
        x: from `as_points`, and likewise `y`. With `skip_self` they are the same, and no point finds itself.
        ptr_x: int64 [B + 1], from 0 to all the rows, and likewise `ptr_y`.
        out: [2, capacity], whose start a kernel may use for the result.

    Returns:
        [2, E]: sources and targets, by target and then by source; and whether the cap left any out.
    """
    if not (len(x) and len(y)):
        return ptr_x.new_empty(2, 0), False
    cap = min(cap, len(x))
    kernel = kernels.eager_kernel("search", x)
    if kernel and (result := kernel.search(x, y, ptr_x, ptr_y, float(cutoff), cap, skip_self, out)) is not None:
        return result
    near = candidates(x, y, ptr_x, ptr_y, cutoff)
    chunk = (near.stops - near.starts).sum(1).cumsum(0) // max(PAIRS // x.shape[1], 1)
    cuts = [0, *(int(last) + 1 for last in chunk.diff().nonzero()), len(y)]
    parts = [_among(x, y, near, slice(*bounds), cutoff, cap, skip_self) for bounds in itertools.pairwise(cuts)]
    return torch.cat([index for index, _ in parts], 1), any(is_capped for _, is_capped in parts)


def _among(
    x: Tensor, y: Tensor, near: Candidates, targets: slice, cutoff: float, cap: int, skip_self: bool
) -> tuple[Tensor, bool]:
    run, place = expand_runs(near.starts[targets].flatten(), near.stops[targets].flatten())
    source, target = near.names[place], run // near.starts.shape[1] + targets.start
    squares = squared_lengths(x[source] - y[target])
    kept = ((squares < cutoff * cutoff) & ((source != target) | (not skip_self))).nonzero()[:, 0]
    kept = kept[(target[kept] * len(x) + source[kept]).argsort()]
    nearest = nearest_edges(target[kept], squares[kept], cap)
    kept = kept if nearest is None else kept[nearest]
    return torch.stack([source[kept], target[kept]]), nearest is not None


def squared_lengths(vectors: Tensor) -> Tensor:
    """[n, D] -> [n]. Up to three axes are added in turn, as the kernels add them, so that ties are the same."""
    squares = vectors.square()
    return functools.reduce(torch.add, squares.unbind(1)) if vectors.shape[1] <= 3 else squares.sum(1)


def nearest_edges(target: Tensor, squares: Tensor, cap: int) -> Tensor | None:
    """The places of the `cap` shortest edges of each sorted `target`, or None for all. A tie goes to the first."""
    is_spare = torch.arange(len(target), device=target.device) - torch.searchsorted(target, target) >= cap
    if not is_spare.any():
        return None
    nearest = squares.argsort(stable=True)
    return nearest[target[nearest].argsort(stable=True)][~is_spare].sort()[0]


def expand_runs(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """For each number in the runs `start:stop`: its run, and itself."""
    run = torch.repeat_interleave(stops - starts)
    return run, torch.arange(len(run), device=run.device) + (stops - (stops - starts).cumsum(0))[run]


@as_operator("search")
def recorded_search(
    x: Tensor, y: Tensor | None, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool
) -> Tensor:
    """The edges of `search`, for points [N, D] of any type. A `y` of None stands for `x`."""
    check_covered(ptr_x, len(x))
    check_covered(ptr_y, len(x if y is None else y))
    return _search_real_rows(x, y, ptr_x, ptr_y, cutoff, cap, skip_self, None)


def _search_real_rows(
    x: Tensor, y: Tensor | None, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    sources = targets = as_points(x[: real_rows(ptr_x, len(x))], "x", ptr_x)
    if y is not None or ptr_y is not ptr_x:
        rows = x if y is None else y
        targets = as_points(rows[: real_rows(ptr_y, len(rows))], "y", ptr_y)
    return search(sources, targets, ptr_x, ptr_y, cutoff, cap, skip_self, out)[0]


def padded_points(x: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a device: the points in float64, offsets that lie within them, and whether either is at fault."""
    points, safe = x.double().contiguous(), ptr.clamp(0, len(x))
    is_far = ~(points.abs() < FARTHEST).all(1) & (torch.arange(len(x), device=x.device) < safe[-1])
    return points, safe, torch.cat([is_far, safe[:1] > 0, safe != ptr, safe[1:] < safe[:-1]]).any()


@as_operator("padded_search", lambda x, *rest: (buffer(x, 2, rest[-1]), *size_and_fault(x, 0)))
def padded_search(
    x: Tensor, y: Tensor | None, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows past the last offsets are padding."""
    if kernel := device_kernel("search", x):
        sources = padded_points(x, ptr_x)
        targets = sources if y is None and ptr_y is ptr_x else padded_points(x if y is None else y, ptr_y)
        given = sources[0], targets[0], sources[1], targets[1]
        index, count = kernel.padded_search(*given, cutoff, min(cap, len(x)), skip_self, capacity)
        return index, count, (sources[2] | targets[2]).long()
    out = buffer(x, 2, capacity)
    try:
        index = _search_real_rows(x, y, ptr_x, ptr_y, cutoff, cap, skip_self, out)
    except ValueError:
        return out.zero_(), *size_and_fault(x, None)
    fill(out, index, 1)
    return out, *size_and_fault(x, index.shape[1])
