"""What is known of the fields' levels goes along with a `Data` or a `Batch`, whose own sizes may not tell.

It is kept as plain tuples in a private attribute, so that such an object still loads without tdgraph.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tdgraph.internals import pyg
from tdgraph.ops.segments import copy_of
from tdgraph.packed.field import Field, IfPresent, as_field
from tdgraph.packed.guesses import is_ambiguous
from tdgraph.packed.keys import EDGE, GRAPH, NODE, Key, SetKey
from tdgraph.packed.kinds import ROWS
from tdgraph.packed.model import Packed, Schema
from tdgraph.packed.roles import EDGE_NAMES, LABEL, MAIN_LEVELS, NODE_NAMES, fresh_set, is_constant, same

ATTRIBUTE = "_tdgraph_levels"
_TOLD_BY_NAME = NODE_NAMES | EDGE_NAMES

# For each field: its set, whether it is surely no value of one fixed shape, and the arguments of its `Field`, if any.
Levels = dict[Key, tuple[SetKey, bool, tuple[Any, ...] | None]]


def levels_of(schema: Schema) -> Levels:
    """Those that a field's name does not tell, and that are no tie."""
    levels: Levels = {}
    for key, role in schema.roles.items():
        if role.declared:
            field = as_field(key, role)
            levels[key] = role.set, True, (field.level, field.points_to, field.dim)
        elif key[1] in _TOLD_BY_NAME or role.points_to or role.alternatives or (key == LABEL and role.set == GRAPH):
            continue
        elif role.kind is ROWS:
            levels[key] = role.set, role.varies or not role.guessed, None
    return levels


def carried(graph: Any) -> Levels:
    return graph.__dict__.get(ATTRIBUTE, {})


def declared_in(levels: Levels) -> IfPresent:
    return IfPresent({key: Field(*arguments) for key, (_, _, arguments) in levels.items() if arguments})


def with_levels(packed: Packed, levels: Levels) -> Packed:
    """`packed` with its guesses settled by `levels`. One whose sizes no longer fit is ignored."""
    for key, (set_key, varies, _) in levels.items():
        role = packed.schema.roles.get(key)
        if role is None or not role.guessed or role.points_to:
            continue
        if role.set == set_key and not role.alternatives and (role.varies or not varies):
            continue
        settled = role._replace(set=set_key, alternatives=(), varies=set_key != GRAPH and (role.varies or varies))
        if role.set[0] not in MAIN_LEVELS and role.set != set_key:
            continue
        if set_key in packed.segments and same(packed.lengths(set_key), packed.lengths(role.set)):
            packed = packed.updated({key: settled})
        elif set_key[0] not in MAIN_LEVELS and is_constant(packed.lengths(role.set)):
            fresh = fresh_set(key, packed.segments)
            packed = packed.updated(
                {key: settled._replace(set=fresh)}, segments={fresh: copy_of(packed.segments[role.set])}
            )
    return packed


def learn(packed: Packed, levels: Levels) -> Packed:
    """As `with_levels`, for one batch of many. `levels` gains what its sizes prove."""
    packed = with_levels(packed, levels)
    for key, (set_key, varies, arguments) in levels_of(packed.schema).items():
        if not arguments and (varies or set_key[0] not in ("node", "edge")):
            levels[key] = set_key, varies, None
    return packed


def levels_in_storage(packed: Packed, graph: Any) -> Levels:
    """For one graph of an `InMemoryDataset`, whose tensors are views of those of all its graphs.

    A field that lies at the same rows as the nodes or the edges do, in a tensor as long as theirs, is one of theirs.
    One that lies elsewhere, in a tensor of equal shares, is a value of its graph.
    """
    if packed.schema.heterogeneous:
        return {}
    roles = {key: role for key, role in packed.schema.roles.items() if role.kind is ROWS and len(key) == 2}
    sizes = (packed.segments[NODE].total, packed.segments[EDGE].total)
    doubtful = [
        key
        for key, role in roles.items()
        if role.guessed and not (role.varies or role.points_to) and packed.segments[role.set].total in sizes
    ]
    if not doubtful:
        return {}
    (values,) = pyg.only_mappings([graph])
    places = {key: _place(values[key[1]], role.dim) for key, role in roles.items()}
    sets = {role.set: places[key] for key, role in roles.items() if places[key] and not role.guessed}
    one_row = [places[key] for key, role in roles.items() if role.set == GRAPH and not is_ambiguous(key, role)]
    levels: Levels = {}
    for key in doubtful:
        place, count = places[key], packed.segments[roles[key].set].total
        fitting = [set_key for set_key, size in zip((NODE, EDGE), sizes) if size == count]
        matching = [set_key for set_key in fitting if sets.get(set_key, place) == place]
        if place is None:
            continue
        start, rows, total = place
        if not (matching or start % rows or total % rows):
            levels[key] = GRAPH if rows == 1 else fresh_set(key, packed.segments), False, None
        elif len(matching) == 1 and matching[0] in sets:
            varies = start % rows or total % rows or any(other and other[2] * rows != total for other in one_row)
            if varies or rows > 1:
                levels[key] = matching[0], bool(varies), None
    return levels


def _place(view: Tensor, dim: int) -> tuple[int, int, int] | None:
    """Its first row and its number of rows within a longer tensor, and the rows of that one."""
    if type(view) is not Tensor or not view.numel() or view.is_meta:
        return None
    rows = view.shape[dim]
    total = view.untyped_storage().nbytes() // view.element_size() * rows // view.numel()
    return (view.storage_offset() // max(view.stride(dim), 1), rows, total) if total > rows else None
