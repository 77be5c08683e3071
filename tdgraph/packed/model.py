"""The data model.

A graph is a few ragged *sets*: its nodes, its edges, perhaps faces, and itself, which has one row. Each field
belongs to one set. `Packed` holds B graphs as one column a field and one `Segments` a set. For a graph with
x = [1, 2] and the edge 0->1, followed by one with x = [10, 20, 30] and the edges 0->1 and 1->2:

    segments   node [0, 2, 5]    edge [0, 1, 3]    graph [0, 1, 2]
    x          [1, 2, 10, 20, 30]                  on nodes
    edge_index [[0, 0, 1], [1, 1, 2]]              on edges, along dim 1, pointing to nodes

Indices are graph-local, so no reordering or joining of graphs can leave one stale. PyG's
[[0, 2, 3], [1, 3, 4]] is made on the way out, by adding the offsets of the set that they point to.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NewType

import numpy as np
import torch
from torch import Tensor

from tdgraph.ops.segments import Segments, host_lengths, host_offsets
from tdgraph.packed.keys import GRAPH, Key, SetKey, Store
from tdgraph.packed.keys import Item as Item  # pickles of version 0.1.0 look for it here
from tdgraph.packed.kinds import ROWS, Kind, kind_named


class Role(NamedTuple):
    """What was decided about a field on the way in.

    Attributes:
        set: the set that it has one row for each member of.
        dim: the dimension of those rows.
        kind: what its values are: see kinds.py.
        points_to: for an index, the set that it counts in; or one for each slice of its other dimension.
        shift_shape: the shape of one graph's increment, as PyG's `__inc__` gives it.
        bounds: what an index outside its graph means. "error"; "markers": an error unless negative;
            "warning": only its name makes it an index, so an error once it is shifted;
            "": nothing, since its class chose the increment.
        declared: the user gave the set.
        guessed: the set was chosen by the number of rows alone.
        alternatives: other sets that would have fitted that guess, or that of `points_to`.
        varies: its rows were seen to differ in number, so it is no value of one fixed shape for each graph.
    """

    set: SetKey = GRAPH
    dim: int = 0
    kind: Kind = ROWS
    points_to: tuple[SetKey, ...] = ()
    shift_shape: tuple[int, ...] = ()
    bounds: Literal["error", "markers", "warning", ""] = ""
    declared: bool = False
    guessed: bool = False
    alternatives: tuple[SetKey, ...] = ()
    varies: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether it is surely an index, which must stay within its graph."""
        return self.bounds in ("error", "markers")


@dataclass(frozen=True)
class Schema:
    """All that a group of graphs has in common. It is never changed, and so is shared freely.

    Attributes:
        unseen: the sets whose rows were regrouped by graph, into an order that the user has not looked at since.
        infos: the `info` of each data set that these graphs came from. Saving merges them.
    """

    data_class: type
    stores: tuple[Store, ...]
    roles: dict[Key, Role]
    heterogeneous: bool = False
    unseen: frozenset[SetKey] = dataclasses.field(default=frozenset(), compare=False)
    infos: tuple[Mapping[Any, Any], ...] = dataclasses.field(default=(), compare=False, repr=False)

    def with_roles(self, roles: dict[Key, Role]) -> Schema:
        return Schema(self.data_class, self.stores, roles, self.heterogeneous, self.unseen, self.infos)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has each role as a tuple in the order above, with its kind by name."""
        roles = {key: role._replace(kind=role.kind.name) for key, role in self.roles.items()}  # type: ignore[arg-type]
        return {**self.__dict__, "roles": roles}

    def __setstate__(self, state: dict[str, Any]) -> None:
        roles = {key: role._replace(kind=kind_named(role.kind)) for key, role in state["roles"].items()}
        self.__dict__.update(state, roles=roles)

    def __deepcopy__(self, memo: Any) -> Schema:
        return self


@dataclass
class Packed:
    """B graphs. A column is a tensor in PyG's layout, or a NumPy array of B Python values.

    Functions return a new `Packed` and leave their argument as it was.
    """

    schema: Schema
    segments: dict[SetKey, Segments]
    columns: dict[Key, Any]

    def __len__(self) -> int:
        return len(self.segments[GRAPH])

    @property
    def device(self) -> torch.device:
        return self.segments[GRAPH].ptr.device

    def lengths(self, set_key: SetKey) -> np.ndarray:
        return host_lengths(self.segments[set_key])

    def offsets(self, set_key: SetKey) -> np.ndarray:
        return host_offsets(self.segments[set_key])

    def tensors(self) -> dict[Key, Tensor]:
        return {key: column for key, column in self.columns.items() if isinstance(column, Tensor)}

    def with_unseen(self, unseen: Iterable[SetKey]) -> Packed:
        if (unseen := frozenset(unseen)) == self.schema.unseen:
            return self
        return Packed(dataclasses.replace(self.schema, unseen=unseen), self.segments, self.columns)

    def with_infos(self, infos: Iterable[Mapping[Any, Any]]) -> Packed:
        distinct = tuple({id(info): info for info in infos if info}.values())
        if not distinct and not self.schema.infos:
            return self
        return Packed(dataclasses.replace(self.schema, infos=distinct), self.segments, self.columns)

    def updated(
        self,
        roles: Mapping[Key, Role] | None = None,
        columns: Mapping[Key, Any] | None = None,
        segments: dict[SetKey, Segments] | None = None,
        without: Iterable[Key] = (),
    ) -> Packed:
        """A copy with these entries added or replaced, and the fields `without` removed."""
        schema, gone = self.schema, set(without)
        columns = {**self.columns, **(columns or {})}
        if roles or gone:
            kept = {key: role for key, role in {**schema.roles, **(roles or {})}.items() if key not in gone}
            schema = schema.with_roles(kept)
            columns = {key: column for key, column in columns.items() if key not in gone}
        return Packed(schema, {**self.segments, **(segments or {})}, columns)


# A `Packed` whose indices count through all its graphs, as PyG's do. Nothing else holds its segments.
Flat = NewType("Flat", Packed)
