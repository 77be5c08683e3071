"""Transforms that make the edges from the positions. They remove the fields of the old edges."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric import transforms as pyg

from tdgraph.neighbors import along_flow, periodic_graph, search_segments
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.packed.keys import EDGE, NODE
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import take_rows
from tdgraph.transforms.base import Builtin, Replacement
from tdgraph.transforms.errors import BadGraph
from tdgraph.transforms.fields import (
    CELL,
    EDGE_SHIFT,
    PBC,
    POS,
    batch_index,
    has,
    per_graph,
    positions,
    required,
    with_field,
)
from tdgraph.transforms.rows import replace_edges


def _search(packed: Packed, r: float | None, cap: int, loop: bool, cosine: bool = False) -> Tensor:
    """A graph's own `batch` field divides it further, as it does in PyG."""
    pos, ptr = required(packed, POS, NODE), packed.segments[NODE].ptr
    if (key := (None, "batch")) in packed.columns and packed.schema.roles[key].set == NODE:
        parts = batch_index(packed, key) if packed.schema.roles[key].points_to else packed.columns[key]
        if (falls := parts.diff() < 0).any():
            raise BadGraph("'batch' of {graph} is not sorted", int(packed.segments[NODE].index[1:][falls][0]))
        ptr = torch.cat([ptr, parts.diff().nonzero()[:, 0] + 1]).unique()
    return search_segments(pos, pos, ptr, ptr, r, cap, loop, cosine, "pos")


class RadiusGraph(Replacement, pyg.RadiusGraph):
    """Joins the nodes that are nearer than `r`."""

    def _apply(self, packed: Packed) -> Packed:
        index = _search(packed, self.r, self.max_num_neighbors, self.loop)
        return replace_edges(packed, along_flow(index, self.flow))


class KNNGraph(Replacement, pyg.KNNGraph):
    """Gives each node an edge from each of its `k` nearest."""

    def _apply(self, packed: Packed) -> Packed:
        index = along_flow(_search(packed, None, self.k, self.loop, self.cosine), self.flow)
        if self.force_undirected:
            index, count = torch.cat([index, index.flip(0)], 1), packed.segments[NODE].total
            order, ptr = sort_pairs(index, count, count)
            index = take_rows(index, 1, order.index_select(0, ptr[:-1]))
        return replace_edges(packed, index)


class PeriodicGraph(Builtin):
    """Joins the atoms, and their periodic images, that are nearer than `cutoff`. It adds the field `edge_shift`.

    Each graph needs `pos` and a 3 x 3 `cell`. Without a field `pbc` of three flags, every axis is periodic.
    With `max_num_neighbors`, each atom keeps the edges from so many of its nearest.
    """

    def __init__(self, cutoff: float, max_num_neighbors: int | None = None) -> None:
        self.cutoff, self.max_num_neighbors = cutoff, max_num_neighbors

    def __repr__(self) -> str:
        cap = "" if self.max_num_neighbors is None else f", max_num_neighbors={self.max_num_neighbors}"
        return f"{type(self).__name__}(cutoff={self.cutoff}{cap})"

    def _apply(self, packed: Packed) -> Packed:
        pos, cell = positions(packed, widths=(3,)), per_graph(packed, CELL, (3, 3))
        pbc = per_graph(packed, PBC, (3,)) if has(packed, PBC) else True
        ptr = packed.segments[NODE].ptr
        index, shifts = periodic_graph(pos, self.cutoff, cell, pbc, ptr, max_num_neighbors=self.max_num_neighbors)
        return with_field(replace_edges(packed, index), EDGE_SHIFT, shifts, EDGE)
