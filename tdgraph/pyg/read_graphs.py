"""Pack separate graphs. This is the one reader that visits each graph: a few short passes for each field."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from tdgraph.internals import pyg
from tdgraph.packed.field import Fields, check_declarations, declared, has_fills, level_set, with_defaults
from tdgraph.packed.fill import cannot_fill, fill_of, missing_field, rows_like
from tdgraph.packed.keys import GRAPH, NOTES, Item, Key, SetKey, Store, field_name, rule_name, store_set
from tdgraph.packed.kinds import (
    FIELD_NOTES,
    NODE_COUNT,
    NUMBERS,
    OBJECTS,
    ROWS,
    SPARSE,
    STACKED,
    objects,
    wrapper_notes,
)
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import Draft, Lengths, named_set, node_anchor
from tdgraph.packed.tensors import concatenate, refuse_rounding, rows_of
from tdgraph.pyg import levels, rules
from tdgraph.pyg.assemble import assemble, declares_nodes

_READERS = {
    ("ase", "Atoms"): "an ASE Atoms. Make graphs of such with tdgraph.io.read_structures(atoms).",
    ("rdkit", "Mol"): "an RDKit Mol. Read its file with tdgraph.io.read_molecules(path), or call PyG's from_rdmol.",
}


def refuse_chemistry(value: Any, called: str) -> None:
    """Raise for an object of ASE or RDKit. They are known by name, so that neither library is imported."""
    for kind in type(value).__mro__:
        if advice := _READERS.get((kind.__module__.partition(".")[0], kind.__name__)):
            raise TypeError(f"{called} is {advice}")


def as_graph(sample: Any, number: int) -> Any:
    """A PyG graph from one, from a mapping of its fields, or from an object with `to_dict()`."""
    if isinstance(sample, pyg.GRAPH_CLASSES):
        return sample
    if isinstance(sample, BaseData):
        raise TypeError(f"graph {number} is a {type(sample).__name__}; only Data and HeteroData can be packed")
    refuse_chemistry(sample, f"graph {number}")
    fields = sample if isinstance(sample, Mapping) or not hasattr(sample, "to_dict") else sample.to_dict()
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"graph {number} is a {type(sample).__name__}; expected Data, HeteroData, a mapping of fields, "
            f"or an object with to_dict()"
        )
    if "_global_store" in fields or any(isinstance(name, tuple) for name in fields):
        return HeteroData.from_dict(dict(fields))
    return Data().update(fields)


def read_graphs(
    graphs: Sequence[Any],
    fields: Fields | None = None,
    exclude: Collection[str] = (),
    numbers: Sequence[int] | None = None,
) -> Packed:
    """A copy of PyG `graphs`, less the fields `exclude`. Messages call the graphs by `numbers`."""
    if not graphs:
        return assemble(Data, [None], 0, [], {}, None)
    known = levels.carried(graphs[0])
    all_fields = with_defaults(fields, levels.declared_in(known)) if known else fields
    reader = Reader(graphs, all_fields, numbers)
    drafts = [draft for store in reader.mappings for draft in reader.read_store(store, exclude)]
    if all_fields is not fields:
        check_declarations(fields, (draft.key for draft in drafts))
    packed = assemble(type(graphs[0]), list(reader.mappings), len(graphs), drafts, reader.nodes, all_fields)
    return levels.with_levels(packed, known)


class Reader:
    """Reads fields out of `graphs`. A graph that lacks a type has an empty mapping for it."""

    def __init__(self, graphs: Sequence[Any], fields: Fields | None, numbers: Sequence[int] | None = None) -> None:
        self.graphs, self.fields = graphs, fields
        self.numbers = range(len(graphs)) if numbers is None else numbers
        classes = set(map(type, graphs))
        self.heterogeneous = isinstance(graphs[0], HeteroData)
        self.own_rules = any(map(rules.has_own_rules, classes))
        if any(issubclass(kind, HeteroData) != self.heterogeneous for kind in classes):
            other = next(at for at, graph in enumerate(graphs) if isinstance(graph, HeteroData) != self.heterogeneous)
            raise ValueError(f"Of graph {self.numbers[0]} and graph {self.numbers[other]}, only one is heterogeneous")
        if self.heterogeneous:
            by_graph = [pyg.mappings(graph) for graph in graphs]
            stores = dict.fromkeys(store for mappings in by_graph for store in mappings)
            order = sorted(stores, key=lambda store: isinstance(store, tuple))
            self.mappings = {store: [mappings.get(store, {}) for mappings in by_graph] for store in order}
        else:
            self.mappings = {None: pyg.only_mappings(graphs)}
        self._sizes: dict[Key, np.ndarray] = {}
        self.nodes: Lengths = {}
        for store in self.mappings:
            if isinstance(store, str) or not self.heterogeneous:
                self._count_nodes(store)

    def _storage(self, at: int, store: Store) -> Any:
        return pyg.stores(self.graphs[at]).get(store)

    def _count_nodes(self, store: Store) -> None:
        mappings = self.mappings[store]
        lead = next((at for at, mapping in enumerate(mappings) if mapping), 0)
        first, storage = mappings[lead], self._storage(lead, store)
        anchor = node_anchor(name for name, value in first.items() if isinstance(value, (Tensor, np.ndarray)))
        explicit = sum(["num_nodes" in mapping for mapping in mappings])
        if not (anchor or explicit) and declares_nodes(self.fields, [(store, name) for name in first]):
            return
        counts = None
        try:
            if explicit == len(mappings):
                counts = [int(mapping["num_nodes"]) for mapping in mappings]
            elif anchor and not explicit and self.graphs[lead].__cat_dim__(anchor, first[anchor], storage) == 0:
                counts = [mapping[anchor].shape[0] if mapping else 0 for mapping in mappings]
                self._sizes[store, anchor] = np.array(counts, np.int64)
        except (KeyError, AttributeError, IndexError, RuntimeError):
            pass  # uneven or nested: each is asked below, and reading the field then names the fault
        if counts is None:
            if first and not explicit and not storage.can_infer_num_nodes:
                return
            counts = [
                (self._storage(at, store).num_nodes or 0) if mapping else 0 for at, mapping in enumerate(mappings)
            ]
        sizes = self._sizes.get((store, anchor))
        sizes = self.nodes[store_set(store)] = np.array(counts, np.int64) if sizes is None else sizes
        if explicit and sizes.min() < 0:
            raise ValueError(f"num_nodes of graph {self.numbers[int(sizes.argmin())]} is {sizes.min()}")

    def read_store(self, store: Store, exclude: Collection[str]) -> list[Draft]:
        mappings = self.mappings[store]
        having: Sequence[int] = range(len(mappings))
        if store is not None and not all(mappings):
            having = [at for at in having if mappings[at]]
            mappings = [mappings[at] for at in having]
        names = dict.fromkeys(mappings[0] if mappings else ())
        if len(set(map(len, mappings))) > 1 or "num_nodes" in names or has_fills(self.fields):
            names = dict.fromkeys([name for mapping in mappings for name in mapping])
        drafts = []
        for name in names:
            key = (store, name)
            if name == "num_nodes":
                if name not in exclude and store_set(store) in self.nodes:
                    drafts.append(Draft(key, None, Role(kind=NODE_COUNT)))
            elif name not in exclude:
                drafts += self._read_present(key, mappings, having)
        return drafts

    def _read_present(self, key: Key, mappings: list[dict[str, Any]], having: Sequence[int]) -> list[Draft]:
        store, name = key
        try:
            values = list(map(itemgetter(name), mappings))
        except KeyError:
            lead = next(at for at, mapping in zip(having, mappings) if name in mapping)
            if fill_of(self.fields, key) is not None:
                present = [mapping[name] for mapping in mappings if name in mapping]
                # A value with no rows often has a careless shape and type.
                like = next((value for value in present if not isinstance(value, Tensor) or value.numel()), present[0])
                values = [
                    mapping[name] if name in mapping else self._filling(key, like, at)
                    for at, mapping in zip(having, mappings)
                ]
                return self.read(key, values, having)
            for at, mapping in zip(having, mappings):
                if name not in mapping and (store is None or self._has_members(at, store)):
                    raise missing_field(key, self.numbers[at], self.numbers[lead]) from None
            having = [at for at, mapping in zip(having, mappings) if name in mapping]
            values = [mapping[name] for mapping in mappings if name in mapping]
        return self.read(key, values, having)

    def _filling(self, key: Key, like: Any, at: int) -> Any:
        """The value for graph `at`, which lacks the field. Another graph has `like`."""
        field, kind = declared(self.fields, key), rules.type_of(like)
        assert field is not None
        if kind == "object":
            return field.fill
        if kind == "number":
            return rows_like(key, torch.from_numpy(np.array(like)), None, 1, field.fill).item()
        if kind not in ("tensor", "wrapped"):
            raise cannot_fill(key)
        like = like.as_tensor() if kind == "wrapped" else like
        level = level_set(field.level, key, tuple(self.mappings), self.heterogeneous)
        if level == GRAPH or not like.dim():
            return rows_like(key, like, None, 1, field.fill)
        return rows_like(key, like, field.dim % like.dim(), self._members(at, level), field.fill)

    def _members(self, at: int, level: SetKey) -> int:
        """The size of a set in graph `at`, from whichever of its fields tells."""
        if level in self.nodes:
            return int(self.nodes[level][at])
        for store, mappings in self.mappings.items():
            for name, value in sorted(mappings[at].items(), key=lambda item: item[0] != "edge_index"):
                key, field = (store, name), declared(self.fields, (store, name))
                if not isinstance(value, Tensor):
                    continue
                if field and level_set(field.level, key, tuple(self.mappings), self.heterogeneous) == level:
                    return rows_of(value, field.dim % max(value.dim(), 1))
                if not field and named_set(key, self.heterogeneous, [level]) == level:
                    return rows_of(value, (self._cat_dim(key, value, at) or 0) % max(value.dim(), 1))
        return 0

    def _has_members(self, at: int, store: Store) -> bool:
        if isinstance(store, tuple):
            return bool(self._storage(at, store).num_edges)
        return store_set(store) not in self.nodes or bool(self.nodes[store_set(store)][at])

    def read(self, key: Key, values: list[Any], having: Sequence[int]) -> list[Draft]:
        """The drafts for one field, whose `values` come from the graphs `having`."""
        kind = rules.type_of(values[0])
        if kind in ("mapping", "list"):
            return self._read_nested(key, values, having, kind)
        if kind == "object":
            return [Draft(key, self._per_graph(values, having), Role(kind=OBJECTS))]
        if kind == "exotic":
            return self._read_exotic(key, values, having)
        if kind == "number":
            return self._read_numbers(key, values, having)
        if not set(map(type, values)).issubset(rules.DENSE):
            self._expect(key, values, having, ("tensor", "wrapped"))
            return self._read_wrapped(key, values, having)
        return [self._read_tensors(key, values, having)]

    def _expect(self, key: Key, values: list[Any], having: Sequence[int], kinds: tuple[str, ...]) -> None:
        for at, value in zip(having, values):
            if rules.type_of(value) not in kinds:
                raise ValueError(
                    f"{field_name(key)} of graph {self.numbers[at]} is a {type(value).__name__} of another kind "
                    f"than the {type(values[0]).__name__} of graph {self.numbers[having[0]]}"
                )

    def _per_graph(self, values: list[Any], having: Sequence[int]) -> np.ndarray:
        if len(having) == len(self.graphs):
            return objects(values)
        column = np.full(len(self.graphs), None, object)
        column[having] = objects(values)
        return column

    def _spread(self, per_graph: Any, having: Sequence[int]) -> np.ndarray:
        """[len(having), ...] -> [B, ...], with 0 for the other graphs."""
        given = np.asarray(per_graph)
        if len(having) == len(self.graphs):
            return given
        whole = np.zeros((len(self.graphs), *given.shape[1:]), given.dtype)
        whole[having] = given
        return whole

    def _read_nested(self, key: Key, values: list[Any], having: Sequence[int], kind: str) -> list[Draft]:
        def entries(value: Any) -> Any:
            return set(value) if kind == "mapping" else len(value)

        for at, value in zip(having, values):
            if not isinstance(value, Mapping if kind == "mapping" else Sequence) or entries(value) != entries(
                values[0]
            ):
                raise ValueError(
                    f"{field_name(key)} of graph {self.numbers[at]} has other entries than that of graph "
                    f"{self.numbers[having[0]]}, which has {entries(values[0])}"
                )
        places = (
            [(name, name) for name in values[0]]
            if kind == "mapping"
            else [(Item(at), at) for at in range(len(values[0]))]
        )
        return [
            draft for step, at in places for draft in self.read((*key, step), [value[at] for value in values], having)
        ]

    def _read_exotic(self, key: Key, values: list[Any], having: Sequence[int]) -> list[Draft]:
        if len(having) < len(self.graphs):
            missing = min(set(range(len(self.graphs))) - set(having))
            raise rules.Unsupported(
                f"{field_name(key)} is missing in graph {self.numbers[missing]}, and is no dense tensor"
            )
        self._expect(key, values, having, ("exotic",))
        strided = isinstance(values[0], Tensor) and values[0].layout in (torch.strided, torch.jagged)
        incs = self._ask_increments(key, values, having) if strided else [0] * len(values)
        cat_dim = self._cat_dim(key, values[0], having[0])
        notes = objects([(cat_dim, inc) for inc in incs])
        return [Draft(key, objects(values), Role(kind=SPARSE)), Draft((*key, NOTES), notes, Role(kind=FIELD_NOTES))]

    def _read_numbers(self, key: Key, values: list[Any], having: Sequence[int]) -> list[Draft]:
        try:
            column = NUMBERS.read(key, values, 0, self.numbers)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            self._expect(key, values, having, ("number",))
            raise ValueError(f"{field_name(key)} does not fit a tensor: {error}") from error
        drafts = [self._with_targets(Draft(key, column, Role(kind=NUMBERS)), values, having)]
        if column.is_floating_point() and drafts[0].role.kind is NUMBERS:  # float32 has rounded them
            drafts.append(Draft((*key, NOTES), self._per_graph(values, having), Role(kind=FIELD_NOTES)))
        elif column.is_floating_point() and len(set(map(type, values))) > 1:
            refuse_rounding(key, list(map(torch.tensor, values)), column.dtype, [self.numbers[at] for at in having])
        return drafts

    def _read_wrapped(self, key: Key, values: list[Any], having: Sequence[int]) -> list[Draft]:
        plain = [value if type(value) in rules.DENSE else value.as_tensor() for value in values]
        drafts = [self._read_tensors(key, plain, having, values)]
        if len(set(map(type, values))) == 1 and len(having) == len(self.graphs):
            drafts.append(
                Draft((*key, NOTES), objects([wrapper_notes(value) for value in values]), Role(kind=FIELD_NOTES))
            )
        return drafts

    def _cat_dim(self, key: Key, value: Any, at: int) -> Any:
        return self.graphs[at].__cat_dim__(rule_name(key), value, self._storage(at, key[0]))

    def _read_tensors(
        self, key: Key, values: list[Tensor], having: Sequence[int], originals: list[Any] | None = None
    ) -> Draft:
        lead = values[0] if values[0].numel() else max(values, key=lambda value: (value.numel() > 0, value.dim()))
        field, numbers = declared(self.fields, key), self.numbers
        if len(having) < len(numbers):
            numbers = [numbers[at] for at in having]
        cat_dim = (
            self._cat_dim(key, lead, having[0]) if field is None else None if field.level == "graph" else field.dim
        )
        if cat_dim is None or not lead.dim():
            role, lengths = Role(kind=STACKED), None
        else:
            if not isinstance(cat_dim, int) or not -lead.dim() <= cat_dim < lead.dim():
                raise ValueError(f"{field_name(key)} has the shape {list(lead.shape)}, with no dimension {cat_dim}")
            role, lengths = Role(dim=cat_dim % lead.dim()), None if cat_dim else self._sizes.get(key)
            if lengths is None:
                lengths = self._spread(_rows(values, lead, role.dim), having)
        column = role.kind.read(key, values, role.dim, numbers)
        draft = self._with_targets(Draft(key, column, role, lengths), originals or values, having)
        if (draft.targets or (field and field.points_to)) and column.is_floating_point() and lengths is not None:
            filled = [value for value in values if value.numel()]  # an empty float tensor has no say in the type
            draft.values = concatenate(key, filled, role.dim) if filled else column.long()
        return draft

    def _with_targets(self, draft: Draft, values: list[Any], having: Sequence[int]) -> Draft:
        """`draft` with PyG's increments, unless it is declared."""
        if draft.lengths is None and len(having) < len(self.graphs):
            draft.lengths, draft.role = (
                self._spread(np.ones(len(having), np.int64), having),
                draft.role._replace(kind=ROWS),
            )
        if not declared(self.fields, draft.key):
            self.find_targets(draft, values, having)
        return draft

    def find_targets(self, draft: Draft, values: list[Any], having: Sequence[int]) -> None:
        incs = None
        if self.own_rules or rules.counts_batches(draft.key, draft.role):
            asked = self._ask_increments(draft.key, values, having)
            incs = self._spread([inc.tolist() if isinstance(inc, Tensor) else inc for inc in asked], having)
        rules.find_targets(draft, self.nodes, self.heterogeneous, incs)

    def _ask_increments(self, key: Key, values: list[Any], having: Sequence[int]) -> list[Any]:
        name = rule_name(key)
        no_largest = "batch" in name and not self.own_rules  # PyG's rule fails on an empty tensor
        return [
            0 if no_largest and not value.numel() else self.graphs[at].__inc__(name, value, self._storage(at, key[0]))
            for at, value in zip(having, values)
        ]


def _rows(values: list[Tensor], lead: Tensor, dim: int) -> np.ndarray:
    """The size of each along `dim`, provided that they can be concatenated. `numel` is faster than `shape`."""
    if lead.numel():
        return np.fromiter(map(Tensor.numel, values), np.int64, len(values)) // (lead.numel() // lead.shape[dim])
    return np.array([rows_of(value, dim) for value in values], np.int64)
