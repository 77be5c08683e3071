"""From a `Packed` to PyG's objects: one `Batch`, or a graph each."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.internals import pyg
from tdgraph.ops.segments import Segments, copy_of, host_offsets, uncached_index
from tdgraph.packed.field import as_field
from tdgraph.packed.indices import unshift
from tdgraph.packed.keys import NOTES, Item, Key, rule_name, store_set
from tdgraph.packed.kinds import FIELD_NOTES, STACKED
from tdgraph.packed.model import Flat, Packed, Role, Schema
from tdgraph.pyg import levels

_IMPLY_NODES = frozenset({"x", "pos", "batch", "adj", "adj_t", "edge_index", "face"})


def put(root: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    """Set a value within nested dicts and lists, making them on the way. List items come in order."""
    node: Any = root
    for step, following in itertools.zip_longest(path, path[1:]):
        fresh = value if following is None else [] if isinstance(following, Item) else {}
        if not isinstance(step, Item):
            node = node.setdefault(step, fresh)
            continue
        if step.position == len(node):
            node.append(fresh)
        node = node[step.position]


def numbered_stores(schema: Schema, dropped: Collection[str] = (), segments: Any = None) -> list[Any]:
    """The stores to which PyG gives a `batch` and a `ptr`: those from which it can tell a number of nodes.

    Fields that were `dropped` from the schema count too, for the stores that have nodes in `segments`.
    """
    stores = [store for store in schema.stores if isinstance(store, str) or not schema.heterogeneous]
    keys = [*schema.roles, *((store, name) for name in dropped for store in stores if segments[store_set(store)].total)]
    having = {key[0] for key in keys if key[1] in _IMPLY_NODES or "node" in key[1]}
    return [store for store in stores if store in having]


def warn_unknown(follow: Collection[str], names: Collection[str]) -> None:
    if names and (unknown := [name for name in follow if name not in names]):
        warnings.warn(f"follow_batch names {unknown}, but the graphs' fields are {sorted(names)}", stacklevel=3)


class BatchWriter:
    """Makes what `Batch.from_data_list` would, with its bookkeeping, from a `Flat` of this schema.

    Args:
        numbered: the stores that get a `batch` vector, if fields that decide this were dropped from `schema`.
    """

    def __init__(
        self, schema: Schema, follow: Collection[str] = (), exclude: Collection[str] = (), numbered: Any = None
    ) -> None:
        self.schema, self.follow = schema, follow
        self.numbered = numbered_stores(schema) if numbered is None else numbered
        roles = {
            key: role
            for key, role in schema.roles.items()
            if role.kind is not FIELD_NOTES and key[1] not in exclude and key[1] != "ptr"
        }
        self._entries = [
            (key, role, (*key, NOTES) if (*key, NOTES) in schema.roles else None) for key, role in roles.items()
        ]
        declared = {key: role for key, role in roles.items() if role.declared and role.kind.is_tensor}
        self._declared = Declarations(schema.data_class, declared) if declared else None
        self._levels = {key: level for key, level in levels.levels_of(schema).items() if not level[2]}

    def __call__(self, flat: Flat) -> Any:
        stores, count, segments, columns = self.schema.stores, len(flat), flat.segments, flat.columns
        values: pyg.Mappings = {store: {} for store in stores}
        slices: pyg.Mappings = {store: {} for store in stores}
        incs: pyg.Mappings = {store: {} for store in stores}
        offsets = {key: torch.from_numpy(host_offsets(rows)) for key, rows in segments.items()}
        zeros, counts = torch.from_numpy(np.zeros(count, np.int64)), {}
        for key, role, notes in self._entries:
            store, name, kind = key[0], key[1], role.kind
            if not kind.has_column:
                values[store][name] = segments[store_set(store)].total
                counts[store] = flat.lengths(store_set(store)).tolist()
                continue
            if notes and count and kind.is_ragged:
                value, cuts, inc = _collate_wrapped(flat, key, role)
            else:
                value, cuts, inc = kind.collate(key, columns[key], notes and columns[notes])
            if not (by_pyg := cuts is not None):
                cuts = offsets[role.set]
                inc = _increments(flat, value, role) if role.points_to else zeros if kind.is_tensor else None
            if len(key) == 2:
                values[store][name], slices[store][name], incs[store][name] = value, cuts, inc
            else:
                for root, entry in ((values, value), (slices, cuts), (incs, inc)):
                    put(root[store], key[1:], entry)
            if name in self.follow and not isinstance(cuts, dict) and cuts.dim() == 1:
                rows = Segments(cuts.numpy(), flat.device) if by_pyg else copy_of(segments[role.set])
                put(values[store], (f"{name}_batch", *key[2:]), rows.index)
                put(values[store], (f"{name}_ptr", *key[2:]), rows.ptr)
        for store in self.numbered:
            nodes = segments[store_set(store)]
            values[store]["batch"], values[store]["ptr"] = uncached_index(nodes), nodes.ptr
        batch = pyg.build_batch(self.schema.data_class, values, count, slices, incs, counts)
        if self._declared:
            batch.__dict__["__cat_dim__"] = self._declared
        if self._levels:
            batch.__dict__[levels.ATTRIBUTE] = self._levels
        return batch


class Declarations:
    """A batch's `__cat_dim__`, so that PyG splits declared fields as declared. `read_batch` takes up `fields`."""

    def __init__(self, data_class: type, roles: dict[Key, Role]) -> None:
        self.data_class = data_class
        self.fields = {key: as_field(key, role) for key, role in roles.items()}
        self.dims = {rule_name(key): None if role.kind is STACKED else role.dim for key, role in roles.items()}

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in self.dims:
            return self.dims[name]
        return pyg.template(self.data_class).__cat_dim__(name, *args, **kwargs)


class MarkedIncrements:
    """Stands in for the increments of a field with markers, so that PyG does not shift those back."""

    def __init__(self, incs: Tensor, values: Tensor, offsets: np.ndarray, dim: int) -> None:
        self.incs, self.values, self.offsets, self.axis = incs, values, offsets, dim

    def dim(self) -> int:
        return 2  # more than 1: PyG then subtracts without a look at the value

    def __getitem__(self, graph: int) -> Tensor:
        start, stop = self.offsets[graph], self.offsets[graph + 1]
        values = self.values.narrow(self.axis, int(start), int(stop - start))
        return (values >= 0) * self.incs[graph].to(values)


def _increments(flat: Flat, value: Tensor, role: Role) -> Any:
    if role.shift_shape:
        starts = np.array([flat.offsets(key)[:-1] for key in role.points_to]).T.reshape(-1, *role.shift_shape)
    else:
        starts = flat.offsets(role.points_to[0])[:-1]
    incs = torch.from_numpy(starts)
    return MarkedIncrements(incs, value, flat.offsets(role.set), role.dim) if role.bounds == "markers" else incs


def _collate_wrapped(flat: Flat, key: Key, role: Role) -> tuple[Any, Any, Any]:
    """PyG's own collation of an `EdgeIndex` or an `Index`, which works out what it knows of the whole."""
    column = flat.columns[key]
    local = unshift(key, column, role, flat.segments) if role.points_to else column
    sizes = [flat.lengths(target) for target in role.points_to] or [np.zeros(len(flat), np.int64)]
    incs = torch.from_numpy(np.stack(sizes, 1)).view(len(flat), *role.shift_shape)
    values = role.kind.split(local, role.dim, flat.lengths(role.set), flat.columns[(*key, NOTES)])
    return pyg.collate_values(rule_name(key), values, role.dim, incs.unbind())


def split(packed: Packed, key: Key) -> Sequence[Any]:
    """Each graph's value of a field."""
    role, columns = packed.schema.roles[key], packed.columns
    lengths = packed.lengths(role.set if role.kind.has_column else store_set(key[0]))
    return role.kind.split(columns.get(key), role.dim, lengths, columns.get((*key, NOTES)))


def to_graphs(packed: Packed) -> list[Any]:
    """A PyG graph for each graph. Their tensors are views of the columns, but for indices, which must stay valid."""
    schema, count = packed.schema, len(packed)
    if not count:
        return []
    indices = {key: column.clone() for key, column in packed.tensors().items() if schema.roles[key].points_to}
    packed = packed.updated(columns=indices)
    mappings: dict[Any, list[dict[str, Any]]] = {store: [{} for _ in range(count)] for store in schema.stores}
    for key, role in schema.roles.items():
        if role.kind is FIELD_NOTES:
            continue
        values = split(packed, key)
        name = key[1]
        for mapping, value in zip(mappings[key[0]], values):
            if len(key) > 2:
                put(mapping, key[1:], value)
            elif value is not None:
                mapping[name] = value
    model = pyg.template(schema.data_class)
    graphs = [
        pyg.build(schema.data_class, model, dict(zip(mappings, graph_mappings)))
        for graph_mappings in zip(*mappings.values())
    ]
    if known := levels.levels_of(schema):
        for graph in graphs:
            graph.__dict__[levels.ATTRIBUTE] = known
    return graphs
