"""torch-cluster's functions, where they differ from those of `tdgraph.neighbors`."""

from __future__ import annotations

from torch import Tensor

from tdgraph import neighbors
from tdgraph.compat.search import checked_offsets, only_neighbor
from tdgraph.ops.nearest_first import nearest_first


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Farthest point sampling. `ratio` is 0.5 by default, and `ptr` takes the place of `batch`."""
    ratio = 0.5 if ratio is None else ratio
    if ptr is None:
        return neighbors.fps(src, batch, ratio, random_start, batch_size)  # type: ignore[arg-type]
    return neighbors.sample_segments(src, checked_offsets(ptr, src, "ptr"), ratio, random_start)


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
    """[2, E]: each row of `y`, with the `k` nearest rows of `x` in its graph, the nearest first."""
    return nearest_first(neighbors.knn(x, y, k, batch_x, batch_y, cosine, num_workers, batch_size), x, y, k, cosine)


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
    """[2, E]: an edge to each point from the `k` nearest of its graph, the nearest first."""
    index = neighbors.knn_graph(x, k, batch, loop, "target_to_source", cosine, num_workers, batch_size)
    return neighbors.along_flow(nearest_first(index, x, x, k, cosine).flip(0), flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each row of `x`, the nearest row of `y` in its graph."""
    return only_neighbor(neighbors.knn(y, x, 1, batch_y, batch_x), len(x))
