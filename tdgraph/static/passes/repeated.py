"""Makes each call once, such as the normalization that every GCN layer repeats."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tdgraph.static.graph import Graph, Node, call_key, is_random


def merge_repeated(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}

    def step(node: Node) -> list[Any] | None:
        if is_random(node.op) or node.read is not None:  # each symbol needs its own node
            return None
        earlier = first.setdefault(call_key(node.op, node.args), node)
        return None if earlier is node else earlier.outputs

    graph.rewrite(step)
