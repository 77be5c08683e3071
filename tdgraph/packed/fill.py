"""`Field(fill=...)`: rows of one value for the graphs that lack a field, in the shape and type that the others have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops.segments import Segments, offsets_of
from tdgraph.packed.field import Fields, declared, has_fills, level_set
from tdgraph.packed.keys import NOTES, Key, field_name
from tdgraph.packed.kinds import NUMBERS, OBJECTS, objects
from tdgraph.packed.model import Packed, Role


def missing_field(key: Key, lacking: int, having: int) -> ValueError:
    name = key[1] if key[0] is None else key[:2]
    return ValueError(
        f"{field_name(key)} is missing in graph {lacking}, but graph {having} has it. To fill it in, declare "
        f"fields={{{name!r}: Field(level, fill=...)}}, in GraphBatch.from_pyg(), the loader or the writer."
    )


def fill_of(fields: Fields | None, key: Key) -> Any:
    field = declared(fields, key)
    return None if field is None else field.fill


def cannot_fill(key: Key) -> ValueError:
    return ValueError(f"{field_name(key[:2])} is sparse or nested, so it cannot be filled in. Give it to every graph.")


def rows_like(key: Key, like: Tensor, dim: int | None, count: int, fill: Any) -> Tensor:
    """`like` with `count` rows of `fill` along `dim`; or, without a `dim`, in its own shape."""
    try:
        value = torch.tensor(fill, dtype=like.dtype)
        fits = like.is_floating_point() or like.is_complex() or value.item() == fill
    except (TypeError, ValueError, RuntimeError, OverflowError):
        fits = False
    if not fits:
        raise ValueError(f"{field_name(key)} has the type {like.dtype}, which cannot hold fill={fill!r}")
    return like.new_full([count if at == dim else size for at, size in enumerate(like.shape)], fill)


def fillable(packed: Packed, model: Packed, fields: Fields | None) -> dict[Key, Role]:
    """The fields with a `fill` that `model` has and `packed` lacks. A type that it lacks altogether needs none."""
    schema, found = packed.schema, {}
    for key, role in model.schema.roles.items():
        if key in schema.roles or not role.kind.is_field or not (key[0] is None or key[0] in schema.stores):
            continue
        if (field := declared(fields, key)) is None or field.fill is None:
            continue
        if len(key) > 2 or not (role.kind.is_tensor or role.kind is OBJECTS):
            raise cannot_fill(key)
        if role.set != level_set(field.level, key, model.schema.stores, model.schema.heterogeneous):
            raise ValueError(
                f"{field_name(key)} is stored on another level than {field.level!r}, so it cannot be filled in. "
                f"Write the data set anew with fields=."
            )
        found[key] = role
    return found


def filled(packed: Packed, models: Iterable[Packed], fields: Fields | None) -> Packed:
    """`packed` with each of its `fillable` fields, in the place that it has among the model's."""
    for model in models:
        roles = fillable(packed, model, fields)
        if not roles:
            continue
        segments, columns = dict(packed.segments), dict(packed.columns)
        for key, role in roles.items():
            for set_key in {role.set, *role.points_to} - segments.keys():
                segments[set_key] = Segments(offsets_of(np.zeros(len(packed), np.int64)), packed.device)
            fill, count = fill_of(fields, key), segments[role.set].total
            if role.kind is OBJECTS:
                columns[key] = objects([fill] * count)
            else:
                columns[key] = rows_like(key, model.columns[key], role.dim, count, fill).to(packed.device)
        for notes in [(*key, NOTES) for key, role in roles.items() if role.kind is NUMBERS]:
            if notes in model.columns:
                roles[notes] = model.schema.roles[notes]
                columns[notes] = objects([fill_of(fields, notes[:-1])] * len(packed))
        roles |= packed.schema.roles
        roles = {key: roles[key] for key in (*model.schema.roles, *roles) if key in roles}
        columns = {key: columns[key] for key in roles if key in columns}
        packed = Packed(packed.schema.with_roles(roles), segments, columns)
    return packed


def filled_alike(parts: Sequence[Packed], fields: Fields | None) -> list[Packed]:
    """`parts`, each `filled` from the others."""
    if len(parts) < 2 or not has_fills(fields):
        return list(parts)
    models = {tuple(part.schema.roles): part for part in parts if len(part)}.values()
    return [filled(part, models, fields) for part in parts]
