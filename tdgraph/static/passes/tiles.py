"""Turns a sum of slices, each spread over zeros, into one `cat`. Autograd makes it for `x[0], x[1]` and the like."""

from __future__ import annotations

from typing import Any

import torch

from tdgraph.static.graph import Graph, Node, Value, varies


def _tiles(value: Any, users: dict[Value, list[Node | None]], is_last: bool = True) -> list[Node] | None:
    """The slices that `value` is the sum of, if nothing else needs them."""
    node = value.node if isinstance(value, Value) else None
    if node is None or not (is_last or len(users[value]) == 1):
        return None
    if node.name == "slice_scatter":
        start = node["self"].made_by("full")
        is_fixed = not any(map(varies, (node["start"], node["end"], value.shape[node["dim"]]))) and node["step"] == 1
        return [node] if is_fixed and start and start["fill_value"] == 0 else None
    if node.name != "add" or node["alpha"] != 1:
        return None
    first, second = (_tiles(node[name], users, False) for name in ("self", "other"))
    return None if first is None or second is None else first + second


def join_tiles(graph: Graph) -> None:
    users = graph.users()

    def step(node: Node) -> list[Value] | None:
        if node.name != "add" or not (tiles := _tiles(node.out, users)):
            return None
        tiles.sort(key=lambda tile: tile["start"])
        dim, parts = tiles[0]["dim"], [tile["src"] for tile in tiles]
        if any(tile["dim"] != dim or repr(tile.out) != repr(node.out) for tile in tiles):
            return None
        if [0, *(tile["end"] for tile in tiles)] != [*(tile["start"] for tile in tiles), node.out.shape[dim]]:
            return None
        return graph.add(torch.ops.aten.cat.default, [node.out.like()], node.line, parts, dim).outputs

    graph.rewrite(step)
