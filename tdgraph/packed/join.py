"""Put groups of graphs end to end."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.fill import missing_field
from tdgraph.packed.indices import check_indices
from tdgraph.packed.keys import GRAPH, NOTES, Key, SetKey, field_name, store_set
from tdgraph.packed.kinds import FIELD_NOTES, NUMBERS, ROWS, SPARSE, objects
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import MAIN_LEVELS, Draft, decide, is_constant


def has_exact_numbers(schema: Schema, key: Key) -> bool:
    """Whether the field's Python numbers are kept beside its tensor, so that rounding that loses nothing."""
    return schema.roles[key].kind is NUMBERS and (*key, NOTES) in schema.roles


def cat(parts: Sequence[Packed], numbers: list[int] | None = None) -> Packed:
    """All the graphs of `parts`, copied. Messages call each part's first graph by `numbers`."""
    given, parts = parts, reconcile(parts, numbers)
    first = parts[0]
    numbers = numbers or offsets_of(np.array([len(part) for part in parts])).tolist()
    columns, roles = {}, first.schema.roles
    for key in first.columns:
        pieces = [part.columns[key] for part in parts]
        columns[key] = roles[key].kind.join(key, pieces, roles[key].dim, numbers, (*key, NOTES) in roles)
    segments = {key: Segments(offsets_of(_lengths(parts, key)), first.device) for key in first.segments}
    joined = Packed(first.schema, segments, columns)
    varying = {}
    for key, role in first.schema.roles.items():
        # One part's declaration makes an index of the others' values too.
        if role.bounds == "markers" and not all(part.schema.roles.get(key, role).declared for part in given):
            check_indices(joined, [key])
        elif role.guessed and not role.varies and role.set != GRAPH and not is_constant(joined.lengths(role.set)):
            varying[key] = role._replace(varies=True)
    joined = joined.updated(varying) if varying else joined
    joined = joined.with_infos(info for part in given for info in part.schema.infos)
    return joined.with_unseen(key for part in given for key in part.schema.unseen)


def _lengths(parts: Sequence[Packed], key: SetKey | None) -> np.ndarray:
    return np.concatenate([_part_lengths(part, key) for part in parts])


def _part_lengths(part: Packed, key: SetKey | None) -> np.ndarray:
    return part.lengths(key) if key is not None and key in part.segments else np.zeros(len(part), np.int64)


def reconcile(parts: Sequence[Packed], numbers: list[int] | None = None) -> Sequence[Packed]:
    """The parts that have graphs, with one schema. Guesses that disagree are made again on all of them."""
    parts = [part for part in parts if len(part)] or [max(parts, key=lambda part: len(part.columns))]
    first = parts[0]
    starts = offsets_of(np.array([len(part) for part in parts])).tolist()
    numbers = numbers or starts
    for number, part in zip(numbers, parts):
        if part.device != first.device:
            raise ValueError(f"graph {number} is on {part.device}; graph {numbers[0]} is on {first.device}")
        if part.schema.heterogeneous != first.schema.heterogeneous:
            raise ValueError(f"Of graph {numbers[0]} and graph {number}, only one is heterogeneous")
    if all(part.schema == first.schema and part.segments.keys() == first.segments.keys() for part in parts):
        return parts

    keys = dict.fromkeys(key for part in parts for key in part.schema.roles)
    drafts = [draft for key in keys if (draft := _draft(key, parts, numbers))]
    main = dict.fromkeys(key for part in parts for key in part.segments if key[0] in MAIN_LEVELS)
    roles, sizes = decide(drafts, {key: _lengths(parts, key) for key in main}, first.schema.heterogeneous)
    stores = tuple(dict.fromkeys(store for part in parts for store in part.schema.stores))
    schema = dataclasses.replace(first.schema, stores=stores, roles=roles)
    return [
        Packed(
            schema,
            {key: Segments(offsets_of(size[start : start + len(part)]), first.device) for key, size in sizes.items()},
            {draft.key: draft.values[at] for draft in drafts if draft.values},
        )
        for at, (start, part) in enumerate(zip(starts, parts))
    ]


def _draft(key: Key, parts: Sequence[Packed], numbers: list[int]) -> Draft | None:
    """What the parts say of one field. Its `values` is the list of their columns."""
    roles = [part.schema.roles.get(key) for part in parts]
    having = [(at, role) for at, role in enumerate(roles) if role is not None]
    # The surest part leads: one with a declaration, then one that did not guess, then one that has rows.
    lead, role = max(having, key=lambda pair: (_confidence(pair[1]), parts[pair[0]].segments[pair[1].set].total > 0))
    if not role.kind.has_column:
        return Draft(key, None, role)
    if role.kind is FIELD_NOTES and len(having) < len(parts):
        kinds = {part.schema.roles.get(key[:-1], Role()).kind for part in parts}
        if kinds == {NUMBERS}:  # integers, which had no notes, become floats beside the others
            return Draft(key, [objects(part.columns.get(key, part.columns[key[:-1]]).tolist()) for part in parts], role)
        if SPARSE not in kinds:
            return None
    model = parts[lead].columns[key]
    columns = [
        _stand_in(key, part, model, role, numbers[at], numbers[lead]) if roles[at] is None else part.columns[key]
        for at, part in enumerate(parts)
    ]
    for at, other in having:
        if not _compatible(role, other, parts[at].segments[other.set].total):
            raise ValueError(
                f"{field_name(key)} has different roles in graph {numbers[lead]} ({_describe(role)}) and in "
                f"graph {numbers[at]} ({_describe(other)}). Declare it alike in both, with fields=."
            )
    return _tensor_draft(key, parts, columns, role) if role.kind.is_tensor else Draft(key, columns, role)


def _tensor_draft(key: Key, parts: Sequence[Packed], columns: list[Tensor], role: Role) -> Draft:
    """`role` is that of the surest part."""
    roles = [part.schema.roles.get(key) for part in parts]
    having = [part_role for part_role in roles if part_role is not None]
    lengths = np.concatenate(
        [_part_lengths(part, part_role and part_role.set) for part, part_role in zip(parts, roles)]
    )
    if len(having) < len(parts) or any(other.kind != role.kind for other in having):
        role = role._replace(kind=ROWS)
    targets: list[SetKey | np.ndarray] = list(role.points_to)
    for which, target in enumerate(role.points_to):
        agreed = all(other.points_to == role.points_to for other in having) and target[0] in MAIN_LEVELS
        if not (agreed or role.declared):
            counted = [
                part_role.points_to[which] if part_role and which < len(part_role.points_to) else None
                for part_role in roles
            ]
            targets[which] = np.concatenate([_part_lengths(part, part_role) for part, part_role in zip(parts, counted)])
    # Only a declaration must fit the other parts. A role that came from a name or a shape gives way.
    pinned = role.declared and (role.set != GRAPH or len(having) == len(parts))
    role = role._replace(
        set=role.set if pinned else GRAPH, declared=pinned, guessed=False, alternatives=(), points_to=()
    )
    return Draft(key, columns, role, lengths if role.kind.is_ragged else None, tuple(targets))


def _confidence(role: Role) -> tuple[bool, bool, bool]:
    return role.declared, bool(role.points_to), not role.guessed


def _compatible(lead: Role, other: Role, rows: int) -> bool:
    if not lead.kind.is_tensor or not other.kind.is_tensor:
        return lead.kind == other.kind
    if other.declared and (lead.set, lead.points_to) != (other.set, other.points_to):
        return False
    return lead.dim == other.dim or not rows


def _describe(role: Role) -> str:
    if not role.kind.is_tensor:
        return role.kind.description
    target = f", pointing to {role.points_to[0][0]!r}" if role.points_to else ""
    return f"level {role.set[0]!r}, dimension {role.dim}{target}"


def _stand_in(key: Key, part: Packed, model: Any, role: Role, number: int, other: int) -> Any:
    """The column of a part that lacks the field, which it may only if it has nothing of that type."""
    store = key[0]
    if store is None or _part_lengths(part, store_set(store)).any() or not role.kind.is_optional:
        raise missing_field(key, number, other)
    return role.kind.blank(model, role.dim, 0 if role.kind.is_tensor else len(part))
