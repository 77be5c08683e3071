"""`Field`: a role that the user declares, and how names in declarations find their fields and sets."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tdgraph.packed.keys import GRAPH, Key, SetKey, Store, field_name, steps, store_set
from tdgraph.packed.model import Role, Schema


@dataclass(frozen=True)
class Field:
    """Declares the role of a field: which level it belongs to, and whether it holds indices.

    `fields=` is a dict of them by name. In heterogeneous graphs a key may also be `(type, name)`. An unknown name is
    an error.

    Without a declaration, the first rule that applies gives the level: a known name (`x`, `pos`, `z`, `node_*`,
    `edge_*`, `face`), if the sizes fit; "graph", if every graph has one row; the only set whose sizes match; or else a
    new set for that field. A few well-known names break ties. A class's `__inc__` and `__cat_dim__` are followed.

    Args:
        level: "node", "edge", "graph", or the name of a further set. For "graph", values of shape [1, ...] are
            concatenated, and any other shape is stacked.
        points_to: for a field of indices, what they refer to: "node", "edge", a further set, a node type or an edge
            type. A pair of those gives one for each row of a [2, n] index. Negative values, such as -1 for "none",
            are never shifted.
        dim: the dimension that has one entry for each member of `level`.
        fill: a graph that lacks the field gets rows of this value, such as NaN, in the shape and type that the other
            graphs have. It holds for the call that it is given to: it is no part of the role, and is not saved.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from tdgraph import Field, GraphBatch
        >>> tree = Data(x=torch.ones(3, 1), parent=torch.tensor([-1, 0, 0]))
        >>> GraphBatch.from_pyg([tree, tree], fields={"parent": Field("node", points_to="node")}).parent
        tensor([-1,  0,  0, -1,  3,  3])
    """

    level: str
    points_to: str | tuple[Any, ...] | None = None
    dim: int = 0
    fill: Any = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.level, str) or not self.level:
            raise TypeError(f"level must be 'node', 'edge', 'graph' or the name of a set, not {self.level!r}")
        if not isinstance(self.points_to, (str, tuple, type(None))):
            raise TypeError(f"points_to must be the name of a set or a tuple of them, not {self.points_to!r}")
        if not isinstance(self.dim, int):
            raise TypeError(f"dim must be an int, not {self.dim!r}")
        if not isinstance(self.fill, (numbers.Number, str, type(None))):
            raise TypeError(f"fill must be a number or a string, not {self.fill!r}")
        if self.points_to and self.fill is not None and not (isinstance(self.fill, int) and self.fill < 0):
            raise ValueError(f"The fill of an index must be a negative int, which points nowhere, not {self.fill!r}")


Fields = Mapping[Any, Field]


class IfPresent(dict[Any, Field]):
    """Declarations for a few graphs of many, which may lack a type and so its fields."""


def _spellings(key: Key) -> list[Any]:
    """The ways to name a field, from the most exact to a bare name that stands for every type."""
    whole, top = steps(key), steps(key[:2])
    return [key, whole, ".".join(whole), key[:2], top, key[1]]


def declared(fields: Fields | None, key: Key) -> Field | None:
    """The declaration for `key`, if any."""
    if fields:
        for name in _spellings(key):
            if name in fields:
                return unless_restated(key, fields[name])
    return None


def unless_restated(key: Key, field: Field | None) -> Field | None:
    """`Field("edge")` for `edge_index` says nothing new, and must not make it a field that is not shifted."""
    restated = key[1:] == ("edge_index",) and isinstance(field, Field) and field.level == "edge" and not field.points_to
    return None if restated else field


def has_fills(fields: Fields | None) -> bool:
    return any(getattr(field, "fill", None) is not None for field in fields.values()) if fields else False


def unfilled(fields: Fields, keys: Iterable[Key]) -> list[Any]:
    """The names in `fields` that have a `fill`, and stand for none of `keys`."""
    known = {name for key in keys for name in _spellings(key)}
    return [name for name, field in fields.items() if field.fill is not None and name not in known]


def check_declarations(fields: Fields | None, keys: Iterable[Key], *, are_all: bool = False) -> None:
    """Raise unless each entry of `fields` is a `Field` for one of `keys`.

    Args:
        are_all: no further graphs will come, which might have a field with a `fill`.
    """
    if not fields:
        return
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{name!r}] must be a Field, such as Field('node'), not {field!r}")
    keys = list(keys)
    known = {name for key in keys for name in _spellings(key)}
    unknown = [name for name, field in fields.items() if name not in known and (are_all or field.fill is None)]
    if unknown and not isinstance(fields, IfPresent):
        names = ", ".join(dict.fromkeys(field_name(key[:2]) for key in keys))
        raise ValueError(f"fields= names {', '.join(map(repr, unknown))}, but the graphs' fields are {names}")


def level_set(level: str, key: Key, stores: tuple[Store, ...], heterogeneous: bool) -> SetKey:
    """The set that `level` means for the field `key`."""
    store = key[0]
    if level == "graph":
        return GRAPH
    if level not in ("node", "edge"):
        return store_set(level) if level in stores else (level, None)
    if heterogeneous and (store is None or store_set(store)[0] != level):
        raise ValueError(f"{field_name(key)} belongs to no {level} type, so {level!r} does not say which {level}s")
    return (level, store)


def target_sets(points_to: Any, key: Key, stores: tuple[Store, ...], heterogeneous: bool) -> tuple[SetKey, ...]:
    """The sets that `Field.points_to` means for the field `key`."""
    if points_to is None:
        return ()
    if points_to == "node" and isinstance(key[0], tuple):
        source, _, destination = key[0]
        return (store_set(source),) if source == destination else (store_set(source), store_set(destination))
    names = (points_to,) if isinstance(points_to, str) or points_to in stores else points_to
    return tuple(
        store_set(name) if isinstance(name, tuple) else level_set(name, key, stores, heterogeneous) for name in names
    )


def as_field(key: Key, role: Role) -> Field:
    """The declaration that gives `role` to `key`."""

    def name(set_key: SetKey) -> Any:
        return set_key[1] if set_key[0] in ("node", "edge") and set_key[1] is not None else set_key[0]

    targets = tuple(map(name, role.points_to))
    level = role.set[0] if role.set[1] == key[0] else name(role.set)
    return Field(level, targets[0] if len(targets) == 1 else targets or None, role.dim)


def declarations(schema: Schema) -> IfPresent:
    """What was declared for `schema`, for graphs that are to join it."""
    return IfPresent({key: as_field(key, role) for key, role in schema.roles.items() if role.declared})


def with_defaults(fields: Fields | None, defaults: Fields) -> Fields | None:
    """`fields`, and the `declarations` of stored graphs for what it leaves open."""
    more = {key: field for key, field in defaults.items() if not declared(fields, key)}
    return IfPresent({**(fields or {}), **more}) if more else fields
