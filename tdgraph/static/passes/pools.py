"""Turns sums over a sorted input, as `batch` is, into segment reductions, which need neither zeros nor atomics."""

from __future__ import annotations

import collections
from collections.abc import Collection

import torch

from tdgraph.ops import reduce  # noqa: F401  (it registers the operator)
from tdgraph.static.graph import Graph, Node, Size, Value
from tdgraph.static.passes.messages import as_matrix, is_sum_of_rows, reshaped
from tdgraph.static.sizes import normal

aten = torch.ops.aten
_FEWEST = 3  # sums over one index that make up for finding its offsets and checking its order


def reduce_segments(graph: Graph, ordered: Collection[Value]) -> None:
    """`ordered` are the inputs that were sorted in the recorded call. A call in which one is not is run plainly."""
    live = set(graph.live_nodes())
    pools = {node for node in live if is_sum_of_rows(node) and node["index"] in ordered}
    counts = collections.Counter((node["index"], node.out.shape[0]) for node in pools)
    offsets: dict[tuple[Value, Size], Value] = {}

    def step(node: Node) -> list[Value] | None:
        if node not in pools or counts[key := (node["index"], node.out.shape[0])] < _FEWEST:
            return None
        index, size = key
        if key not in offsets:
            ptr = Value((normal(size + 1),), torch.int64, index.device)
            offsets[key] = graph.add(torch.ops.tdgraph.sorted_offsets.default, [ptr], node.line, index, size).out
        rows = as_matrix(graph, node["source"], node)
        op, result = torch.ops.tdgraph.segment_reduce.default, rows.like([size, rows.shape[1]])
        total = graph.add(op, [result], node.line, rows, offsets[key], "sum", False).out
        return [reshaped(graph, total, node.out.shape, node)]

    graph.rewrite(step)
