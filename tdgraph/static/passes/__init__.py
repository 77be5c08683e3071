"""Rewrites of a graph that keep its results and launch fewer kernels. Each file is one pass."""

from __future__ import annotations

from tdgraph.static.graph import Graph, Value
from tdgraph.static.passes.identities import drop_identities
from tdgraph.static.passes.in_place import in_place_operators
from tdgraph.static.passes.repeated import merge_repeated
from tdgraph.static.passes.unused_outputs import without_tangents
from tdgraph.static.passes.zeros import plan_zeros

__all__ = ["in_place_operators", "merge_repeated", "simplify", "without_tangents"]


def simplify(graph: Graph, captured: set[Value]) -> tuple[set[Value], set[Value]]:
    """Run the passes over a recording, whose `captured` values are parameters and buffers. Returns `plan_zeros`."""
    drop_identities(graph, captured)
    merge_repeated(graph)
    return plan_zeros(graph, captured)
