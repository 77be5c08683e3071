"""Rewrites of a graph that keep its results and launch fewer kernels. Each file is one pass."""

from __future__ import annotations

from collections.abc import Collection

from tdgraph.static.graph import Graph, Value
from tdgraph.static.passes.activations import fold_relu
from tdgraph.static.passes.counters import add_together
from tdgraph.static.passes.embeddings import sum_embeddings
from tdgraph.static.passes.grids import keep_grids
from tdgraph.static.passes.identities import drop_identities
from tdgraph.static.passes.in_place import in_place_operators
from tdgraph.static.passes.indexing import by_rows
from tdgraph.static.passes.messages import fuse_messages
from tdgraph.static.passes.multiply_add import fuse_multiply_add
from tdgraph.static.passes.pools import reduce_segments
from tdgraph.static.passes.repeated import merge_repeated
from tdgraph.static.passes.tiles import join_tiles
from tdgraph.static.passes.unused_outputs import without_tangents
from tdgraph.static.passes.zeros import plan_zeros

__all__ = ["in_place_operators", "plan_zeros", "simplify", "simplify_static", "without_tangents"]


def simplify(graph: Graph, captured: set[Value], wrapping: Collection[Value], ordered: Collection[Value]) -> None:
    """The passes over a recording.

    Args:
        captured: its parameters and buffers.
        wrapping: the indices that had negative entries in the recorded call.
        ordered: the inputs that were sorted vectors in it.
    """
    by_rows(graph, wrapping)
    drop_identities(graph, captured)
    merge_repeated(graph)
    join_tiles(graph)
    sum_embeddings(graph)
    reduce_segments(graph, ordered)
    fuse_messages(graph)
    fold_relu(graph)
    keep_grids(graph)
    merge_repeated(graph)


def simplify_static(graph: Graph, captured: Collection[Value]) -> None:
    """The passes over a static graph, which also holds the calls that the rules made."""
    merge_repeated(graph)
    fuse_multiply_add(graph)
    add_together(graph, captured)
