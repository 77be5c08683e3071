"""Put groups of graphs end to end."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.indices import check_indices
from tdgraph.packed.model import (
    GRAPH,
    NOTES,
    TENSOR_FORMS,
    Key,
    Packed,
    Role,
    Schema,
    SetKey,
    field_name,
    objects,
    own_set,
)
from tdgraph.packed.roles import MAIN_LEVELS, Draft, decide

_DTYPE = operator.attrgetter("dtype")


def is_exact(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether promotion to `dtype` keeps the values. It can round only integers."""
    if tensor.dtype is dtype or tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta:
        return True
    promoted = tensor.to(dtype.to_real())
    fits = not promoted.is_floating_point() or bool((promoted.float() < 2.0**63).all())
    return fits and torch.equal(promoted.long(), tensor.long())


def has_exact_numbers(schema: Schema, key: Key) -> bool:
    """Whether the field's Python numbers are kept beside its tensor, so that rounding that loses nothing."""
    return schema.roles[key].form == "number" and (*key, NOTES) in schema.roles


def refuse_rounding(key: Key, tensors: Sequence[Tensor], dtype: torch.dtype, numbers: Sequence[int] | None) -> None:
    """Raise if joining `tensors` in their common `dtype` changes a value."""
    if (dtype.is_floating_point or dtype.is_complex) and len(set(map(_DTYPE, tensors))) > 1:
        for number, tensor in zip(numbers or itertools.count(), tensors):
            if not is_exact(tensor, dtype):
                raise ValueError(
                    f"{field_name(key)} has the type {tensor.dtype} in graph {number}, and another in other graphs. "
                    f"Their common type {dtype} would round some values."
                )


def concatenate(key: Key, tensors: Sequence[Tensor], dim: int, numbers: Sequence[int] | None = None) -> Tensor:
    """`torch.cat`, with errors that name the field and the graph: tensor i starts at graph `numbers[i]`."""
    joined = _concatenate(key, tensors, dim, numbers)
    try:
        refuse_rounding(key, tensors, joined.dtype, numbers)
    except ValueError:
        filled = {at: tensor for at, tensor in enumerate(tensors) if tensor.numel()}
        if len(filled) == len(tensors):
            raise
        # A value with no rows often has a careless type, which gets no say.
        return concatenate(key, list(filled.values()), dim, [numbers[at] if numbers else at for at in filled])
    return joined


def _concatenate(key: Key, tensors: Sequence[Tensor], dim: int, numbers: Sequence[int] | None) -> Tensor:
    if len(tensors) > 16 and tensors[0].dtype is torch.int64 and not tensors[0].is_contiguous():
        # Slices of a data set's `edge_index`, which NumPy joins twice as fast. It refuses whatever is unusual.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return torch.from_numpy(
                np.ascontiguousarray(np.concatenate(list(map(Tensor.numpy, tensors)), dim, casting="no"))
            )
    try:
        return torch.cat(list(tensors), dim)
    except (RuntimeError, IndexError) as error:
        # A value with no rows, such as the `edge_attr` of an edgeless graph, often has a careless shape.
        filled = [at for at, tensor in enumerate(tensors) if rows_of(tensor, dim)] or [0]
        first, numbers = tensors[filled[0]], numbers or range(len(tensors))
        for at in filled:
            tensor, this, that = tensors[at], f"{field_name(key)} of graph {numbers[at]}", f"graph {numbers[filled[0]]}"
            if _other_dims(tensor, dim) != _other_dims(first, dim):
                raise ValueError(f"{this} has shape {list(tensor.shape)}; {that} has {list(first.shape)}") from None
            if tensor.device != first.device:
                raise ValueError(f"{this} is on {tensor.device}; {that} is on {first.device}") from None
        if len(filled) == len(tensors):
            raise ValueError(f"{field_name(key)} cannot be concatenated: {error}") from error
        return _concatenate(key, [tensors[at] for at in filled], dim, [numbers[at] for at in filled])


def rows_of(tensor: Tensor, dim: int) -> int:
    """Its size along `dim`. One with too few dimensions has no rows if it is empty."""
    return tensor.shape[dim] if dim < tensor.dim() else min(tensor.numel(), 1)


def _other_dims(tensor: Tensor, dim: int) -> tuple[Any, ...]:
    return tensor.dim(), tensor.shape[:dim], tensor.shape[dim + 1 :]


def cat(parts: Sequence[Packed], numbers: list[int] | None = None) -> Packed:
    """All the graphs of `parts`, copied. Messages call each part's first graph by `numbers`."""
    given, parts = parts, reconcile(parts, numbers)
    first = parts[0]
    numbers = numbers or offsets_of(np.array([len(part) for part in parts])).tolist()
    columns: dict[Key, Any] = {}
    for key, column in first.columns.items():
        pieces = [part.columns[key] for part in parts]
        if isinstance(column, Tensor):
            join = _concatenate if has_exact_numbers(first.schema, key) else concatenate
            columns[key] = join(key, pieces, first.schema.roles[key].dim, numbers)
        else:
            columns[key] = np.concatenate(pieces)
    segments = {key: Segments(offsets_of(_lengths(parts, key)), first.device) for key in first.segments}
    joined = Packed(first.schema, segments, columns)
    for key, role in first.schema.roles.items():
        # One part's declaration makes an index of the others' values too.
        if role.bounds == "markers" and not all(part.schema.roles.get(key, role).declared for part in given):
            check_indices(joined, [key])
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
    lead, role = max(having, key=lambda pair: (_sureness(pair[1]), parts[pair[0]].segments[pair[1].set].total > 0))
    if role.form == "count":
        return Draft(key, None, role)
    if role.form == "notes" and len(having) < len(parts):
        forms = {part.schema.roles.get(key[:-1], Role()).form for part in parts}
        if forms == {"number"}:  # integers, which had no notes, become floats beside the others
            return Draft(key, [objects(part.columns.get(key, part.columns[key[:-1]]).tolist()) for part in parts], role)
        if "exotic" not in forms:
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
    if role.form not in TENSOR_FORMS:
        return Draft(key, columns, role)
    lengths = np.concatenate([_part_lengths(part, own and own.set) for part, own in zip(parts, roles)])
    if len(having) < len(parts) or any(other.form != role.form for _, other in having):
        role = role._replace(form="rows")
    targets: list[SetKey | np.ndarray] = list(role.points_to)
    for lane, target in enumerate(role.points_to):
        agreed = all(other.points_to == role.points_to for _, other in having) and target[0] in MAIN_LEVELS
        if not (agreed or role.declared):
            counted = [own.points_to[lane] if own and lane < len(own.points_to) else None for own in roles]
            targets[lane] = np.concatenate([_part_lengths(part, own) for part, own in zip(parts, counted)])
    # Only a declaration must fit the other parts. A role that came from a name or a shape gives way.
    pinned = role.declared and (role.set != GRAPH or len(having) == len(parts))
    role = role._replace(set=role.set if pinned else GRAPH, declared=pinned, guessed=False, rivals=(), points_to=())
    return Draft(key, columns, role, lengths if role.form == "rows" else None, tuple(targets))


def _sureness(role: Role) -> tuple[bool, bool, bool]:
    return role.declared, bool(role.points_to), not role.guessed


def _compatible(lead: Role, other: Role, rows: int) -> bool:
    if lead.form not in TENSOR_FORMS or other.form not in TENSOR_FORMS:
        return lead.form == other.form
    if other.declared and (lead.set, lead.points_to) != (other.set, other.points_to):
        return False
    return lead.dim == other.dim or not rows


def _describe(role: Role) -> str:
    if role.form not in TENSOR_FORMS:
        return "Python values" if role.form == "object" else "sparse or other special values"
    target = f", pointing to {role.points_to[0][0]!r}" if role.points_to else ""
    return f"level {role.set[0]!r}, dimension {role.dim}{target}"


def _stand_in(key: Key, part: Packed, model: Any, role: Role, number: int, other: int) -> Any:
    """The column of a part that lacks the field, which it may only if it has nothing of that type."""
    store = key[0]
    if store is None or _part_lengths(part, own_set(store)).any() or role.form in ("exotic", "notes"):
        raise ValueError(f"{field_name(key)} is missing in graph {number}, but graph {other} has it")
    return model.narrow(role.dim, 0, 0).detach() if isinstance(model, Tensor) else objects([None] * len(part))
