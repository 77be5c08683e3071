"""Makes one call of the many that add a number to a parameter or a buffer, as each batch norm does to its count."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

from tdgraph.internals.dispatch import ADD_TO_ALL
from tdgraph.static.graph import Graph, Node, Value


def add_together(graph: Graph, captured: Collection[Value]) -> None:
    """For a static graph."""
    groups: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in graph.live_nodes():
        if node.name == "add" and node["self"] in captured and node["alpha"] == 1 and type(node["other"]) is int:
            groups[node["self"].dtype, node.out.dtype, node["other"]].append(node)
    members = {node: group for group in groups.values() if len(group) > 1 for node in group}
    results: dict[Node, Value] = {}

    def step(node: Node) -> list[Value] | None:
        if node in members and node not in results:
            group = members[node]
            outputs, tensors = [part.out.like() for part in group], [part["self"] for part in group]
            results.update(zip(group, graph.add(ADD_TO_ALL, outputs, node.line, tensors, node["other"]).outputs))
        return [results[node]] if node in results else None

    graph.rewrite(step)
