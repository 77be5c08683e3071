"""Turns a sum of embeddings, one for each column of an integer matrix, into one call each way."""

from __future__ import annotations

import collections
from typing import Any

import torch

from tdgraph.static.graph import Graph, Node, Value, varies

aten = torch.ops.aten
_FEWEST = 3  # columns


def _column(index: Value) -> tuple[Value, int] | None:
    node = index.made_by("select")
    is_column = node and node["dim"] == 1 and len(index.shape) == 1 and not varies(node["self"].shape[1])
    return (node["self"], node["index"]) if node and is_column else None


def _terms(value: Any, users: dict[Value, list[Node | None]], is_last: bool = True) -> list[Node] | None:
    """The embeddings that `value` is the sum of, if nothing else needs them."""
    if not isinstance(value, Value):
        return [] if value == 0 else None
    if (node := value.node) is None or not (is_last or len(users[value]) == 1):
        return None
    if node.name == "embedding":
        return [node] if _column(node["indices"]) and not (node["weight"].padded_dims or node["sparse"]) else None
    if node.name != "add" or node["alpha"] != 1:
        return None
    first, second = (_terms(node[name], users, False) for name in ("self", "other"))
    return None if first is None or second is None else first + second


def _covers(nodes: list[Node]) -> Value | None:
    """The matrix whose columns, each once and in order, these nodes take as their `indices`."""
    columns = [_column(node["indices"]) for node in nodes]
    matrix = columns[0][0] if len(columns) >= _FEWEST and columns[0] else None
    return matrix if matrix and columns == [(matrix, at) for at in range(matrix.shape[1])] else None


def sum_embeddings(graph: Graph) -> None:
    users = graph.users()
    groups: dict[Any, list[Node]] = collections.defaultdict(list)  # the backward calls of one sum
    for node in graph.live_nodes():
        column = node.name == "embedding_dense_backward" and _column(node["indices"])
        if column and node["padding_idx"] < 0 and not (node["scale_grad_by_freq"] or node.out.padded_dims):
            groups[node["grad_output"], column[0]].append(node)
    members = {node: group for group in groups.values() for node in group}
    for group in groups.values():
        group.sort(key=lambda node: _column(node["indices"])[1])  # type: ignore[index]
    gradients: dict[Node, Value] = {}

    def step(node: Node) -> list[Value] | None:
        if node in members and node not in gradients and (matrix := _covers(group := members[node])):
            op, sizes = torch.ops.tdgraph.embedding_sum_backward.default, [part["num_weights"] for part in group]
            outputs = [part.out.like() for part in group]
            gradients.update(zip(group, graph.add(op, outputs, node.line, node["grad_output"], matrix, sizes).outputs))
        if node in gradients:
            return [gradients[node]]
        terms = _terms(node.out, users) if node.name == "add" else None
        if terms and (matrix := _covers(terms)) and all(repr(term.out) == repr(node.out) for term in terms):
            tables = [term["weight"] for term in terms]
            return graph.add(
                torch.ops.tdgraph.embedding_sum.default, [node.out.like()], node.line, tables, matrix
            ).outputs
        return None

    graph.rewrite(step)
    # Their indices are checked as a matrix now.
    live = set(graph.live_nodes())
    graph.nodes = [node for node in graph.nodes if node in live or node.name != "embedding" or not users[node.out]]
