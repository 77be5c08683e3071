"""Tell the user when the result of an edit rests on a guessed role."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from tdgraph.packed.keys import Key, SetKey, field_name, set_name
from tdgraph.packed.kinds import OBJECTS
from tdgraph.packed.model import Packed, Role, Schema
from tdgraph.packed.roles import USUAL_SHAPES, is_constant, usual_level

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def _declaration(key: Key, level: str, *more: str) -> str:
    name = ".".join(map(str, key[1:])) if key[0] is None else key
    return f"fields={{{name!r}: Field({', '.join((repr(level), *more))})}}"


def warn_once(schema: Schema, key: Key, message: str) -> None:
    """Warn at the user's own line, unless these graphs have had a warning for this field."""
    if key not in schema.warned:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)
        schema.warned.add(key)


def warn_of_level(schema: Schema, key: Key, chosen: SetKey, other: str) -> None:
    """The field went with the set `chosen`, and may belong to the level `other`."""
    warn_once(
        schema,
        key,
        f"{field_name(key)} was taken for a field of the {set_name(chosen)} by its size alone, and this result "
        f"depends on that. It could also be one of the {set_name((other, None))}. Declare its level, with "
        f"{_declaration(key, chosen[0])} or Field({other!r}).",
    )


def warn_if_fixed_shape(packed: Packed, key: Key) -> None:
    """Call this as the rows of a field are cut or moved. In graphs of one size, it may be a matrix of each graph."""
    role = packed.schema.roles[key]
    if role.guessed and not (role.varies or role.points_to) and len(packed):
        lengths = packed.lengths(role.set)
        if is_constant(lengths) and usual_level(key, lengths, packed.columns[key].shape[1:]) != role.set[0]:
            warn_of_level(packed.schema, key, role.set, "graph")


def warn_if_no_index(packed: Packed, key: Key) -> None:
    """Call this as a field is renumbered. If only its name makes it an index, it may be a label."""
    role, name = packed.schema.roles[key], str(key[-1])
    if not role.declared and "edge_index" not in name and (role.bounds == "warning" or "batch" in name):
        index = _declaration(key, role.set[0], f"points_to={role.points_to[0][1] or role.points_to[0][0]!r}")
        warn_once(
            packed.schema,
            key,
            f"{field_name(key)} was taken for an index by its name alone, and is renumbered. Declare it, with "
            f"{index}, or with Field({role.set[0]!r}) if it is no index.",
        )


def lists_rows(packed: Packed, key: Key, sets: Collection[SetKey]) -> bool:
    """Whether a field of Python values has, in each graph, an entry for each row of one of `sets`."""
    role = packed.schema.roles[key]
    if role.declared or role.kind is not OBJECTS or not len(packed):
        return False
    column = packed.columns[key]
    for lengths in map(packed.lengths, sets):
        if all(map(_has_length, column, lengths)):
            return key[-1] not in USUAL_SHAPES or usual_level(key, lengths, np.shape(column[0])[1:]) != "graph"
    return False


def _has_length(value: object, size: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (size,)
    return isinstance(value, (list, tuple)) and len(value) == size


def undecided(key: Key, role: Role) -> ValueError:
    """The error for an edit whose result depends on a guess."""
    chosen = (role.set,) * role.guessed + (() if role.bounds == "warning" or key[1] == "edge_index" else role.points_to)
    sets = " or the ".join(map(set_name, dict.fromkeys((*chosen, *role.alternatives))))
    return ValueError(
        f"{field_name(key)} could go with the {sets}, and this edit depends on which. "
        f"Declare it, with fields={{{key[1]!r}: Field(...)}} or with set_field()."
    )
