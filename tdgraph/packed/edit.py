"""Add, replace and delete fields. Values come in PyG's layout, with indices that count through the batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.field import Field, level_set, target_sets
from tdgraph.packed.guesses import check_unambiguous, is_ambiguous, keeps_values, may_be_graph_level, undecided
from tdgraph.packed.indices import as_integers, check_indices, group_rows, outside_graph, renumbered, unshift
from tdgraph.packed.keys import GRAPH, NOTES, Key, SetKey, Store, field_name, set_name, store_set
from tdgraph.packed.kinds import OBJECTS, ROWS, objects
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import (
    EDGE_NAMES,
    NODE_NAMES,
    even_lengths,
    fitting_sets,
    fresh_set,
    is_constant,
    named_set,
    same,
    usual_level,
)
from tdgraph.packed.unchecked import normalize_sets


class Entry(NamedTuple):
    """A value for a field; None deletes it. `by_name` is what PyG's rules make of a new field's name."""

    value: Any
    by_name: Role = Role()
    field: Field | None = None


def assign(packed: Packed, entries: Mapping[Key, Entry]) -> Packed:
    """`packed` with these fields."""
    before, old, unseen = packed, packed.schema.roles, packed.schema.unseen
    given = {key: entry for key, entry in entries.items() if entry.value is not None}
    packed = _with_types(packed, [key[0] for key in given])
    sets = {*packed.segments, *(named_set(key, packed.schema.heterogeneous) for key in given)}
    sets |= {(entry.field.level, None) for entry in given.values() if entry.field and entry.field.points_to}
    roles = {key: _known_role(packed, key, entry, sets) for key, entry in given.items()}
    replaced = {key[:2] for key in entries}
    packed = packed.updated(without=[key for key in old if key[:2] in replaced])
    orders: dict[SetKey, Tensor | None] = {}
    for key in _in_order(roles):
        if isinstance(value := given[key].value, Tensor):
            packed = _assign_tensor(before, packed, key, given[key], roles[key], orders)
        else:
            packed = packed.updated({key: Role(kind=OBJECTS)}, {key: _objects(key, value, len(packed))})
    # The order of the fields stays as it was.
    kept = {key: packed.schema.roles[key] for key in (*old, *packed.schema.roles) if key in packed.schema.roles}
    packed = Packed(packed.schema.with_roles(kept), packed.segments, packed.columns)
    regrouped = {key for key, order in orders.items() if order is not None}
    return normalize_sets(packed, before).with_unseen(unseen - orders.keys() | regrouped)


def replace_values(packed: Packed, key: Key, value: Any) -> Packed | None:
    """What `assign` gives where a plain tensor replaces one with the same rows, and there is nothing to decide."""
    schema = packed.schema
    role = schema.roles.get(key)
    if (
        role is not None
        and role.kind is ROWS
        and type(value) is Tensor
        and not (role.points_to or schema.unseen or value.is_nested or (*key, NOTES) in schema.roles)
        and value.layout is torch.strided
        and _fits(packed, value, role)
        and value.device == packed.segments[role.set].ptr.device
    ):
        return Packed(schema, packed.segments, {**packed.columns, key: value})
    return None


def _assign_tensor(
    before: Packed, packed: Packed, key: Key, entry: Entry, role: Role | None, orders: dict[SetKey, Tensor | None]
) -> Packed:
    """One step of `assign`. `orders` gains each set that an index regroups, with the order of its rows."""
    value, unseen = entry.value, before.schema.unseen
    if value.device != packed.device:
        raise ValueError(f"{field_name(key)} is on {value.device}, but the batch is on {packed.device}")
    if role is not None and role.is_bounded:
        value = renumbered(as_integers(key, value), role, orders)
        for target in unseen.intersection(role.points_to) - orders.keys():
            raise _unseen_order(field_name(key), target)
    if role is not None and _defines_set(role) and role.set not in orders and _orders_its_set(packed, key, role):
        packed, orders[role.set] = _regroup(packed, key, value, role)
    elif role is None or not _fits(packed, value, role):
        role = _role_by_rows(packed, key, value, entry, role)
    if role.set not in packed.segments:
        packed = packed.updated(segments={role.set: _sizes(packed, even_lengths(value.shape[role.dim], len(packed)))})
    if role.guessed and not role.points_to:
        role = _checked_guess(before, packed, key, value, role, orders)
    if (order := orders.get(role.set)) is not None:
        value = value.index_select(role.dim, order)
    elif role.set in unseen and role.set not in orders:
        refuse_unseen_order(field_name(key), value.movedim(role.dim, 0), role.set)
    local = unshift(key, value, role, packed.segments) if role.points_to else value
    packed = packed.updated({key: role}, {key: local})
    check_indices(packed, [key])
    return packed


def _checked_guess(
    before: Packed, packed: Packed, key: Key, value: Tensor, role: Role, orders: Mapping[SetKey, Tensor | None]
) -> Role:
    """`role`, less the guesses that a new value refutes. Raise if it would lie elsewhere under one of the others."""
    rows, lengths = value.shape[role.dim], packed.lengths(role.set)
    stays = keeps_values(value, role.dim, orders.get(role.set)) if role.alternatives or not role.varies else True
    rivals = [rival for rival in role.alternatives if packed.segments[rival].total == rows and is_ambiguous(key, role)]
    for rival in rivals:
        if not (stays and same(packed.lengths(rival), lengths) and keeps_values(value, role.dim, orders.get(rival))):
            raise undecided(key, role)
        if rival in before.schema.unseen and rival not in orders:
            refuse_unseen_order(field_name(key), value.movedim(role.dim, 0), rival)
    if key in before.columns and role.set in orders and may_be_graph_level(before, key):
        old = before.lengths(before.schema.roles[key].set)
        if old.sum() != rows:
            role = role._replace(varies=True)
        elif not (stays and same(old, lengths)):
            raise undecided(key, role._replace(alternatives=(GRAPH,)))
    return role._replace(alternatives=tuple(rivals))


def _in_order(roles: Mapping[Key, Role | None]) -> list[Key]:
    """An index may change the rows of its set, so it goes before what joins that set or points to it."""
    waiting = {key: role for key, role in roles.items() if role is not None and _defines_set(role)}
    order: list[Key] = []
    while waiting:
        changing = {role.set for role in waiting.values()}
        ready = [key for key, role in waiting.items() if changing.isdisjoint(role.points_to)] or list(waiting)
        order.append(min(ready, key=lambda key: key[1] != "edge_index"))
        del waiting[order[-1]]
    return order + [key for key in roles if key not in order]


def _with_types(packed: Packed, stores: list[Store]) -> Packed:
    """`packed` with those of the edge types `stores` that are new, and no edges of them."""
    new = dict.fromkeys(store for store in stores if store not in packed.schema.stores)
    if not new:
        return packed
    segments = {store_set(store): _sizes(packed, np.zeros(len(packed), np.int64)) for store in new}
    schema = dataclasses.replace(packed.schema, stores=(*packed.schema.stores, *new))
    return Packed(schema, {**packed.segments, **segments}, packed.columns)


def without_type(packed: Packed, store: Store) -> Packed:
    """`packed` less a node type or an edge type, with all its fields."""
    rest = packed.updated(without=[key for key in packed.schema.roles if key[0] == store])
    for key, role in rest.schema.roles.items():
        if any(set_key[1] == store for set_key in (role.set, *role.points_to)):
            raise ValueError(f"{field_name(key)} depends on the type {store!r}. Delete it or its type first.")
    schema = dataclasses.replace(rest.schema, stores=tuple(other for other in rest.schema.stores if other != store))
    return Packed(schema, {key: rows for key, rows in rest.segments.items() if key[1] != store}, rest.columns)


def _objects(key: Key, value: Any, count: int) -> np.ndarray:
    if not isinstance(value, (list, tuple, np.ndarray)) or len(value) != count:
        size = f" of {len(value)}" if isinstance(value, (list, tuple, np.ndarray)) else ""
        raise ValueError(
            f"{field_name(key)} must be a tensor, or a list with a value for each of the {count} graphs, "
            f"not a {type(value).__name__}{size}"
        )
    return objects(value)


def _known_role(packed: Packed, key: Key, entry: Entry, sets: Container[SetKey | None]) -> Role | None:
    """The role from a declaration, from the field that is replaced, or from a known name."""
    value, field, schema, old = entry.value, entry.field, packed.schema, packed.schema.roles.get(key)
    if not isinstance(value, Tensor):
        if field and field.level != "graph":
            raise TypeError(f"{field_name(key)} must be a tensor, not a {type(value).__name__}")
        return None
    if not value.dim():
        raise ValueError(f"{field_name(key)} is a scalar. A field has a row for each node, edge or graph.")
    if field:
        role = _declared_role(schema, key, entry, field)
    elif old is not None and old.kind.is_tensor:
        role = old._replace(kind=old.kind.holding(value.dim()))
        column = packed.columns[key]
        is_counted = role.points_to and not role.bounds and column.dtype in (torch.int64, torch.int32)
        if is_counted and not outside_graph(column, old, packed.segments).any():
            role = role._replace(bounds="error")  # its class chose the increment, and so far it was an index
    elif named := named_set(key, schema.heterogeneous, sets):
        role = entry.by_name._replace(set=named)
    elif "edge_index" in key[1] and entry.by_name.points_to and len(key) == value.dim() == 2:
        role = entry.by_name._replace(set=fresh_set(key, packed.segments), bounds="error")
    else:
        return None
    for target in role.points_to:
        if target not in sets:
            raise ValueError(f"{field_name(key)} points to {target[0]!r}, but the batch has no such set")
    vectors = 2 if key[1] == "edge_index" else len(role.points_to)
    if vectors > 1 and role.points_to and (value.dim() != 2 or value.shape[1 - role.dim] != vectors):
        wanted = f"[{vectors}, n]" if role.dim else f"[n, {vectors}]"
        raise ValueError(f"{field_name(key)} must have the shape {wanted}, not {list(value.shape)}")
    return role


def _declared_role(schema: Schema, key: Key, entry: Entry, field: Field) -> Role:
    value = entry.value
    if not -value.dim() <= field.dim < value.dim():
        raise ValueError(f"{field_name(key)} has the shape {list(value.shape)}, with no dimension {field.dim}")
    context, dim = (key, schema.stores, schema.heterogeneous), field.dim % value.dim()
    level, targets = level_set(field.level, *context), target_sets(field.points_to, *context)
    shift_shape = () if len(targets) < 2 else (len(targets), 1) if dim else (1, len(targets))
    kind = entry.by_name.kind if level == GRAPH else ROWS
    return Role(level, dim, kind, targets, shift_shape, "markers" if targets else "", declared=True)


def _defines_set(role: Role | None) -> bool:
    """Whether the graph of each row of such a field can be read from its values."""
    return role is not None and bool(role.points_to and role.bounds) and role.set[0] not in ("node", "graph")


def _orders_its_set(packed: Packed, key: Key, role: Role) -> bool:
    """Whether the other fields of its set follow this index. Those of the edges follow `edge_index`."""
    if role.set[0] == "edge":
        return key[1] == "edge_index"
    return not any(other.set == role.set and other.points_to for other in packed.schema.roles.values())


def _fits(packed: Packed, value: Tensor, role: Role) -> bool:
    rows = packed.segments.get(role.set)
    return rows is not None and role.dim < value.dim() and value.shape[role.dim] == rows.total


def _sizes(packed: Packed, lengths: np.ndarray | None) -> Segments:
    assert lengths is not None
    return Segments(offsets_of(lengths), packed.device)


def _role_by_rows(packed: Packed, key: Key, value: Tensor, entry: Entry, known: Role | None) -> Role:
    role = entry.by_name
    binding = known is not None and (known.declared or key[1] in NODE_NAMES | EDGE_NAMES)
    if known is not None and binding:
        if known.set in packed.segments:
            raise ValueError(
                f"{field_name(key)} has the shape {list(value.shape)}, but the batch has "
                f"{packed.segments[known.set].total} {set_name(known.set)}"
            )
        if len(packed) == 1:
            return known
        raise ValueError(f"The batch has no set {known.set[0]!r}, and only an index, with points_to=, can start one")
    rows, store = value.shape[role.dim], key[0]
    sets = [
        candidate
        for candidate in packed.segments
        if candidate == GRAPH or (candidate[1] == store and role.kind.is_ragged)
    ]
    usual = "" if role.dim or role.points_to else usual_level(key, even_lengths(rows, len(packed)), value.shape[1:])
    fits = fitting_sets(key, {candidate: packed.lengths(candidate) for candidate in sets}, rows, usual)
    if len(fits) == 1:
        return role._replace(set=fits[0], guessed=fits[0] != GRAPH and is_constant(packed.lengths(fits[0])))
    if not fits and (len(packed) == 1 or usual == "graph"):
        return role._replace(set=fresh_set(key, packed.segments), guessed=True)
    if not fits:
        sizes = ", ".join(f"{packed.segments[candidate].total} {set_name(candidate)}" for candidate in sets)
        raise ValueError(f"{field_name(key)} has {rows} rows, but the batch has {sizes}")
    name = key[1] if store is None else key
    raise ValueError(
        f"{field_name(key)} has {rows} rows, as many as there are {' and '.join(map(set_name, fits))}. "
        f"Choose with set_field({name!r}, value, level={max(fits, key=GRAPH.__ne__)[0]!r}) or another level."
    )


def _regroup(packed: Packed, key: Key, value: Tensor, role: Role) -> tuple[Packed, Tensor | None]:
    """Give `role.set` the rows of the index `value`. Row i of its other fields goes with row i of `value`."""
    counts, order = group_rows(key, value, role, packed.segments)
    lengths, rows, roles = counts.cpu().numpy(), value.shape[role.dim], packed.schema.roles
    if role.set in packed.segments and order is None and same(lengths, packed.lengths(role.set)):
        return packed, None
    members = [other for other, other_role in roles.items() if other_role.set == role.set and other in packed.tensors()]
    if role.set in packed.segments:
        packed = check_unambiguous(packed, {role.set}, order if same(lengths, packed.lengths(role.set)) else None)
    for other, other_role in roles.items():
        if role.set in other_role.points_to or (other in members and other_role.points_to):
            raise ValueError(
                f"{field_name(other)} depends on the old {set_name(role.set)}, which {field_name(key)} replaces. "
                f"Delete it first, or give both to set_fields()."
            )
    if members and rows != packed.segments[role.set].total:
        raise ValueError(
            f"{field_name(key)} has {rows} {set_name(role.set)}, but {', '.join(map(field_name, members))} has "
            f"{packed.segments[role.set].total}. Give them all to set_fields() at once, or delete those first."
        )
    moved = {} if order is None else {k: packed.columns[k].index_select(roles[k].dim, order) for k in members}
    notes = [(*other, NOTES) for other in members]
    return packed.updated(columns=moved, segments={role.set: _sizes(packed, lengths)}, without=notes), order


def refuse_unseen_order(name: str, rows: Tensor, set_key: SetKey) -> None:
    if not torch.equal(rows, rows[:1].expand_as(rows)):
        raise _unseen_order(name, set_key)


def _unseen_order(name: str, set_key: SetKey) -> ValueError:
    return ValueError(
        f"The {set_name(set_key)} were regrouped by graph when their index was given, so {name} may count on "
        f"the wrong order. Give the index and its fields at once, as set_fields() does, or compute {name} from "
        f"the index as the batch now returns it."
    )
