"""Neighbour search within each graph of a batch, with the signatures of `torch_geometric.nn`.

`batch` must be sorted. Edges are ordered by target, then by source. Distances are compared in float64, and a tie goes
to the lower index.
"""

from __future__ import annotations

import math
import operator
import warnings

import torch
from torch import Tensor

from tdgraph.internals.dispatch import ASSERT
from tdgraph.kernels.cells import FARTHEST
from tdgraph.ops.fps import farthest_points, recorded_farthest_points
from tdgraph.ops.grouping import batch_to_ptr
from tdgraph.ops.periodic import edge_vectors, periodic_graph
from tdgraph.ops.recorded import is_recorded
from tdgraph.ops.search import as_points, recorded_search, search
from tdgraph.ops.triplets import triplets

__all__ = ["edge_vectors", "fps", "knn", "knn_graph", "periodic_graph", "radius", "radius_graph", "triplets"]


def _offsets(x: Tensor, batch: Tensor | None, name: str, size: int | None) -> Tensor:
    if not isinstance(x, Tensor) or not x.dim() or x.is_complex() or not x.shape[1:].numel():
        raise TypeError("The points must be a real tensor of the shape [points, dimensions]")
    if batch is None:
        return torch.arange(2, device=x.device) * len(x)
    if not isinstance(batch, Tensor):
        raise TypeError(f"{name!r} must be a tensor, not a {type(batch).__name__}")
    if batch.shape != (len(x),) or batch.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"{name!r} must be {len(x)} integers, one for each point, not {batch.dtype} {list(batch.shape)}"
        )
    return batch_to_ptr(batch.to(x.device), name, size)


def _directions(points: Tensor, has_zeros: bool) -> Tensor:
    """Unit vectors, whose distances have the order of their angles. A zero gets an axis of its own."""
    lengths = torch.linalg.vector_norm(points, dim=1, keepdim=True)
    units = points / lengths.masked_fill(lengths == 0, 1)
    return torch.cat([units, (lengths == 0).to(units.dtype)], 1) if has_zeros else units


@torch.compiler.disable
def search_segments(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor,
    ptr_y: Tensor,
    r: float | None,
    cap: int,
    loop: bool = True,
    cosine: bool = False,
    name: str = "x",
) -> Tensor:
    """[2, E]: rows of `x`, and the rows of `y` that find them. Without `r`, they find their `cap` nearest.

    The offsets run from 0 to all the rows. Without `loop`, `x` is `y`. Messages call `x` by `name`.
    """
    if r is not None and not r >= 0:
        raise ValueError(f"r must not be negative, and is {r}")
    if operator.index(cap) < 0:
        raise ValueError(f"{'k' if r is None else 'max_num_neighbors'} must not be negative, and is {cap}")
    if x.shape[1:].numel() != y.shape[1:].numel() or x.device != y.device:
        raise ValueError(f"x is {list(x.shape)} on {x.device}, which does not fit y, {list(y.shape)} on {y.device}")
    if len(ptr_x) != len(ptr_y):
        count = max(len(ptr_x), len(ptr_y))
        ptr_x, ptr_y = (torch.cat([ptr, ptr[-1:].expand(count - len(ptr))]) for ptr in (ptr_x, ptr_y))
    if is_recorded(x):
        return _record_search(x, y, ptr_x, ptr_y, r, operator.index(cap), not loop, cosine)
    points = [as_points(x, name, ptr_x), *([] if x is y else [as_points(y, "y", ptr_y)])]
    if cosine:
        has_zeros = not all(rows.any(1).all() for rows in points)
        points = [_directions(rows, has_zeros) for rows in points]
    index, is_capped = search(
        points[0], points[-1], ptr_x, ptr_y, math.inf if r is None else float(r), int(cap), not loop
    )
    if is_capped and r is not None:
        warnings.warn(
            f"Some points have more than max_num_neighbors={cap} within the radius, so only their nearest are kept",
            stacklevel=4,
        )
    return index


def _as_rows(x: Tensor) -> Tensor:
    return x.detach().reshape(len(x), x.shape[1:].numel())


def _record_search(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, r: float | None, cap: int, skip_self: bool, cosine: bool
) -> Tensor:
    points = [_as_rows(x), None if x is y else _as_rows(y)]
    for at, rows in enumerate(points):
        if cosine and rows is not None:
            ASSERT((rows.double().abs() < FARTHEST).all())
            points[at] = _directions(rows.double(), True)
    cutoff = math.inf if r is None else math.fabs(r)  # unlike `float`, it gives a constant
    return recorded_search(*points, ptr_x, ptr_y, cutoff, cap, skip_self)


def _pair_of_offsets(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, size: int | None
) -> list[Tensor]:
    offsets = [_offsets(x, batch_x, "batch_x", size), _offsets(y, batch_y, "batch_y", size)]
    if (batch_x is None) != (batch_y is None) and max(map(len, offsets)) > 2:
        raise ValueError("There are several graphs, so give both batch_x and batch_y")
    return offsets


def along_flow(index: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow is {flow!r}; it must be 'source_to_target' or 'target_to_source'")
    return index if flow == "source_to_target" else torch.stack([index[1], index[0]])


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An edge to each point from those of its graph that are nearer than `r`.

    Args:
        x: [N, D].
        r: the radius.
        batch: [N], the graph of each point, sorted. None stands for one graph.
        loop: whether a point is its own neighbour.
        max_num_neighbors: of more neighbours than this, the nearest are kept, with a warning.
        flow: "source_to_target" puts the neighbours in row 0, and "target_to_source" in row 1.
        num_workers: has no effect.
        batch_size: the number of graphs, `batch.max() + 1` by default.

    Returns:
        `edge_index` [2, E].

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import radius_graph
        >>> radius_graph(torch.tensor([[0.0], [1.0], [3.0]]), 1.5).tolist()
        [[1, 0], [0, 1]]
    """
    ptr = _offsets(x, batch, "batch", batch_size)
    return along_flow(search_segments(x, x, ptr, ptr, r, max_num_neighbors, loop), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each row of `y`, the rows of `x` in its graph that are nearer than `r`.

    Args:
        x: [N, D], the points to search among.
        y: [M, D], the points to search for.
        r: the radius.
        batch_x: [N], the graph of each row of `x`, sorted. None stands for one graph.
        batch_y: [M], the same for `y`.
        max_num_neighbors: of more neighbours than this, the nearest are kept, with a warning.
        num_workers: has no effect.
        batch_size: the number of graphs, by default as many as `batch_x` and `batch_y` hold.

    Returns:
        [2, E]: rows of `y`, and their neighbours in `x`.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import radius
        >>> radius(torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([[2.0]]), 1.5).tolist()
        [[0, 0], [1, 2]]
    """
    ptr_x, ptr_y = _pair_of_offsets(x, y, batch_x, batch_y, batch_size)
    return along_flow(search_segments(x, y, ptr_x, ptr_y, r, max_num_neighbors), "target_to_source")


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An edge to each point from the `k` nearest of its graph, or from all if there are fewer.

    Args:
        x: [N, D].
        k: the number of neighbours.
        batch: [N], the graph of each point, sorted. None stands for one graph.
        loop: whether a point is its own neighbour.
        flow: "source_to_target" puts the neighbours in row 0, and "target_to_source" in row 1.
        cosine: whether to compare angles in place of distances.
        num_workers: has no effect.
        batch_size: the number of graphs, `batch.max() + 1` by default.

    Returns:
        `edge_index` [2, E].

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import knn_graph
        >>> knn_graph(torch.tensor([[0.0], [1.0], [3.0]]), k=1).tolist()
        [[1, 0, 1], [0, 1, 2]]
    """
    ptr = _offsets(x, batch, "batch", batch_size)
    return along_flow(search_segments(x, x, ptr, ptr, None, k, loop, cosine), flow)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each row of `y`, the `k` nearest rows of `x` in its graph.

    Args:
        x: [N, D], the points to search among.
        y: [M, D], the points to search for.
        k: the number of neighbours.
        batch_x: [N], the graph of each row of `x`, sorted. None stands for one graph.
        batch_y: [M], the same for `y`.
        cosine: whether to compare angles in place of distances.
        num_workers: has no effect.
        batch_size: the number of graphs, by default as many as `batch_x` and `batch_y` hold.

    Returns:
        [2, E]: rows of `y`, and their neighbours in `x`.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import knn
        >>> knn(torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([[2.5]]), k=1).tolist()
        [[0], [2]]
    """
    ptr_x, ptr_y = _pair_of_offsets(x, y, batch_x, batch_y, batch_size)
    return along_flow(search_segments(x, y, ptr_x, ptr_y, None, k, cosine=cosine), "target_to_source")


def fps(
    x: Tensor,
    batch: Tensor | None = None,
    ratio: float = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
) -> Tensor:
    """Farthest point sampling within each graph.

    Args:
        x: [N, D].
        batch: [N], the graph of each point, sorted. None stands for one graph.
        ratio: a graph of n points gives `ceil(ratio * n)` different ones.
        random_start: whether each graph starts from a random point, or from its first.
        batch_size: the number of graphs, `batch.max() + 1` by default.

    Returns:
        [K]: rows of `x`, graph by graph, in the order in which they were chosen.

    Example:
        >>> import torch
        >>> from tdgraph.neighbors import fps
        >>> fps(torch.tensor([[0.0], [1.0], [3.0]]), ratio=0.5, random_start=False).tolist()
        [0, 2]
    """
    return sample_segments(x, _offsets(x, batch, "batch", batch_size), ratio, random_start)


@torch.compiler.disable
def sample_segments(x: Tensor, ptr: Tensor, ratio: float | Tensor, random_start: bool) -> Tensor:
    """`fps` for offsets that run from 0 to all the rows."""
    share, sizes = torch.as_tensor(ratio, dtype=torch.float32, device=x.device), ptr.diff()
    is_fine, is_recording = ((share > 0) & (share <= 1)).all(), is_recorded(x)
    if is_recording:
        ASSERT(is_fine)
    elif not is_fine:
        raise ValueError(f"ratio must be above 0 and at most 1, and is {ratio}")
    counts = (sizes.float() * share).ceil().long().minimum(sizes)  # in float32, as the peers round it
    firsts = torch.randint(1 << 62, sizes.shape, device=x.device) % sizes.clamp(min=1) if random_start else sizes * 0
    if is_recording:
        return recorded_farthest_points(_as_rows(x), ptr, counts, firsts)
    return farthest_points(as_points(x, "x", ptr), ptr, counts, firsts)
