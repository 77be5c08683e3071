"""Random changes of structure and features, as contrastive learning uses them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.features import mask_columns
from tdgraph.ops.segments import Segments, offsets_of, ranges, upload
from tdgraph.packed.keys import Store, store_set
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import rebuild, take_rows
from tdgraph.transforms.base import Builtin
from tdgraph.transforms.fields import (
    EDGE_INDEX,
    X,
    batch_index,
    edge_set,
    edge_stores,
    ends,
    has,
    missing,
    node_stores,
    required,
)
from tdgraph.transforms.rows import append_edges, keep, shuffle_within


class _Augmentation(Builtin):
    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must lie between 0 and 1, and is {p}")
        self.p = p

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p={self.p})"

    def _keep_mask(self, packed: Packed, *shape: int) -> Tensor:
        return torch.rand(shape, device=packed.device) >= self.p


def _all_edge_stores(packed: Packed) -> list[Store]:
    if not (stores := edge_stores(packed)):
        raise missing(EDGE_INDEX)
    return stores


class DropEdges(_Augmentation):
    """Drops each edge with the probability `p`.

    Args:
        force_undirected: all the edges between two nodes, in either direction, stay or go together.
    """

    def __init__(self, p: float, force_undirected: bool = False) -> None:
        super().__init__(p)
        self.force_undirected = force_undirected

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p={self.p}, force_undirected={self.force_undirected})"

    def _apply(self, packed: Packed) -> Packed:
        stores = _all_edge_stores(packed)
        totals = [packed.segments[edge_set(store)].total for store in stores]
        stays = self._by_pairs(packed, stores) if self.force_undirected else self._keep_mask(packed, sum(totals))
        return keep(packed, dict(zip(map(edge_set, stores), stays.split(totals))))

    def _by_pairs(self, packed: Packed, stores: list[Store]) -> Tensor:
        """Nodes are numbered through all their types, so that an edge meets its reverse of another type."""
        sets = list(dict.fromkeys(node_set for store in stores for node_set in ends(packed, store)))
        starts = offsets_of(np.array([packed.segments[node_set].total for node_set in sets])).tolist()
        parts = [
            [
                end + starts[sets.index(node_set)]
                for node_set, end in zip(ends(packed, store), batch_index(packed, (store, "edge_index")))
            ]
            for store in stores
        ]
        row, col = map(torch.cat, zip(*parts))
        order, ptr = sort_pairs(torch.stack([row.minimum(col), row.maximum(col)]), starts[-1], starts[-1])
        is_first = torch.zeros_like(order).index_fill_(0, ptr[1:-1], 1)
        stays = self._keep_mask(packed, len(ptr) - 1).index_select(0, is_first.cumsum(0))
        return torch.empty_like(stays).index_copy_(0, order, stays)


class DropNodes(_Augmentation):
    """Drops each node with the probability `p`, and its edges with it. A graph may lose all its nodes."""

    def _apply(self, packed: Packed) -> Packed:
        sets = map(store_set, node_stores(packed))
        return keep(packed, {key: self._keep_mask(packed, packed.segments[key].total) for key in sets})


class AddRandomEdges(_Augmentation):
    """Gives each graph `p` times as many new edges as it has, drawn evenly from the pairs of nodes that have none.

    None is a loop. The new edges come after the old ones, with zeros in their fields.
    """

    def _apply(self, packed: Packed) -> Packed:
        for store in _all_edge_stores(packed):
            packed = append_edges(packed, store, self._draw(packed, store))
        return packed

    def _draw(self, packed: Packed, store: Store) -> Tensor:
        """The possible pairs are numbered through the batch. A draw is a rank among those that are free."""
        (one, other), device = ends(packed, store), packed.device
        sources, targets, index = (
            packed.segments[one],
            packed.segments[other],
            batch_index(packed, (store, "edge_index")),
        )
        if one == other:
            index = torch.cat([index, torch.arange(sources.total, device=device).expand(2, -1)], 1)
        order, ptr = sort_pairs(index, sources.total, targets.total)
        row, col = take_rows(index, 1, order.index_select(0, ptr[:-1]))
        widths, lowest = targets.lengths[sources.index], targets.ptr[sources.index]
        firsts = torch.nn.functional.pad(widths.cumsum(0), (1, 0))  # each source's first pair
        taken = (firsts[:-1] - lowest).index_select(0, row) + col
        free = (firsts[sources.ptr] - torch.searchsorted(taken, firsts[sources.ptr])).cpu().numpy()
        counts = np.minimum(np.round(packed.lengths(edge_set(store)) * self.p).astype(np.int64), np.diff(free))
        ranks = _distinct(free, counts, device)
        pairs = ranks + torch.searchsorted(taken - torch.arange(len(taken), device=device), ranks, right=True)
        row = torch.searchsorted(firsts, pairs, right=True) - 1
        return torch.stack([row, pairs - firsts[row] + lowest[row]])


def _distinct(offsets: np.ndarray, counts: np.ndarray, device: torch.device) -> Tensor:
    """`counts[i]` distinct random numbers of `offsets[i]:offsets[i + 1]` for each i, in increasing order."""
    sizes = np.diff(offsets)
    is_crowded = 2 * counts > sizes  # there, repeats would be too many to draw again, so all numbers are shuffled
    sparse = counts * ~is_crowded
    starts, spans = upload(offsets[:-1].repeat(sparse), device), upload(sizes.repeat(sparse), device)
    values, again = torch.empty_like(starts), torch.arange(len(starts), device=device)
    while len(again):
        values[again] = starts[again] + torch.randint(1 << 62, again.shape, device=device) % spans[again]
        values = values.sort()[0]
        again = (values[1:] == values[:-1]).nonzero()[:, 0]
    if not is_crowded.any():
        return values
    rows = Segments(offsets_of(sizes[is_crowded]), device)
    numbers = upload(ranges(offsets[:-1][is_crowded], sizes[is_crowded]), device)[shuffle_within(rows)]
    return torch.cat([values, numbers[rows.position < upload(counts[is_crowded], device)[rows.index]]]).sort()[0]


class MaskFeatures(_Augmentation):
    """Sets each column of each graph's `x` to 0 with the probability `p`, as PyG's `mask_feature` does."""

    def _apply(self, packed: Packed) -> Packed:
        columns = {}
        for store in [candidate for candidate in node_stores(packed) if has(packed, (candidate, "x"))] or [X[0]]:
            x = required(packed, (store, "x"), store_set(store))
            stays = self._keep_mask(packed, len(packed), *x.shape[1:])
            columns[store, "x"] = mask_columns(x, stays, packed.segments[store_set(store)])
        return rebuild(packed, columns)
