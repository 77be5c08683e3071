"""Transforms that add or scale features."""

from __future__ import annotations

import torch
from torch_geometric import transforms as pyg

from tdgraph.ops.features import normalize_rows
from tdgraph.packed.keys import EDGE, NODE, field_name, store_set
from tdgraph.packed.kinds import ROWS
from tdgraph.packed.model import Packed
from tdgraph.packed.unchecked import rebuild
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph, NoBatchedForm
from tdgraph.transforms.fields import (
    EDGE_ATTR,
    X,
    edges,
    largest,
    node_stores,
    with_columns,
)


class Constant(Replacement, pyg.Constant):
    """Appends `value` to each node's `x`."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        for store in node_stores(packed):
            if self.node_types is None or store in self.node_types:
                shape = packed.segments[store_set(store)].total, 1
                values = torch.full(shape, self.value, dtype=torch.float32, device=packed.device)
                packed = with_columns(packed, (store, "x"), values, self.cat)
        return packed


class OneHotDegree(Replacement, pyg.OneHotDegree):
    """Appends each node's degree to `x`, as a one-hot vector."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        nodes = packed.segments[NODE]
        degree = edges(packed)[int(bool(self.in_degree))].bincount(minlength=nodes.total)
        if nodes.total and degree.max() > self.max_degree:
            node = int((degree > self.max_degree).nonzero()[0])
            raise BadGraph(
                f"'edge_index' of {{graph}} gives node {int(nodes.position[node])} the degree {int(degree[node])}, "
                f"more than max_degree={self.max_degree}",
                int(nodes.index[node]),
            )
        values = torch.zeros(nodes.total, self.max_degree + 1, device=packed.device).scatter_(1, degree[:, None], 1)
        return with_columns(packed, X, values, self.cat)


class LocalDegreeProfile(Replacement, pyg.LocalDegreeProfile):
    """Appends to `x` each node's degree, and the minimum, maximum, mean and deviation of its neighbours' degrees."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        (row, col), count = edges(packed), packed.segments[NODE].total
        degree = row.bincount(minlength=count).float()[:, None]
        profile = [degree, *self.aggr(degree.index_select(0, col), row, dim_size=count)]
        return with_columns(packed, X, torch.cat(profile, 1), cast=False)


class NormalizeFeatures(Replacement, pyg.NormalizeFeatures):
    """Subtracts each graph's minimum, and scales each row down to a sum of at most 1."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        for key, role in packed.schema.roles.items():
            if key[1] not in self.attrs or not role.kind.is_field:
                continue
            values = packed.columns[key]
            if role.kind is not ROWS or role.dim or role.points_to:
                raise NoBatchedForm(f"{field_name(key)} has no rows")
            if not values.numel():
                continue
            if not values.is_floating_point():
                raise BadGraph(f"{field_name(key)} of {{graph}} has the type {values.dtype}, and must be floating")
            packed = rebuild(packed, {key: normalize_rows(values, packed.segments[role.set])})
        return packed


class TargetIndegree(Replacement, pyg.TargetIndegree):
    """Appends the in-degree of each edge's target to `edge_attr`."""

    _same_as_pyg = True

    def _apply(self, packed: Packed) -> Packed:
        col = edges(packed)[1]
        degree = col.bincount(minlength=packed.segments[NODE].total).to(torch.get_default_dtype())
        values = degree.index_select(0, col)[:, None]
        if self.norm:
            values = values / (largest(packed, values, EDGE) if self.max is None else self.max)
        return with_columns(packed, EDGE_ATTR, values, self.cat)
