"""Turns the several ways to read or add whole rows into `index_select` and `index_add`, for the later passes."""

from __future__ import annotations

from collections.abc import Collection

import torch

from tdgraph.static.graph import Graph, Node, Value

aten = torch.ops.aten


def _vector_along(index: Value, dim: int) -> Value | None:
    """The vector that `index` repeats in all dimensions but `dim`."""
    dim %= len(index.shape)
    spread = [size if at == dim else 1 for at, size in enumerate(index.shape)]
    if (node := index.made_by("expand")) and len(node["self"].shape) == len(spread):
        index = node["self"]
    if list(index.shape) != spread:
        return None
    while len(index.shape) > 1 and (node := index.made_by("view", "_unsafe_view", "unsqueeze")):
        index = node["self"]
    return index if index.shape == (spread[dim],) else None


def _agree_but_in(first: Value, second: Value, dim: int) -> bool:
    pairs = enumerate(zip(first.shape, second.shape))
    return len(first.shape) == len(second.shape) and all(a == b or at == dim % len(first.shape) for at, (a, b) in pairs)


def by_rows(graph: Graph, wrapping: Collection[Value]) -> None:
    """`x[index]` takes negative entries, and `index_select` does not. So a call that has some is then run plainly,
    unless the recorded call had some too, which `wrapping` says.
    """

    def step(node: Node) -> list[Value] | None:
        x, index = node.args.get("self"), None
        if node.name in ("gather", "scatter_add") and node["index"].shape:
            dim, source = node["dim"], node.args.get("src")
            if _agree_but_in(x, node["index"], dim) and (source is None or source.shape == node["index"].shape):  # type: ignore[arg-type]
                index = _vector_along(node["index"], dim)
        elif node.name == "index" or (node.name == "index_put" and node["accumulate"]):
            *before, last = node["indices"]
            dim, source = len(before), node.args.get("values")
            if last and not any(before) and len(last.shape) == 1 and last not in wrapping:
                fits = source is None or (_agree_but_in(x, source, dim) and source.shape[dim] == last.shape[0])  # type: ignore[arg-type]
                index = last if fits else None
        if index is None:
            return None
        if source is None:
            return graph.add(aten.index_select.default, [node.out.like()], node.line, x, dim, index).outputs
        return graph.add(aten.index_add.default, [node.out.like()], node.line, x, dim, index, source).outputs

    graph.rewrite(step)
