"""Drops the calls that give their argument back. Nothing is written in a graph, so a copy is one of them."""

from __future__ import annotations

from tdgraph.static.graph import Graph, Node, Value, is_view

_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")


def drop_identities(graph: Graph, captured: set[Value]) -> None:
    """A copy of a `captured` tensor stays: that may be written before the backward pass reads the copy."""

    def step(node: Node) -> list[Value] | None:
        x = node.args.get("self")
        if not isinstance(x, Value) or not node.outputs or node.out is None or node.out.dtype is not x.dtype:
            return None
        if node.name in ("clone", "_to_copy"):
            return None if _base(x) in captured else [x]
        if node.name in _RESHAPES:
            while (inner := x.made_by(*_RESHAPES)) and x.shape != node.out.shape:
                x = inner["self"]
        elif node.name == "t" and (inner := x.made_by("t")):
            return [inner["self"]]
        elif node.name == "add":
            return [x] if node["other"] == 0 and _base(x) not in captured else None
        elif node.name in ("mul", "div") and node.args.get("rounding_mode") is None:
            return [x] if node["other"] == 1 and _base(x) not in captured else None
        elif node.name not in ("detach", "alias", "expand", "slice"):
            return None
        return [x] if x.shape == node.out.shape else None

    graph.rewrite(step)


def _base(value: Value) -> Value:
    while value.node is not None and is_view(value.node.op):
        value = value.node["self"]
    return value
