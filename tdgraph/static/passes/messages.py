"""Turns gather, multiply and scatter into the kernel of `ops.aggregate`, which keeps no tensor of messages."""

from __future__ import annotations

import collections
import math
from typing import Any

import torch

from tdgraph.kernels.edges import EDGE, Gate
from tdgraph.ops import messages  # noqa: F401  (it registers the operator)
from tdgraph.static.graph import Graph, Node, Value, varies
from tdgraph.static.sizes import has_spare_row

aten = torch.ops.aten


def is_sum_of_rows(node: Node) -> bool:
    """Whether `node` adds floating rows of a fixed width into zeros."""
    if node.name != "index_add" or not node.out.shape or node["dim"] % len(node.out.shape) or node["alpha"] != 1:
        return False
    start, rows = node["self"].made_by("full"), node["source"]
    is_plain = node.out.dtype in (torch.float32, torch.float64) and node["index"].shape == rows.shape[:1]
    is_plain = is_plain and rows.shape[1:] == node.out.shape[1:] and not any(map(varies, rows.shape[1:]))
    return is_plain and start is not None and start["fill_value"] == 0 and has_spare_row(node.out.shape[0])


def as_matrix(graph: Graph, value: Value, node: Node) -> Value:
    shape = [value.shape[0], math.prod(value.shape[1:])]
    return reshaped(graph, value, shape, node)


def reshaped(graph: Graph, value: Value, shape: Any, node: Node) -> Value:
    if value.shape == tuple(shape):
        return value
    return graph.add(aten.view.default, [value.like(shape)], node.line, value, list(shape)).out


def _gathered(value: Any) -> Node | None:
    node = value.made_by("index_select") if isinstance(value, Value) else None
    is_rows = node and not node["dim"] % len(value.shape) and node["index"].shape == value.shape[:1]
    return node if is_rows else None


def _is_weight(weight: Any, rows: Value) -> bool:
    """Whether each of its entries covers a run of neighbouring columns, as one for each head does."""
    if not isinstance(weight, Value) or weight.dtype is not rows.dtype or len(weight.shape) != len(rows.shape):
        return False
    kept = next((dim for dim, size in enumerate(weight.shape) if size != rows.shape[dim]), len(rows.shape))
    return kept > 0 and all(size == 1 for size in weight.shape[kept:])


def _factors(rows: Value, users: dict[Value, list[Node | None]]) -> tuple[Value, Value | None]:
    """`rows` as a product of rows and a weight, if nothing else needs that product."""
    if (node := rows.made_by("mul")) and len(users[rows]) == 1:
        pairs = [(node["self"], node["other"]), (node["other"], node["self"])]
        for first, weight in sorted(pairs, key=lambda pair: _gathered(pair[0]) is None):
            if isinstance(first, Value) and repr(first) == repr(rows) and _is_weight(weight, rows):
                return first, weight
    return rows, None


def fuse_messages(graph: Graph) -> None:
    """On a GPU the kernel first sorts the edges, once for each index. A lone sum is not worth that."""
    users = graph.users()
    sums = collections.Counter(node["index"] for node in graph.nodes if is_sum_of_rows(node) and users[node.out])
    pairs: list[tuple[Value, Value, Value]] = []  # two ends, and the index that has them

    def pair_of(source: Value | None, target: Value, node: Node) -> tuple[Value, int]:
        for *ends, index in pairs:
            for end in (1, 0):
                if ends[end] is target and source in (None, ends[1 - end]):
                    return index, end
        both = source or target, target
        rows = [graph.add(aten.unsqueeze.default, [end.like([1, *end.shape])], node.line, end, 0).out for end in both]
        index = Value((2, *target.shape), torch.int64, target.device)
        pairs.append((*both, graph.add(aten.cat.default, [index], node.line, rows).out))
        return index, 1

    def step(node: Node) -> list[Value] | None:
        if not is_sum_of_rows(node) or not math.prod(node.out.shape[1:]):
            return None
        rows, weight = _factors(node["source"], users)
        gather = _gathered(rows)
        if sums[node["index"]] < 2 and gather is None:
            return None
        index, target = pair_of(gather["index"] if gather else None, node["index"], node)
        x, size = as_matrix(graph, gather["self"] if gather else rows, node), node.out.shape[0]
        call = x, weight and as_matrix(graph, weight, node), index, 1 - target if gather else EDGE, target, size
        op, result = torch.ops.tdgraph.scatter_messages.default, x.like([size, x.shape[1]])
        return [reshaped(graph, graph.add(op, [result], node.line, *call, "sum", *Gate()).out, node.out.shape, node)]

    graph.rewrite(step)
