"""Refuse an edit whose result rests on a guessed role."""

from __future__ import annotations

from collections.abc import Collection, Set

import numpy as np
import torch
from torch import Tensor

from tdgraph.packed.keys import GRAPH, Key, SetKey, field_name, set_name, steps
from tdgraph.packed.kinds import OBJECTS
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import LABEL, MAIN_LEVELS, USUAL_LEVELS, USUAL_SHAPES, is_constant, usual_level


def declaration(key: Key, level: str, *more: str) -> str:
    name = ".".join(steps(key)) if key[0] is None else key
    return f"fields={{{name!r}: Field({', '.join((repr(level), *more))})}}"


def undecided(key: Key, role: Role) -> ValueError:
    """The error for an edit whose result depends on a guess."""
    chosen = (role.set,) * role.guessed + (() if role.bounds == "warning" or key[1] == "edge_index" else role.points_to)
    sets = list(dict.fromkeys((*chosen, *role.alternatives)))
    if role.points_to and role.bounds != "warning":
        choices = declaration(key, role.set[0], "points_to=...")
    else:
        first, *others = dict.fromkeys(level if level in MAIN_LEVELS else "graph" for level, _ in sets)
        choices = " or ".join([declaration(key, first), *(f"Field({level!r})" for level in others)])
    return ValueError(
        f"{field_name(key)} could go with the {' or the '.join(map(set_name, sets))}, and this edit depends on which. "
        f"Declare it, with {choices}, in GraphBatch.from_pyg() or in the loader. "
        f"A name that starts with 'node_' or 'edge_' also tells its level."
    )


def only_named_an_index(key: Key, role: Role, fault: str) -> ValueError:
    """The error for a field such as `class_index`, which may be a label."""
    index = declaration(key, role.set[0], f"points_to={role.points_to[0][1] or role.points_to[0][0]!r}")
    level = role.set[0] if role.set[0] in MAIN_LEVELS else "graph"
    return ValueError(
        f"{fault}. Only its name makes it an index. Declare it, with {declaration(key, level)} to keep its values, "
        f"or with {index} if it is an index."
    )


def refuse_renumbering(key: Key, role: Role) -> None:
    """Call this if renumbering changes a field's values."""
    name = str(key[-1])
    if not role.declared and "edge_index" not in name and (role.bounds == "warning" or "batch" in name):
        raise only_named_an_index(key, role, f"{field_name(key)} would be renumbered")


def is_ambiguous(key: Key, role: Role) -> bool:
    """Whether another set fits as well. A `y` with one row for each graph is that graph's."""
    return bool(role.alternatives) and (key != LABEL or role.set != GRAPH)


def may_be_graph_level(packed: Packed, key: Key) -> bool:
    """Whether a field that was guessed to be one of nodes or edges may be a vector or a matrix of each graph.

    Sizes cannot tell while all the graphs have the same. A field of a node type or an edge type is not in doubt.
    """
    role = packed.schema.roles[key]
    if not role.guessed or role.varies or role.points_to or role.set == GRAPH or key[0] is not None or not len(packed):
        return False
    lengths, column = packed.lengths(role.set), packed.columns[key]
    if USUAL_LEVELS.get(key[-1]) == role.set[0] or not is_constant(lengths) or not lengths[0]:
        return False
    if USUAL_SHAPES.get(key[-1]):  # not in the shape that a graph's has, as a stress for each atom
        return False
    if lengths[0] <= 3:  # as a vector or a matrix in space
        return True
    if key == LABEL:  # labels of nodes are classes or have columns, where a graph's targets are a floating vector
        return role.set[0] != "node" or (column.dim() == 1 and column.is_floating_point())
    return not (str(key[-1]).endswith("mask") or key[-1] in ("time", "color", "colors", "rgb"))


def keeps_values(values: Tensor, dim: int, order: Tensor | None) -> bool:
    """Whether `values` are the same with their rows in this `order`."""
    if order is None:
        return True
    moved = values.index_select(dim, order.to(values.device))
    return bool(torch.all((moved == values) | ((moved != moved) & (values != values))))


def check_unambiguous(packed: Packed, sets: Set[SetKey], order: Tensor | None = None) -> Packed:
    """Raise for a field that may or may not have to follow the rows of `sets`, which are about to change.

    Args:
        order: the new order of the rows, if each graph keeps its number of them.
    """
    settled = {}
    for key, role in packed.schema.roles.items():
        if role.kind is OBJECTS:
            if lists_rows(packed, key, sets) and (order is None or (order.diff() < 1).any()):
                raise ValueError(
                    f"{field_name(key)} is no tensor, but has an entry for each of the rows that this edit changes, "
                    f"so it cannot follow them. Make it a tensor, delete it, or keep it as it is with "
                    f"{declaration(key, 'graph')}."
                )
            continue
        if is_ambiguous(key, role) and not sets.isdisjoint((role.set, *role.points_to, *role.alternatives)):
            doubt = role
        elif not role.guessed or role.varies or role.set not in sets or key[-1] in USUAL_LEVELS:
            continue
        elif may_be_graph_level(packed, key):
            doubt = role._replace(alternatives=(GRAPH,))
        else:
            settled[key] = role._replace(varies=True)  # the new sizes may no longer tell
            continue
        if order is None or role.points_to or not keeps_values(packed.columns[key], role.dim, order):
            raise undecided(key, doubt)
    return packed.updated(settled) if settled else packed


def lists_rows(packed: Packed, key: Key, sets: Collection[SetKey]) -> bool:
    """Whether a field of Python values has, in each graph, an entry for each row of one of `sets`."""
    if packed.schema.roles[key].declared or not len(packed):
        return False
    column = packed.columns[key]
    for lengths in map(packed.lengths, sets):
        if all(map(_has_length, column, lengths)) and lengths.any():
            return key[-1] not in USUAL_SHAPES or usual_level(key, lengths, np.shape(column[0])[1:]) != "graph"
    return False


def _has_length(value: object, size: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (size,)
    return isinstance(value, (list, tuple)) and len(value) == size
