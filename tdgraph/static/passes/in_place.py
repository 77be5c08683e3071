"""Lets a call write into an argument that nothing reads afterwards. A scatter then needs no copy of its zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tdgraph.static.graph import Node, Value, is_view

aten = torch.ops.aten
_IN_PLACE = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
    aten.scatter.src: aten.scatter_.src,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
    aten.relu.default: aten.relu_.default,
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.addcmul.default: aten.addcmul_.default,
}


def in_place_operators(nodes: Sequence[Node], results: Sequence[Value]) -> dict[Node, Any]:
    """The nodes of a static graph that may overwrite `self`, each with the operator that does."""
    bases: dict[Value, Value] = {}  # for each value that these nodes make: the one whose memory it has
    last: dict[Value, Node | None] = {}
    for node in nodes:
        last.update((bases.get(value, value), node) for value in node.inputs)
        for value in filter(None, node.outputs):
            bases[value] = bases.get(node["self"], node["self"]) if is_view(node.op) else value
    last.update((bases.get(value, value), None) for value in results)

    def may_overwrite(node: Node) -> bool:
        x: Any = node["self"]
        is_spent = last.get(x) is node and bases.get(x) is x and [bases.get(part) for part in node.inputs].count(x) == 1
        return is_spent and (x.shape, x.dtype) == (node.out.shape, node.out.dtype)

    return {node: _IN_PLACE[node.op] for node in nodes if node.op in _IN_PLACE and may_overwrite(node)}
