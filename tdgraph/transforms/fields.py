"""Read and write the fields that transforms work on."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops import segment_broadcast, segment_reduce
from tdgraph.ops.segments import upload
from tdgraph.packed.indices import check_indices, shift, shift_pairs
from tdgraph.packed.keys import EDGE, NODE, Key, SetKey, Store, field_name, set_name, store_set
from tdgraph.packed.kinds import ROWS
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.unchecked import rebuild
from tdgraph.transforms.errors import BadGraph, NoBatchedForm

X, POS, EDGE_INDEX, EDGE_ATTR, EDGE_WEIGHT, FACE = (
    (None, name) for name in ("x", "pos", "edge_index", "edge_attr", "edge_weight", "face")
)
CELL, PBC, EDGE_SHIFT = ((None, name) for name in ("cell", "pbc", "edge_shift"))


def has(packed: Packed, key: Key) -> bool:
    return key in packed.columns or any(other[:2] == key for other in packed.columns)


def optional(packed: Packed, key: Key, set_key: SetKey) -> Tensor | None:
    """A field with one row for each member of a set, if the graphs have it."""
    role = packed.schema.roles.get(key)
    if role is not None and role.kind is ROWS and role.set == set_key and not (role.dim or role.points_to):
        return packed.columns[key]
    if has(packed, key):
        raise NoBatchedForm(f"{field_name(key)} must be a dense tensor with a row for each of the {set_name(set_key)}")
    return None


def missing(key: Key) -> BadGraph:
    return BadGraph(f"{{graph}} has no field {field_name(key)}")


def required(packed: Packed, key: Key, set_key: SetKey) -> Tensor:
    if (values := optional(packed, key, set_key)) is None:
        raise missing(key)
    return values


def per_graph(packed: Packed, key: Key, shape: tuple[int, ...]) -> Tensor:
    """[B, *shape], from a field with so many values in each graph, however PyG would have collated them."""
    if key not in packed.columns:
        raise missing(key)
    role, values = packed.schema.roles[key], packed.columns[key]
    if not role.kind.is_tensor:
        values = upload(np.array(values.tolist()), packed.device)
    lengths = packed.lengths(role.set)
    sizes = lengths * (values.numel() // max(int(lengths.sum()), 1))
    if (graph := first_graph(sizes != math.prod(shape))) is not None:
        raise BadGraph(f"{field_name(key)} of {{graph}} has {sizes[graph]} values, and needs {list(shape)}", graph)
    return values.reshape(len(packed), *shape)


def positions(packed: Packed, store: Store = None, widths: tuple[int, ...] = ()) -> Tensor:
    """`pos`: [N, D], where D is one of `widths` if any are given."""
    pos = required(packed, (store, "pos"), store_set(store))
    if widths and (pos.dim() != 2 or pos.shape[1] not in widths):
        shape = [int(packed.lengths(store_set(store))[0]), *pos.shape[1:]]
        raise BadGraph(f"'pos' of {{graph}} has the shape {shape}, and needs {' or '.join(map(str, widths))} columns")
    if pos.dim() != 2:
        raise NoBatchedForm("'pos' must have two dimensions")
    return pos


def floating(pos: Tensor) -> Tensor:
    return pos if pos.is_floating_point() else pos.to(torch.get_default_dtype())


def node_stores(packed: Packed) -> list[Store]:
    return [store for level, store in packed.segments if level == "node"]


def edge_stores(packed: Packed) -> list[Store]:
    """Those that have an `edge_index`."""
    return [store for store in packed.schema.stores if has(packed, (store, "edge_index"))]


def edge_set(store: Store) -> SetKey:
    return ("edge", store)


def ends(packed: Packed, store: Store) -> tuple[SetKey, SetKey]:
    """The sets of the sources and of the targets of `edge_index`."""
    key = (store, "edge_index")
    if not has(packed, key):
        raise missing(key)
    role = packed.schema.roles.get(key, Role())
    usable = role.kind is ROWS and role.set == edge_set(store) and role.dim == 1 and role.is_bounded
    if not usable or packed.columns[key].shape[:-1] != (2,) or (role.declared and (packed.columns[key] < 0).any()):
        raise NoBatchedForm(f"{field_name(key)} must be a dense index of the shape [2, edges]")
    return role.points_to[0], role.points_to[-1]


def batch_index(packed: Packed, key: Key) -> Tensor:
    """An index, as int64 that counts through the batch."""
    column = packed.columns[key]
    if (pairs := shift_pairs(column, packed.schema.roles[key], packed.segments)) is not None and pairs[1]:
        return pairs[0]
    if column.is_cpu:  # elsewhere it was checked on its way there
        check_indices(packed, [key])
    return shift(column.long(), packed.schema.roles[key], packed.segments)


def local_edges(packed: Packed, store: Store = None) -> Tensor:
    """[2, E], counting within each graph, for edges among the nodes of one type. Its values are not checked."""
    nodes = NODE if store is None else store_set(store[0])
    if ends(packed, store) != (nodes, nodes):
        raise NoBatchedForm(f"{field_name((store, 'edge_index'))} must point to the {set_name(nodes)}")
    return packed.columns[store, "edge_index"]


def edges(packed: Packed, store: Store = None) -> Tensor:
    """As `local_edges`, checked, and counting through the batch."""
    local_edges(packed, store)
    return batch_index(packed, (store, "edge_index"))


def faces(packed: Packed, corners: tuple[int, ...]) -> Tensor:
    """[corners, faces], counting through the batch."""
    if not has(packed, FACE):
        raise missing(FACE)
    role = packed.schema.roles.get(FACE, Role())
    if role.dim != 1 or role.points_to != (NODE,) or not role.is_bounded:
        raise NoBatchedForm("'face' must be a dense index into the nodes")
    if (count := len(packed.columns[FACE])) not in corners:
        raise BadGraph(f"'face' of {{graph}} has {count} rows, and needs {' or '.join(map(str, corners))}")
    return batch_index(packed, FACE)


def with_field(packed: Packed, key: Key, values: Tensor, set_key: SetKey) -> Packed:
    """A field that is replaced keeps its role, if that fits."""
    role = packed.schema.roles.get(key)
    fits = role is not None and role.kind is ROWS and role.set == set_key and not (role.dim or role.points_to)
    return rebuild(packed, {key: values}, roles=None if fits else {key: Role(set_key)})


def with_columns(packed: Packed, key: Key, values: Tensor, cat: bool = True, cast: bool = True) -> Packed:
    """`values` [rows, F] after the columns of `x` or `edge_attr`, in its type if `cast`; or in its place."""
    set_key = EDGE if key == EDGE_ATTR else store_set(key[0])
    if cat and (old := optional(packed, key, set_key)) is not None:
        values = torch.cat([old[:, None] if old.dim() == 1 else old, values.to(old.dtype) if cast else values], -1)
    return with_field(packed, key, values, set_key)


def pool(packed: Packed, values: Tensor, set_key: SetKey, reduce: str) -> Tensor:
    return segment_reduce(values, packed.segments[set_key].ptr, reduce)


def broadcast(packed: Packed, values: Tensor, set_key: SetKey) -> Tensor:
    rows = packed.segments[set_key]
    return segment_broadcast(values, rows.ptr, rows.total)


def largest(packed: Packed, values: Tensor, set_key: SetKey) -> Tensor:
    """[rows, 1]: the greatest of all the values of each row's graph."""
    return broadcast(packed, pool(packed, values, set_key, "max").amax(1, keepdim=True), set_key)


def first_graph(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None
