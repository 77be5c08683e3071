"""The samples of the rules for neighbour search, as in samples.py."""

import torch

from tdgraph import neighbors
from tdgraph.compat import cluster, operators


def lengths(t, index):
    return index, neighbors.edge_vectors(t.x, index).square().sum(1)


def offsets(t):
    return torch.searchsorted(t.batch, torch.arange(5))


def cells(t):
    return (2 * torch.eye(3) + 0.1 * t.w[:3, :3]) * torch.linspace(1, 1.5, 4).view(4, 1, 1)


def crystals(t, **options):
    pos, cell = t.x[:, :3], cells(t)
    index, shifts, *mask = neighbors.periodic_graph(pos, 2.1, cell, [True, False, True], offsets(t), **options)
    return index, shifts, neighbors.edge_vectors(pos, index, shifts, cell, t.batch), *mask


def paths_in_crystals(t):
    index, shifts, _ = crystals(t)
    return neighbors.triplets(index, len(t.x), shifts)


def around_centres(t):
    kept = neighbors.fps(t.x, t.batch, 0.6, random_start=False)
    return kept, neighbors.radius(t.x, t.x[kept], 2.5, t.batch, t.batch[kept], max_num_neighbors=2)


def pyg_knn_among_equal_points(t):
    points, ptr = t.kinds[:, :1].double(), torch.arange(2) * len(t.x)
    return operators.knn(points, points, ptr, ptr, 2, False, 1)


SAMPLES = [
    ("tdgraph::search", lambda t: lengths(t, neighbors.radius_graph(t.x, 3.0, t.batch))),
    ("tdgraph::search", lambda t: lengths(t, neighbors.radius_graph(t.x, 3.0, None, True, 3, "target_to_source"))),
    ("tdgraph::search", lambda t: lengths(t, neighbors.knn_graph(t.x, 2, t.batch, batch_size=4))),
    ("tdgraph::search", lambda t: neighbors.knn_graph(t.kinds, 3)),
    ("tdgraph::search", lambda t: neighbors.knn(t.x, t.y, 3, cosine=True)),
    ("tdgraph::search", lambda t: (neighbors.knn(t.w, t.x, 2), neighbors.radius(t.x, t.w, 2.5))),
    ("tdgraph::search tdgraph::farthest_points", around_centres),
    ("tdgraph::farthest_points", lambda t: t.cube[neighbors.fps(t.cube, None, 0.5, random_start=False)]),
    ("tdgraph::nearest_first", lambda t: (cluster.knn(t.x, t.y, 3), cluster.knn_graph(t.x, 3, t.batch, cosine=True))),
    ("tdgraph::nearest_first", pyg_knn_among_equal_points),
    ("tdgraph::search", lambda t: cluster.nearest(t.y, t.x)),
    ("tdgraph::periodic_edges", crystals),
    ("tdgraph::periodic_edges", lambda t: crystals(t, max_num_neighbors=3)),
    ("tdgraph::periodic_edges", lambda t: crystals(t, max_edges=300)),
    ("tdgraph::periodic_edges", lambda t: neighbors.periodic_graph(t.x[:, :3], 1.5, cells(t)[0], True, None)),
    ("tdgraph::triplets", lambda t: neighbors.triplets(torch.stack([t.index, t.other]), len(t.x))),
    ("tdgraph::triplets tdgraph::periodic_edges", paths_in_crystals),
]
