"""Neighbour search. Each rule calls the search's second operator, which ops/recorded.py describes."""

from __future__ import annotations

import math

from torch import Tensor

from tdgraph.ops.fps import padded_farthest_points
from tdgraph.ops.nearest_first import padded_nearest_first
from tdgraph.ops.periodic import padded_periodic_edges
from tdgraph.ops.recorded import device_kernel
from tdgraph.ops.search import padded_search
from tdgraph.ops.triplets import padded_triplets
from tdgraph.static.errors import CannotReplay
from tdgraph.static.graph import Node, Value
from tdgraph.static.padder import Padder, rule
from tdgraph.static.rules.kernels import offsets


def _rows(pad: Padder, node: Node, name: str, dim: int = 1) -> Tensor:
    """The argument `name`, of which the dimension `dim` must have no padding."""
    pad.require_fixed(node, node[name], [dim])
    if not (tensor := pad[node[name]]).is_cpu and device_kernel("search", tensor) is None:
        remedy = "Install Triton, or find the edges in the loader, by a transform."
        raise CannotReplay(f"searches for neighbours on {tensor.device} without Triton", remedy)
    return tensor


def _graphs(pad: Padder, ptr: Value, points: Value) -> Tensor:
    """Offsets at which the real points end. The searches see for themselves whether they start at 0."""
    if (key := (_graphs, ptr, points.shape[0])) not in pad.memo:
        pad.memo[key] = safe = offsets(pad, ptr, points.shape[0])
        pad.faults.append(safe[-1] != pad.count(points.shape[0]))
    return pad.memo[key]


def _found(pad: Padder, node: Node, results: tuple[Tensor, ...]) -> list[Tensor]:
    *found, pad.reads[node.read], fault = results
    pad.faults.append(fault)
    return found


@rule("tdgraph::search", sized_by_data=1)
def search(pad: Padder, node: Node) -> list[Tensor]:
    x, y = _rows(pad, node, "x"), None if node["y"] is None else _rows(pad, node, "y")
    pad.require_equal(node["ptr_x"].shape[0], node["ptr_y"].shape[0])
    ptr_x, ptr_y = _graphs(pad, node["ptr_x"], node["x"]), _graphs(pad, node["ptr_y"], node["y"] or node["x"])
    if len(ptr_x) != len(ptr_y):  # equal sizes may have two capacities
        ptr_x, ptr_y = ptr_x[: len(ptr_y)], ptr_y[: len(ptr_x)]
    options = node["cutoff"], node["cap"], node["skip_self"], pad.capacity(node.out.shape[1])
    return _found(pad, node, padded_search(x, y, ptr_x, ptr_y, *options))


@rule("tdgraph::nearest_first")
def nearest_first(pad: Padder, node: Node) -> Tensor:
    x, y = _rows(pad, node, "x"), _rows(pad, node, "y")
    return padded_nearest_first(pad.filled(node["index"], math.inf), x, y, node["cosine"])


def _per_graph(pad: Padder, node: Node, name: str) -> Tensor:
    """The argument `name`, with a row for each segment of the padded offsets."""
    pad.require_equal(node[name].shape[0], node["ptr"].shape[0] - 1)
    return pad.fit(pad[node[name]], (len(pad[node["ptr"]]) - 1, *node[name].shape[1:]))


@rule("tdgraph::farthest_points", sized_by_data=0)
def farthest_points(pad: Padder, node: Node) -> list[Tensor]:
    counts, firsts = _per_graph(pad, node, "counts"), _per_graph(pad, node, "firsts")
    x, ptr = _rows(pad, node, "x"), _graphs(pad, node["ptr"], node["x"])
    return _found(pad, node, padded_farthest_points(x, ptr, counts, firsts, pad.capacity(node.out.shape[0])))


@rule("tdgraph::periodic_edges", sized_by_data=0)
def periodic_edges(pad: Padder, node: Node) -> list[Tensor]:
    cell, pbc = _per_graph(pad, node, "cell"), _per_graph(pad, node, "pbc")
    given = _rows(pad, node, "pos"), node["cutoff"], cell, pbc, _graphs(pad, node["ptr"], node["pos"]), node["cap"]
    index, shifts = _found(pad, node, padded_periodic_edges(*given, pad.capacity(node.out.shape[0])))
    return [index[0], index[1], shifts]


@rule("tdgraph::triplets", sized_by_data=1)
def triplets(pad: Padder, node: Node) -> list[Tensor]:
    edges, nodes = node["index"].shape[1], node["num_nodes"]
    shifts = None if node["shifts"] is None else pad.fit(_rows(pad, node, "shifts"), (edges, node["shifts"].shape[1]))
    sizes = pad.count_tensor(edges), pad.count_tensor(nodes), pad.capacity(nodes), pad.capacity(node.out.shape[1])
    return _found(pad, node, padded_triplets(_rows(pad, node, "index", 0), shifts, *sizes))
