"""Turns `a + b * c` into one call. A backward pass is full of them, where gradients meet."""

from __future__ import annotations

import torch

from tdgraph.static.graph import Graph, Node, Value


def fuse_multiply_add(graph: Graph) -> None:
    """For a static graph, in which masks are calls like any other."""
    users = graph.users()

    def step(node: Node) -> list[Value] | None:
        if node.op is not torch.ops.aten.add.Tensor or node["alpha"] != 1 or not node.out.dtype.is_floating_point:
            return None
        for term, rest in ((node["other"], node["self"]), (node["self"], node["other"])):
            if isinstance(term, Value) and (product := term.made_by("mul")) and len(users[term]) == 1:
                parts = rest, product["self"], product["other"]
                if all(isinstance(part, Value) and part.dtype is node.out.dtype for part in parts):
                    return graph.add(torch.ops.aten.addcmul.default, [node.out.like()], node.line, *parts).outputs
        return None

    graph.rewrite(step)
