"""The backward pass for a loss that ignores some outputs. As in autograd, what only they would feed does not run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tdgraph.static.errors import Line
from tdgraph.static.graph import Graph, Node, Value, mapped


def without_tangents(graph: Graph, used: Sequence[Value], absent: Sequence[Value]) -> Graph:
    """A copy of a static backward graph in which the gradients `absent` are zero, and are not read."""
    if not absent:
        return graph
    result, gone, replaced = Graph([], {}), set(absent), {}  # type: ignore[var-annotated]
    present = graph.following(used)

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf in gone and leaf not in replaced:
            zeros = result.add(
                torch.ops.aten.zeros.default,
                [leaf.like()],
                Line(),
                list(leaf.shape),
                dtype=leaf.dtype,
                device=leaf.device,
            )
            replaced[leaf] = zeros.out
        return replaced.get(leaf, leaf)

    for node in graph.nodes:
        inputs = node.inputs
        if not gone.isdisjoint(inputs) and present.isdisjoint(inputs):
            gone.update(node.outputs)
            continue
        others = [value for value in inputs if value not in gone]
        if (
            node.name == "add"
            and node["alpha"] == 1
            and len(others) < len(inputs)
            and repr(others[0]) == repr(node.out)
        ):
            replaced[node.out] = convert(others[0])
            continue
        copy = Node(node.op, mapped(convert, node.args), [value and value.like() for value in node.outputs])
        result.nodes.append(copy)
        replaced.update(zip(node.outputs, copy.outputs))
    result.results = {name: list(map(convert, group)) for name, group in graph.results.items()}
    return result
