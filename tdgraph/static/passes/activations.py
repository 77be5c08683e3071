"""Folds a ReLU into the batch norm before it, and its gradient into that one's backward pass."""

from __future__ import annotations

from tdgraph.static.graph import Graph, Node, Value


def fold_relu(graph: Graph) -> None:
    users = graph.users()

    def step(node: Node) -> list[Value] | None:
        if node.name == "relu" and (norm := node["self"].made_by("tdgraph::batch_norm")):
            if users[norm.out] == [node] and node["self"] is norm.out:
                norm.args["relu"] = True
                return [norm.out]
        elif node.name == "tdgraph::batch_norm_backward" and (gate := node["grad"].made_by("threshold_backward")):
            norm = node["statistics"].node
            if norm["relu"] and gate["self"] is norm.out and gate["threshold"] == 0 and not node["relu"]:
                node.args.update(grad=gate["grad_output"], relu=True)
        return None

    graph.rewrite(step)
