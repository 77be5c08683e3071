"""Leaves the padding where it is when a dense batch is flattened only for a linear layer.

A view from [B, M, F] to [B * M, F] would have to gather the real rows, and the view back to spread them again. If
nothing in between cares for the order of those rows, their size becomes `Grid(B, M)`, and both views are free.
"""

from __future__ import annotations

from typing import Any

import torch

from tdgraph.static.graph import Graph, Node, Value, varies
from tdgraph.static.rules.views import is_plain_reshape
from tdgraph.static.sizes import Grid, has_spare_row, product

_VIEWS = ("view", "_unsafe_view")
_ANY_ORDER = ("t", "mm", "addmm", "sum", "native_dropout")


def _grid(whole: Value, flat: Value) -> Any:
    """The size of the rows of a matrix `flat`, if they are the leading dimensions of `whole`."""
    if (
        len(flat.shape) != 2
        or len(whole.shape) < 3
        or varies(flat.shape[1])
        or is_plain_reshape(whole.shape, flat.shape)
    ):
        return None
    leading = whole.shape[: whole.padded_dims[-1] + 1] if whole.padded_dims else ()
    is_simple = all(has_spare_row(size) or not varies(size) for size in leading)
    return Grid(*leading) if is_simple and product(leading) == flat.shape[0] else None


def _with_rows(node: Node, rows: Any) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None and rows in value.shape]


def _region(start: Value, grid: Any, neighbours: dict[Value, list[Node | None]]) -> set[Value] | None:
    """All values that share their rows with `start`, or None if the order of those matters to any call."""
    rows, found = start.shape[0], [start]
    for value in found:
        if len(value.padded_dims) != 1:
            return None
        for node in (value.node, *neighbours[value]):
            if node is None:  # an input or a result
                return None
            if node.name in _VIEWS:
                whole = node["self"] if node.out is value else node.out
                if _grid(whole, value) != grid:
                    return None
            elif node.name in _ANY_ORDER or torch.Tag.pointwise in node.op.tags:
                found += [other for other in _with_rows(node, rows) if other not in found]
            else:
                return None
    return set(found)


def keep_grids(graph: Graph) -> None:
    users = graph.users()
    for node in graph.live_nodes():
        if node.name in _VIEWS and (grid := _grid(node["self"], node.out)) is not None:
            rows = node.out.shape[0]
            for value in _region(node.out, grid, users) or ():
                value.shape = tuple(grid if size == rows else size for size in value.shape)
