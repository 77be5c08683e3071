"""Adopt the storage of an `InMemoryDataset`, which is already packed with graph-local indices."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.separate import separate

from tdgraph.internals import pyg
from tdgraph.internals.torch import is_raw, version
from tdgraph.packed.field import Fields, declared
from tdgraph.packed.keys import NODE, Item, Key, Store, field_name, rule_name, store_set
from tdgraph.packed.kinds import NODE_COUNT, OBJECTS, STACKED, objects
from tdgraph.packed.model import Role
from tdgraph.packed.roles import Draft, Lengths, node_anchor
from tdgraph.pyg import rules
from tdgraph.pyg.assemble import assemble, declares_nodes
from tdgraph.pyg.read_graphs import Reader, read_graphs


def leaves(key: Key, value: Any, *books: Any) -> Iterator[tuple[Any, ...]]:
    """Walk a collated value beside its slices, and perhaps its increments: (key, value, *books) for each leaf."""
    if isinstance(value, Mapping) and value:
        for name, entry in value.items():
            yield from leaves(
                (*key, name), entry, *(book.get(name) if isinstance(book, Mapping) else None for book in books)
            )
    elif isinstance(value, (list, tuple)) and isinstance(books[0], list) and len(books[0]) == len(value):
        for at, entry in enumerate(value):
            yield from leaves((*key, Item(at)), entry, *(book and book[at] for book in books))
    else:
        yield key, value, *books


class Storage:
    """A data set's storage as it is now. `packed` has all its graphs, and shares its dense tensors.

    A few things can be learnt only from separate graphs: the increments of a class with its own rules, and
    values that are no plain tensors or objects. `is_current` says whether that work still holds.
    """

    def __init__(self, dataset: Any, fields: Fields | None, exclude: Collection[str]) -> None:
        self._data, self._slices, self._count = pyg.storage(dataset), dataset.slices, dataset.len()
        self._fields, self._state, lists = fields, *_state(dataset)
        self._lists = list(map(objects, lists))
        self._heterogeneous = isinstance(self._data, HeteroData)
        if self._count == 1:
            self.packed = read_graphs([self._data], fields, exclude)
            return
        self._nodes: Lengths = {}
        stores, found = pyg.stores(self._data), {}
        for store, storage in stores.items():
            found[store] = [
                draft
                for name, slices in self._store_slices(store).items()
                if name in storage and name not in stores and name != "num_nodes"
                for key, value, cuts in leaves((store, name), storage[name], slices)
                for draft in self._read(key, value, cuts, storage)
            ]
            if isinstance(store, str) or not self._heterogeneous:
                self._count_nodes(store, storage, found[store])
        drafts = [draft for store_drafts in found.values() for draft in store_drafts if draft.key[1] not in exclude]
        self.packed = assemble(type(self._data), list(stores), self._count, drafts, self._nodes, fields)

    def is_current(self, dataset: Any, chosen: range | np.ndarray) -> bool:
        """Whether it still holds for the graphs `chosen`. The Python values of the others are not looked at."""
        (objects_now, numbers_now), lists = _state(dataset)
        objects_then, numbers_then = self._state
        if numbers_now != numbers_then or not all(map(operator.is_, objects_now, objects_then)):
            return False
        if len(chosen) >= self._count:
            return all(all(map(operator.is_, now, then)) for now, then in zip(lists, self._lists))
        numbers = np.asarray(chosen, np.int64)
        return all(
            all(map(operator.is_, map(now.__getitem__, numbers.tolist()), then[numbers]))
            for now, then in zip(lists, self._lists)
        )

    def has_copies(self) -> bool:
        """Whether a tensor was copied, and so would miss a write that torch does not count, as one through NumPy."""
        pointers = {
            value.untyped_storage().data_ptr()
            for value in self._state[0]
            if isinstance(value, Tensor) and is_raw(value)
        }
        return not all(
            is_raw(tensor) and tensor.untyped_storage().data_ptr() in pointers
            for tensor in self.packed.tensors().values()
        )

    def _store_slices(self, store: Store) -> Mapping[Any, Any]:
        return self._slices if store is None else self._slices.get(store, {})

    @functools.cached_property
    def _reader(self) -> Reader:
        slices = {**{store: {} for store in pyg.stores(self._data) if store is not None}, **self._slices}
        graphs = [separate(type(self._data), self._data, at, slices, decrement=False) for at in range(self._count)]
        return Reader(graphs, self._fields)

    def _separate_values(self, key: Key) -> list[Any]:
        values: list[Any] = self._reader.mappings[key[0]]
        for step in key[1:]:
            values = [value[step.position if isinstance(step, Item) else step] for value in values]
        return values

    def _read(self, key: Key, value: Any, slices: Any, storage: Any) -> list[Draft]:
        if rules.type_of(value) == "tensor":
            return [self._read_tensor(key, value, slices, storage)]
        if isinstance(value, (list, tuple, np.ndarray)):
            if len(value) < self._count:
                raise ValueError(
                    f"{field_name(key)} has {len(value)} values, but the data set has {self._count} graphs"
                )
            if rules.type_of(value[0]) == "object":
                return [Draft(key, objects(value[: self._count]), Role(kind=OBJECTS))]
        return self._reader.read(key, self._separate_values(key), range(self._count))

    def _read_tensor(self, key: Key, value: Tensor, slices: Tensor, storage: Any) -> Draft:
        cat_dim = self._data.__cat_dim__(rule_name(key), value, storage)
        dim = (cat_dim or 0) % max(value.dim(), 1)
        offsets = np.asarray(slices.cpu() if isinstance(slices, Tensor) else slices, np.int64)[: self._count + 1]
        lengths, rows = np.diff(offsets), value.shape[dim] if value.dim() else 0
        wrong = (lengths < 0) | (offsets[:-1] < 0) | (offsets[1:] > rows)
        if wrong.any() or len(lengths) < self._count:
            graph = int(wrong.argmax()) if wrong.any() else len(lengths)
            raise ValueError(f"The data set's slices of {field_name(key)} do not fit its {rows} rows at graph {graph}")
        if offsets[-1] - offsets[0] < rows:
            value = value.narrow(dim, int(offsets[0]), int(offsets[-1] - offsets[0]))
        stacked = cat_dim is None and (lengths == 1).all()
        draft = Draft(key, value, Role(kind=STACKED)) if stacked else Draft(key, value, Role(dim=dim), lengths)
        if declared(self._fields, key):
            return draft
        if rules.has_own_rules(pyg.graph_class(self._data)):
            self._reader.find_targets(draft, self._separate_values(key), range(self._count))
        else:
            rules.find_targets(draft, self._nodes, self._heterogeneous, None)
        return draft

    def _count_nodes(self, store: Store, storage: Any, drafts: list[Draft]) -> None:
        counts, by_name = pyg.node_counts(storage), {draft.key[1]: draft for draft in drafts if len(draft.key) == 2}
        anchor = node_anchor(by_name)
        sizes: np.ndarray | None
        if "num_nodes" in storage and "num_nodes" in self._store_slices(store):  # as older data sets have it
            counts = np.asarray(storage["num_nodes"]).reshape(-1).tolist()
        if counts is not None:
            sizes = np.array(counts[: self._count], np.int64)
            if len(sizes) < self._count or sizes.min() < 0:
                raise ValueError(f"The data set's num_nodes do not fit its {self._count} graphs")
            drafts.append(Draft((store, "num_nodes"), None, Role(kind=NODE_COUNT)))
        elif anchor and by_name[anchor].lengths is not None:
            sizes = by_name[anchor].lengths
        elif declares_nodes(self._fields, [draft.key for draft in drafts]):
            return
        elif anchor or "adj" in by_name or "adj_t" in by_name:
            sizes = self._reader.nodes.get(store_set(store))
        elif store is None and (index := by_name.get("edge_index") or by_name.get("face")):
            warnings.warn(
                f"The number of nodes is taken from the largest value of {index.key[1]!r}, as PyG does, which "
                f"misses isolated nodes. Set 'num_nodes' on each graph.",
                stacklevel=2,
            )
            sizes = rules.largest_plus_one(index.values, index.role.dim, index.lengths)
        else:
            return
        if sizes is not None:
            self._nodes[NODE if store is None else store_set(store)] = sizes


def _state(dataset: Any) -> tuple[tuple[list[Any], list[Any]], list[Any]]:
    """The storage's parts, to compare by identity, with its sizes and versions; and its lists of one value a graph."""
    data, count = pyg.storage(dataset), dataset.len()
    things, numbers, lists = [data], [count], []
    inspected = rules.has_own_rules(pyg.graph_class(data))  # its `__inc__` may look into any value

    def visit(value: Any) -> None:
        if isinstance(value, Mapping):
            numbers.append(list(value))
            for entry in value.values():
                visit(entry)
        elif isinstance(value, (list, tuple)):
            numbers.append(len(value))
            if len(value) >= count > 1 and _is_plain(value[0], inspected):
                lists.append(value)
            else:
                for entry in value:
                    visit(entry)
        else:
            things.append(value)
            if isinstance(value, Tensor):
                numbers.append((version(value), value.shape, is_raw(value) and value.data_ptr()))
            elif isinstance(value, np.ndarray):
                numbers.append(object())  # a write to it leaves no trace

    for value in (pyg.mappings(data), dataset.slices, *map(pyg.node_counts, data.stores)):
        visit(value)
    return (things, [*numbers, len(lists)]), lists


def _is_plain(value: Any, inspected: bool) -> bool:
    """Whether it is packed as the object that it is, so that a write into it needs no notice."""
    if isinstance(value, list):
        return not inspected and (not value or _is_plain(value[0], inspected))
    return not isinstance(value, (Tensor, Mapping))
