"""What a size from the data cannot exceed. A capacity that comes near such a limit takes it, and never overflows."""

from __future__ import annotations

from typing import Any

from tdgraph.ops.periodic import NO_CAP
from tdgraph.static import sizes
from tdgraph.static.graph import Node, Size
from tdgraph.static.recording import Recording


def known_limits(recording: Recording) -> dict[Any, Size]:
    """For each size from the data that cannot exceed a formula of other sizes: that formula."""
    return {node.read: limit for node in recording.graph.nodes if (limit := _limit(node)) is not None}


def _limit(node: Node) -> Size | None:
    if node.name == "nonzero":
        return sizes.product(node["self"].shape)
    if node.name == "tdgraph::search":
        return sizes.product([(node["y"] or node["x"]).shape[0], node["cap"]])
    if node.name == "tdgraph::periodic_edges" and node["cap"] != NO_CAP:
        return sizes.product([node["pos"].shape[0], node["cap"]])
    return node["x"].shape[0] if node.name == "tdgraph::farthest_points" else None
