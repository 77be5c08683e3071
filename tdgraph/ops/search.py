"""The one search behind radius and nearest-neighbour graphs."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from tdgraph import kernels
from tdgraph.kernels.cells import Candidates, candidates
from tdgraph.ops.errors import BadGraph

PAIRS = 1 << 22  # the coordinates of candidates that the formula holds at once

_FAR = 1e150  # from where a squared distance could overflow


def as_points(x: Tensor, name: str, ptr: Tensor) -> Tensor:
    """[N, D] in float64, in which every back end compares distances. `ptr` is there to name a bad graph."""
    points = x.detach().reshape(len(x), x.shape[1:].numel()).to(torch.float64).contiguous()
    if not points.view(-1).dot(points.view(-1)) < _FAR**2 and not (is_near := (points.abs() < _FAR).all(1)).all():
        row = int((~is_near).nonzero()[0])
        graph = int(torch.searchsorted(ptr, row, right=True)) - 1
        fault = f"is beyond {_FAR:g}" if points[row].isfinite().all() else "is not finite"
        raise BadGraph(f"{name!r} of {{graph}} {fault} at node {row - int(ptr[graph])}", graph)
    return points


def search(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, cutoff: float, cap: int, skip_self: bool
) -> tuple[Tensor, bool]:
    """For each target in `y`, its `cap` nearest sources in `x` that are of its graph and nearer than `cutoff`.

    Args:
        x: from `as_points`, and likewise `y`. With `skip_self` they are the same, and no point finds itself.
        ptr_x: int64 [B + 1], from 0 to all the rows, and likewise `ptr_y`.

    Returns:
        [2, E]: sources and targets, by target and then by source; and whether the cap left any out.
    """
    if not (len(x) and len(y)):
        return ptr_x.new_empty(2, 0), False
    cap = min(cap, len(x))
    kernel = kernels.eager_kernel("search", x)
    if kernel and (result := kernel.search(x, y, ptr_x, ptr_y, float(cutoff), cap, skip_self)) is not None:
        return result
    near = candidates(x, y, ptr_x, ptr_y, cutoff)
    chunk = (near.stops - near.starts).sum(1).cumsum(0) // max(PAIRS // x.shape[1], 1)
    cuts = [0, *(int(each) + 1 for each in chunk.diff().nonzero()), len(y)]
    parts = [_among(x, y, near, slice(*each), cutoff, cap, skip_self) for each in itertools.pairwise(cuts)]
    return torch.cat([index for index, _ in parts], 1), any(is_capped for _, is_capped in parts)


def _among(
    x: Tensor, y: Tensor, near: Candidates, targets: slice, cutoff: float, cap: int, skip_self: bool
) -> tuple[Tensor, bool]:
    run, place = expand_runs(near.starts[targets].flatten(), near.stops[targets].flatten())
    source, target = near.names[place], run // near.starts.shape[1] + targets.start
    squares = (x[source] - y[target]).square().sum(1)
    kept = ((squares < cutoff * cutoff) & ((source != target) | (not skip_self))).nonzero()[:, 0]
    kept = kept[(target[kept] * len(x) + source[kept]).argsort()]
    source, target, squares = source[kept], target[kept], squares[kept]
    is_spare = torch.arange(len(target), device=x.device) - torch.searchsorted(target, target) >= cap
    if not is_spare.any():
        return torch.stack([source, target]), False
    nearest = squares.argsort(stable=True)
    kept = nearest[target[nearest].argsort(stable=True)][~is_spare].sort()[0]
    return torch.stack([source[kept], target[kept]]), True


def expand_runs(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """For each number in the runs `start:stop`: its run, and itself."""
    run = torch.repeat_interleave(stops - starts)
    return run, torch.arange(len(run), device=run.device) + (stops - (stops - starts).cumsum(0))[run]
