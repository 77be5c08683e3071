"""Transforms that change the nodes or the edges."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import transforms as pyg
from torch_geometric.utils.loop import compute_loop_attr

from tdgraph.kernels.memory import zeros
from tdgraph.ops.coalesce import sort_pairs
from tdgraph.ops.segments import upload
from tdgraph.packed.keys import EDGE, NODE, NOTES, Store, store_set
from tdgraph.packed.kinds import FIELD_NOTES, objects
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.unchecked import REAL_NODES, normalize_sets, rebuild, take_rows
from tdgraph.transforms.base import Replacement
from tdgraph.transforms.errors import BadGraph, NoBatchedForm
from tdgraph.transforms.fields import (
    EDGE_ATTR,
    EDGE_INDEX,
    EDGE_WEIGHT,
    FACE,
    batch_index,
    edge_set,
    edge_stores,
    edges,
    ends,
    faces,
    first_graph,
    has,
    local_edges,
    node_stores,
    optional,
    pool,
    with_field,
)
from tdgraph.transforms.rows import append_edges, append_rows, keep, members, merge_edges, replace_edges

_EDGE_TYPE = (None, "edge_type")
_FACE_SIDES = {3: ((0, 1, 0), (1, 2, 2)), 4: ((0, 1, 2, 0, 1, 0), (1, 2, 3, 2, 3, 3))}


def _stores_of_one_node_type(packed: Packed) -> list[Store]:
    return [store for store in edge_stores(packed) if store is None or store[0] == store[2]]


def _add_loops(packed: Packed, store: Store, name: str, fill_value: Any, replace: bool) -> Packed:
    """A loop for each node. With `replace`, it takes the place and the values of the node's last old loop."""
    index, set_key, nodes_key = local_edges(packed, store), edge_set(store), store_set(store and store[0])
    nodes, copied = packed.segments[nodes_key], None
    given = {(store, "edge_index"): nodes.position.expand(2, -1)}
    if replace and (is_loop := index[0] == index[1]).any():
        loops = is_loop.nonzero()[:, 0]
        copied = loops.new_full((nodes.total,), len(is_loop))
        copied.scatter_reduce_(0, edges(packed, store)[0, loops], loops, "amax", include_self=False)
    if (old := optional(packed, (store, name), set_key)) is not None:
        new = compute_loop_attr(edges(packed, store), old, nodes.total, False, fill_value)
        if copied is not None:
            had_one = (copied < len(old)).view(-1, *[1] * (old.dim() - 1))
            new = torch.where(had_one, old[copied.clamp(max=len(old) - 1)], new)
        given[store, name] = new
    result = append_rows(packed, set_key, packed.lengths(nodes_key), given, copied)
    if copied is None:
        return result
    (row, col), rows = result.columns[store, "edge_index"], result.segments[set_key]
    return keep(result, {set_key: (row != col) | (rows.position >= packed.segments[set_key].lengths[rows.index])})


class AddSelfLoops(Replacement, pyg.AddSelfLoops):
    """Adds a loop to each node. The field `attr` gets `fill_value` there, and other edge fields get zeros."""

    def _apply(self, packed: Packed) -> Packed:
        for store in _stores_of_one_node_type(packed):
            packed = _add_loops(packed, store, self.attr, self.fill_value, replace=False)
        return packed


class AddRemainingSelfLoops(Replacement, pyg.AddRemainingSelfLoops):
    """As `AddSelfLoops`, but each node ends up with one loop, and an existing one keeps its values."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        for store in _stores_of_one_node_type(packed):
            packed = _add_loops(packed, store, self.attr, self.fill_value, replace=True)
        return packed


class RemoveSelfLoops(Replacement, pyg.RemoveSelfLoops):
    """Removes loops, with their rows of every edge field."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        for store in _stores_of_one_node_type(packed):
            index = local_edges(packed, store)
            if not (stays := index[0] != index[1]).all():
                packed = keep(packed, {edge_set(store): stays})
        return packed


class ToUndirected(Replacement, pyg.ToUndirected):
    """Adds the reverse of each edge, and merges equal edges. Between two node types, it adds an edge type."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        for store in edge_stores(packed):
            if store is not None and (store[0] != store[2] or not self.merge):
                packed = _with_reverse_type(packed, store)
                continue
            given = {key: packed.columns[key] for key in members(packed, edge_set(store))}
            given[store, "edge_index"] = _reversed(local_edges(packed, store))
            packed = append_rows(packed, edge_set(store), packed.lengths(edge_set(store)), given)
            packed = merge_edges(packed, store, None, self.reduce)
        return packed


def _reversed(index: Tensor) -> Tensor:
    return torch.stack([index[1], index[0]])


def _with_reverse_type(packed: Packed, store: Store) -> Packed:
    reverse, (sources, targets) = (store[2], f"rev_{store[1]}", store[0]), ends(packed, store)
    roles, columns = {}, {}
    for key, role in members(packed, edge_set(store)).items():
        if key[1:] == ("edge_index",):
            role, column = (
                role._replace(points_to=(targets, sources), shift_shape=(2, 1)),
                _reversed(packed.columns[key]),
            )
        else:
            column = packed.columns[key]
        roles[(reverse, *key[1:])] = role._replace(set=edge_set(reverse), alternatives=())
        columns[(reverse, *key[1:])] = column
    stale = [leaf for key in members(packed, edge_set(reverse)) for leaf in (key, (*key, NOTES))]
    schema = packed.updated(without=stale).schema
    schema = dataclasses.replace(schema, stores=tuple(dict.fromkeys((*schema.stores, reverse))))
    rest = Packed(schema, packed.segments, {key: packed.columns[key] for key in packed.columns if key not in stale})
    return rebuild(rest, columns, {edge_set(reverse): packed.offsets(edge_set(store))}, roles)


class RemoveDuplicatedEdges(Replacement, pyg.RemoveDuplicatedEdges):
    """Sorts the edges, and merges equal ones. The fields `key` are reduced, and others keep their first value."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        for store in edge_stores(packed) if packed.schema.heterogeneous else [None]:
            packed = merge_edges(packed, store, self.keys, self.reduce)
        return packed


class RemoveIsolatedNodes(Replacement, pyg.RemoveIsolatedNodes):
    """Removes the nodes that no edge touches."""

    def _apply(self, packed: Packed) -> Packed:
        sets = map(store_set, node_stores(packed))
        masks = {key: torch.zeros(packed.segments[key].total, dtype=torch.bool, device=packed.device) for key in sets}
        for store in edge_stores(packed) if packed.schema.heterogeneous else [None]:
            if not masks.keys() >= set(pair := ends(packed, store)):
                raise NoBatchedForm("'edge_index' must point to the nodes")
            for set_key, nodes in zip(pair, batch_index(packed, (store, "edge_index"))):
                masks[set_key].index_fill_(0, nodes, True)
        masks = {key: mask for key, mask in masks.items() if not mask.all()}
        return keep(packed, masks) if masks else packed


class GCNNorm(Replacement, pyg.GCNNorm):
    """Puts the symmetric normalization of GCN into `edge_weight`."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        if not has(packed, EDGE_INDEX) and has(packed, (None, "adj_t")):
            raise NoBatchedForm("'adj_t' is sparse")
        if self.add_self_loops:
            packed = _add_loops(packed, None, "edge_weight", 1.0, replace=True)
        (row, col), weight, count = edges(packed), optional(packed, EDGE_WEIGHT, EDGE), packed.segments[NODE].total
        if weight is not None and weight.dim() != 1:
            raise NoBatchedForm("'edge_weight' must be a vector")
        if weight is None:
            scale = col.bincount(minlength=count).to(torch.get_default_dtype()).pow(-0.5)
        else:
            scale = weight.new_zeros(count).index_add_(0, col, weight).pow(-0.5)
        scale = scale.masked_fill(scale == torch.inf, 0)
        left = scale.index_select(0, row)
        return with_field(
            packed, EDGE_WEIGHT, (left if weight is None else left * weight) * scale.index_select(0, col), EDGE
        )


class VirtualNode(Replacement, pyg.VirtualNode):
    """Adds a node to each graph, with edges to and from all the others, of two new `edge_type`s."""

    def _apply(self, packed: Packed) -> Packed:
        count, sizes, device = local_edges(packed).shape[1], packed.lengths(NODE), packed.device
        # The new edges of a graph are two runs, each as long as it has nodes.
        runs = sizes.repeat(2)
        inward = np.tile([1, 0], len(sizes)).repeat(runs)
        node, hub = np.arange(len(inward)) - (runs.cumsum() - runs).repeat(runs), runs.repeat(runs)
        index = np.stack([hub + inward * (node - hub), node + inward * (hub - node)])
        types, new_types = optional(packed, _EDGE_TYPE, EDGE), upload(2 - inward, device)
        if types is None:
            new_types = new_types.to(packed.columns[EDGE_INDEX].dtype)
            packed = with_field(packed, _EDGE_TYPE, new_types.new_zeros(count), EDGE)
        else:
            highest = pool(packed, types, EDGE, "max")
            new_types = (new_types + highest.repeat_interleave(upload(2 * sizes, device), output_size=len(inward))).to(
                types.dtype
            )
        given = {EDGE_INDEX: upload(index, device), _EDGE_TYPE: new_types}
        if (weight := optional(packed, EDGE_WEIGHT, EDGE)) is not None:
            given[EDGE_WEIGHT] = weight.new_ones(len(inward), *weight.shape[1:])
        packed = append_rows(packed, NODE, np.ones_like(sizes), {})
        return append_rows(packed, EDGE, 2 * sizes, given)


class TwoHop(Replacement, pyg.TwoHop):
    """Adds an edge between any two nodes that are two steps apart, with zeros in its fields."""

    _ignores_shifts = True

    def _apply(self, packed: Packed) -> Packed:
        index, count = edges(packed), packed.segments[NODE].total
        ones = torch.ones(index.shape[1], device=packed.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # that torch's support is in beta
            matrix = torch.sparse_coo_tensor(index, ones, (count, count), check_invariants=False).coalesce()
            index = torch.sparse.mm(matrix, matrix).coalesce().indices()
        index = take_rows(index, 1, (index[0] != index[1]).nonzero()[:, 0])
        return merge_edges(append_edges(packed, None, index), None, ["edge_attr"], "sum")


class FaceToEdge(Replacement, pyg.FaceToEdge):
    """Makes the sides of the faces the graph's edges. The fields of the old edges are removed."""

    def _apply(self, packed: Packed) -> Packed:
        corners, count = faces(packed, (3, 4)), packed.segments[NODE].total
        one, other = _FACE_SIDES[len(corners)]
        index = torch.stack([corners[[*one, *other]].flatten(), corners[[*other, *one]].flatten()])
        order, ptr = sort_pairs(index, count, count)
        before, packed = packed, replace_edges(packed, take_rows(index, 1, order.index_select(0, ptr[:-1])))
        return normalize_sets(packed.updated(without=[FACE, (*FACE, NOTES)]), before) if self.remove_faces else packed


class ToDense(Replacement, pyg.ToDense):
    """Pads each graph to `num_nodes`, with a `mask`, and replaces its edges by a dense `adj`."""

    def _takes_batches(self) -> bool:
        return self.num_nodes is not None and super()._takes_batches()

    def _apply(self, packed: Packed) -> Packed:
        if self.num_nodes is None and len(packed) > 1:
            raise ValueError("ToDense needs num_nodes= on a batch, so that every 'adj' has the same width")
        count, sizes = edges(packed).shape[1], packed.lengths(NODE)
        size = int(sizes[0]) if self.num_nodes is None else self.num_nodes
        if (graph := first_graph(sizes > size)) is not None:
            raise BadGraph(f"{{graph}} has {sizes[graph]} nodes, more than num_nodes={size}", graph)
        if (values := optional(packed, EDGE_ATTR, EDGE)) is None:
            values = torch.ones(count, dtype=torch.float32, device=packed.device)
        row, col = packed.columns[EDGE_INDEX].long()
        shape = (len(packed) * size * size, *values.shape[1:])
        adj = zeros(shape, values.dtype) if values.is_cpu else values.new_zeros(shape)
        adj.index_add_(0, col.add(row.add(packed.segments[EDGE].index, alpha=size), alpha=size), values)
        mask = torch.arange(size, device=packed.device) < packed.segments[NODE].lengths[:, None]
        result = append_rows(packed, NODE, size - sizes, {})
        result = with_field(result, (None, "adj"), adj.view(len(packed) * size, size, *values.shape[1:]), NODE)
        result = with_field(result, (None, "mask"), mask.flatten(), NODE)
        result = result.updated(without=[EDGE_INDEX, EDGE_ATTR, (*EDGE_INDEX, NOTES)])
        if REAL_NODES[:2] in packed.schema.roles:  # a dense loader gives these as the graphs' true sizes
            result = result.updated({REAL_NODES: Role(kind=FIELD_NOTES)}, {REAL_NODES: objects(sizes.tolist())})
        is_used = any(EDGE in (role.set, *role.points_to) for role in result.schema.roles.values())
        return result if is_used else rebuild(result, {}, {EDGE: np.zeros(len(packed) + 1, np.int64)})
