"""The PyG side of a `GraphBatch`: its fields as plain tensors, read and assigned by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tdgraph.batch.core import Core
from tdgraph.internals import pyg
from tdgraph.packed.edit import Entry, assign, replace_values, without_type
from tdgraph.packed.field import Field, unless_restated
from tdgraph.packed.keys import NOTES, Item, Key, SetKey, Store, field_name, rule_name, set_name, store_set
from tdgraph.packed.kinds import FIELD_NOTES, NUMBERS, STACKED
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.select import narrow
from tdgraph.pyg import rules
from tdgraph.pyg.write import put, split, to_graphs

MISSING: Any = object()
DERIVED = ("batch", "ptr", "num_nodes", "num_edges", "num_graphs")
# PyG's `Data` gives None for these when it lacks them, and models count on that.
OPTIONAL = frozenset({"x", "edge_index", "edge_weight", "edge_attr", "y", "pos", "time", "face"})
WIDTHS = {"num_features": "x", "num_node_features": "x", "num_edge_features": "edge_attr"}


class FieldAccess(Core):
    def _read(self, store: Store, name: str) -> Any:
        """A field or a derived value, as PyG would give it; or MISSING."""
        packed, key = self._current(), (store, name)
        if name in DERIVED:
            return self._derive(packed, store, name)
        if key in packed.columns:
            value = self._value(packed, key)
            return value if self._single or type(value) is not list else self._watched(key, value)
        nested: dict[str, Any] = {}
        for leaf, role in packed.schema.roles.items():
            if leaf[:2] == key and role.kind is not FIELD_NOTES:
                put(nested, leaf[1:], self._value(packed, leaf))
        if not nested and name in WIDTHS:
            if store is None and packed.schema.heterogeneous:
                level = "edge" if "edge" in name else "node"
                return {
                    typed_store: self._read(typed_store, name)
                    for typed_store in self._types()
                    if store_set(typed_store)[0] == level
                }
            column = packed.columns.get((store, WIDTHS[name]))
            return 0 if column is None else 1 if column.ndim == 1 else column.shape[-1]
        return self._watched(key, nested[name]) if nested else MISSING

    def _value(self, packed: Packed, key: Key) -> Any:
        role, column = packed.schema.roles[key], packed.columns[key]
        if self._single and not role.kind.is_ragged:
            return split(packed, key)[0]
        if role.points_to:
            return self._index(packed, key)
        return column if role.kind.is_tensor else role.kind.collate(key, column, packed.columns.get((*key, NOTES)))[0]

    def _derive(self, packed: Packed, store: Store, name: str) -> Any:
        if name == "num_graphs":
            return len(packed)
        if name in ("num_nodes", "num_edges"):
            sets = [rows for key, rows in packed.segments.items() if key[0] == name[4:8] and store in (None, key[1])]
            return sum([rows.total for rows in sets]) if sets or store is None else MISSING
        nodes = packed.segments.get(("node", store))
        return MISSING if nodes is None else nodes.ptr if name == "ptr" else nodes.index

    def _types(self) -> list[Store]:
        return [store for store in self._current().schema.stores if store is not None]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_packed":
            raise AttributeError(f"GraphBatch has no attribute {name!r}")
        value = MISSING if name.startswith("_") and self._packed is None else self._read(None, name)
        if value is not MISSING:
            return value
        if name.startswith("_"):  # tensordict probes for its own private names
            raise AttributeError(f"GraphBatch has no attribute {name!r}")
        heterogeneous = self._current().schema.heterogeneous
        if heterogeneous and name.endswith("_dict"):
            found = {store: self._read(store, name[:-5]) for store in self._types()}
            found = {store: value for store, value in found.items() if value is not MISSING}
            if found:
                return found
        if heterogeneous and name in ("node_types", "edge_types"):
            return [store for store in self._types() if store_set(store)[0] == name[:4]]
        if name in OPTIONAL and not heterogeneous:
            return None
        raise self._no_attribute(name)

    def _no_attribute(self, name: str) -> AttributeError:
        advice = " For PyG's own methods and transforms, use to_pyg()." * hasattr(
            self._current().schema.data_class, name
        )
        return AttributeError(self._lacks((None, name)) + advice)

    def _lacks(self, key: Key) -> str:
        roles = self._current().schema.roles
        names = ", ".join(dict.fromkeys(field_name(key[:2]) for key in roles)) or "none"
        return f"The batch has no field {field_name(key)}. Its fields are {names}."

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("batch_size", "names", "device") and (value is None or _same(value, getattr(self, name))):
            return  # a parent TensorDict restates these
        if name.startswith("_") or self._is_reserved(name):
            raise AttributeError(
                f"{name!r} is an attribute of GraphBatch, which cannot be assigned. For a field of that name, "
                f"use batch[{name!r}]."
            )
        if name.endswith("_dict") and self._current().schema.heterogeneous and isinstance(value, Mapping):
            self.set_fields({(store, name[:-5]): entry for store, entry in value.items()})
        else:
            self._assign_one((None, name), value, None)

    def _assign_one(self, key: Key, value: Any, field: Field | None) -> None:
        self._stop_watching(value)
        plain = field is None and key not in self._shifted
        if plain and (packed := replace_values(self._current(), key, value)) is not None:
            self._replace(packed)
        else:
            self._assign({key: (value, field)})

    def _is_reserved(self, name: str) -> bool:
        return hasattr(type(self), name)

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(self._lacks((None, name)))
        self.set_field(name, None)

    def __delitem__(self, name: Any) -> None:
        """Delete a field, or a type with all its fields."""
        if name in self._types() and not (isinstance(name, str) and name in self):
            self._replace(without_type(self._current(), name))
        elif name in self:
            self.set_field(name, None)
        else:
            raise KeyError(self._lacks(self._key(name)))

    def __contains__(self, name: Any) -> bool:
        """Whether a field of this name exists."""
        key = self._key(name)
        return any(other[:2] == key for other in self._current().schema.roles)

    def _store_of(self, name: Any) -> Store:
        """The node type or edge type that `name` stands for, or None. An edge type may be new."""
        stores = self._types()
        if name in stores or (isinstance(name, tuple) and len(name) == 3 and {name[0], name[2]}.issubset(stores)):
            return name
        edges = [store for store in stores if isinstance(store, tuple) and name in (store[1], store[::2])]
        return edges[0] if len(edges) == 1 else None

    def _key(self, name: Any) -> Key:
        """From "x", ("paper", "x"), (edge_type, "x") or (*edge_type, "x")."""
        if isinstance(name, str):
            return (None, name)
        if not isinstance(name, tuple) or not name or not isinstance(name[-1], str):
            raise TypeError(f"A field is named by a string, or by its type and a string, not by {name!r}")
        kind = name[0] if len(name) == 2 else name[:-1]
        store = self._store_of(kind)
        if store is None and len(name) > 1:
            raise KeyError(f"The batch has no type {kind!r}. Its types are {self._types()}.")
        return (store, name[-1])

    def _item(self, name: Any) -> Any:
        """`batch[name]`: a field or a type."""
        store = self._store_of(name)
        if store is not None and not (isinstance(name, str) and name in self):
            return TypeView(self, store)
        key = self._key(name)
        value = self._read(*key)
        if value is MISSING:
            raise KeyError(self._lacks(key))
        return value

    def _set_key(self, level: Any) -> SetKey:
        """The set that "node", "edge", "graph", the name of a further set, or a type stands for."""
        segments = self._current().segments
        if (level, None) in segments:
            return (level, None)
        store = self._store_of(level)
        found = [store_set(store)] if store is not None else [key for key in segments if level in (key, key[0])]
        if len(found) != 1:
            names = [key[0] if key[1] is None else key[1] if key == store_set(key[1]) else key for key in segments]
            raise ValueError(f"level is {level!r}; for this batch it must be one of {', '.join(map(repr, names))}")
        return found[0]

    def set_field(self, name: Any, value: Any, level: str | Field | None = None) -> None:
        """Add, replace or delete a field.

        Args:
            name: a string; in a heterogeneous batch also (type, string).
            value: a tensor in PyG's layout, with batch-wide indices; a list with a value for each graph; or None,
                which deletes the field.
            level: "node", "edge", "graph" or a further set; or a `Field`, for an index or another dimension.
                Without it, the field gets the one level that matches its length.
        """
        self._assign_one(self._key(name), value, Field(level) if isinstance(level, str) else level)

    def set_fields(self, values: Mapping[Any, Any], fields: Mapping[Any, Field] | None = None) -> None:
        """Set several fields at once. Use it to change the number or the order of the edges.

        `edge_index` and its like may be in any order. Their rows are regrouped by graph, and those of the other
        `values` of the same level with them.

        Args:
            values: the new values by name, each as in `set_field`.
            fields: a `Field` for some of the same names.
        """
        fields = fields or {}
        if unknown := [name for name in fields if name not in values]:
            raise ValueError(f"fields= names {unknown}, but the values are {list(values)}")
        self._assign({self._key(name): (value, fields.get(name)) for name, value in values.items()})

    def _assign(self, given: Mapping[Key, tuple[Any, Field | None]]) -> None:
        for key, (value, _) in given.items():
            self._stop_watching(value)
            if key in self._shifted and self._shifted[key].value is value:
                del self._shifted[key]  # `batch.edge_index += 1` writes in place, and then assigns
        packed, entries = self._current(), {}
        for key, (value, field) in given.items():
            if key[1] in DERIVED:
                raise ValueError(
                    f"{field_name(key)} is derived from the sizes of the graphs, and cannot be assigned. Use "
                    f"subgraph() or from_packed() for other graphs, or to_pyg() for a Batch that allows anything."
                )
            if not isinstance(field, (Field, type(None))):
                raise TypeError(f"The role of {field_name(key)} must be a Field, not {field!r}")
            for leaf, leaf_value in self._leaves(packed, key, value):
                entries[leaf] = self._entry(packed, leaf, leaf_value, unless_restated(leaf, field))
        self._replace(assign(packed, entries))

    def _leaves(self, packed: Packed, key: Key, value: Any) -> list[tuple[Key, Any]]:
        """The tensors within a dict or a list, as `_read` gives those. A list may also be one value a graph."""
        kind = rules.type_of(value)
        was_list = any(other[: len(key) + 1] == (*key, Item(0)) for other in packed.columns)
        if kind == "mapping":
            places = list(value.items())
        elif kind == "list" and (was_list or self._single or len(value) != len(packed)):
            places = [(Item(at), entry) for at, entry in enumerate(value)]
        else:
            return [(key, value)]
        return [leaf for step, entry in places for leaf in self._leaves(packed, (*key, step), entry)]

    def _entry(self, packed: Packed, key: Key, value: Any, field: Field | None) -> Entry:
        kind, old = rules.type_of(value), packed.schema.roles.get(key)
        if isinstance(value, Tensor) and value.is_nested:
            raise TypeError(f"{field_name(key)} is jagged. Assign its .values(), or put it in batch.nodes or the like.")
        if kind == "exotic" and not isinstance(value, Mapping):
            raise TypeError(f"{field_name(key)} is no dense tensor. Set it on the graphs, before from_pyg().")
        if kind == "wrapped":
            value = value.as_tensor()
        if kind == "number" and self._single:
            return Entry(torch.tensor([value], device=packed.device), Role(kind=NUMBERS), field)
        if not isinstance(value, Tensor):
            return Entry([value] if self._single and value is not None else value, field=field)
        model = pyg.template(packed.schema.data_class)
        dim = model.__cat_dim__(rule_name(key), value, pyg.stand_in_storage(key[0]))
        stacked = dim is None if old is None else old.kind is STACKED
        if self._single and (not value.dim() or (field.level == "graph" and len(value) != 1 if field else stacked)):
            return Entry(value[None], Role(kind=STACKED), field)
        role = Role(kind=STACKED) if dim is None else Role(dim=dim % max(value.dim(), 1))
        role, targets = rules.targets_by_name(key, role, packed.schema.heterogeneous)
        role = role._replace(points_to=targets)
        if old is None and field is None and not value.is_floating_point() and value.dtype is not torch.bool:
            _refuse_own_increment(packed, key, role, value)
        return Entry(value, role, field)


def _refuse_own_increment(packed: Packed, key: Key, role: Role, value: Tensor) -> None:
    """Raise for a new field that PyG would shift by a rule of its own, which does not say what it points to."""
    differs = rules.counts_batches(key, role)
    if not differs and rules.has_own_rules(packed.schema.data_class) and len(packed):
        at = int(sum(map(packed.lengths, packed.segments)).argmax())  # type: ignore[union-attr]
        (graph,) = to_graphs(narrow(packed, at, at + 1))
        inc = torch.as_tensor(graph.__inc__(rule_name(key), value, pyg.stores(graph).get(key[0])))
        differs = inc.flatten().tolist() != ([packed.lengths(target)[at] for target in role.points_to] or [0])
    if differs:
        raise ValueError(
            f"PyG would shift {field_name(key)} by a rule of its own. Say what it is, with "
            f"set_field({key[1]!r}, value, Field(level, points_to=...))."
        )


def _same(given: Any, current: Any) -> bool:
    if isinstance(current, torch.device):
        return isinstance(given, (str, torch.device)) and torch.device(given) == current
    return isinstance(given, (list, tuple)) and list(given) == list(current)


class TypeView:
    """`batch["paper"]`: the fields of one node type or edge type, as attributes."""

    _batch: FieldAccess
    _store: Store

    def __init__(self, batch: FieldAccess, store: Store) -> None:
        object.__setattr__(self, "_batch", batch)
        object.__setattr__(self, "_store", store)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = self._batch._read(self._store, name)
        if value is MISSING:
            raise AttributeError(self._batch._lacks((self._store, name)))
        return value

    def __getitem__(self, name: str) -> Any:
        return self._batch._item((self._store, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._batch.set_field((self._store, name), value)

    def __delattr__(self, name: str) -> None:
        del self._batch[self._store, name]

    __setitem__, __delitem__ = __setattr__, __delattr__

    def __contains__(self, name: str) -> bool:
        return (self._store, name) in self._batch

    def __repr__(self) -> str:
        names = dict.fromkeys(key[1] for key in self._batch._current().schema.roles if key[0] == self._store)
        return f"<the {set_name(store_set(self._store))}: {', '.join(names)}>"
