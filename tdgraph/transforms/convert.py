"""Apply a function of packed graphs to whatever holds graphs, and a function of one graph to packed graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from tdgraph.batch import GraphBatch
from tdgraph.batch.convert import read_any
from tdgraph.internals import pyg
from tdgraph.packed import memory, put
from tdgraph.packed.field import Fields, declarations
from tdgraph.packed.indices import check_indices, flatten
from tdgraph.packed.model import Packed
from tdgraph.pyg import levels
from tdgraph.pyg.chains import steps_of
from tdgraph.pyg.read_graphs import as_graph, read_graphs
from tdgraph.pyg.rules import type_of
from tdgraph.pyg.write import BatchWriter, to_graphs
from tdgraph.transforms.errors import numbered


def is_single_data(data: Any) -> bool:
    """As for PyG, a `Data` is one graph even if it has a field named `batch`."""
    return isinstance(data, BaseData) and not isinstance(data, Batch)


def on_graphs(data: Any, function: Callable[[Packed], Packed]) -> Any:
    """The same kind of object, with the graphs that `function` makes. A data set gives a `GraphBatch`."""
    if isinstance(data, GraphBatch):
        return data._like(function(data._current()))
    if is_single_data(data):
        return unpack_one(function(pack_one(data)), data)
    if isinstance(data, BaseData):
        return _on_pyg_batch(data, function)
    if type(data) in (list, tuple):
        if all(map(is_single_data, data)):
            return type(data)(to_graphs(function(_pack(data, None))))
        return type(data)(on_graphs(entry, function) for entry in data)
    packed, single = read_any(data, None)
    return GraphBatch._of(function(packed), single)


def record_for_put(transform: Any, given: Any, result: Any) -> Any:
    """`result`, once `put` knows that its new tensors, and values for the `graph_id` of `given`, may be reordered."""
    if isinstance(given, (BaseData, GraphBatch)) and (changes := put.row_changes(steps_of(transform))):
        before, after = _fields(given), _fields(result)
        ids = put.storages(fields.get((None, "graph_id")) for fields in (before, after))
        changes = changes.union(*(put.reordered.get(storage, ()) for storage in ids))
        for storage in ids | (put.storages(after.values()) - put.storages(before.values())):
            put.reordered[storage] = changes
    return result


def _fields(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, GraphBatch):
        return batch._current().columns
    if not isinstance(batch, BaseData):  # a step of a `Compose` may return anything
        return {}
    return {(store, name): value for store, fields in pyg.mappings(batch).items() for name, value in fields.items()}


def _pack(graphs: Any, fields: Fields | None) -> Packed:
    packed = read_graphs([as_graph(graph, at) for at, graph in enumerate(graphs)], fields)
    check_indices(packed, [key for key, role in packed.schema.roles.items() if role.is_bounded])
    return packed


def pack_one(data: Any, fields: Fields | None = None) -> Packed:
    packed = _pack([data], fields)
    return levels.with_levels(packed, levels.levels_in_storage(packed, data))


def unpack_one(packed: Packed, like: Any) -> Any:
    """Its one graph, with the class and the private attributes of `like`."""
    (graph,) = to_graphs(packed)
    result = pyg.build(type(like), like, pyg.mappings(graph))
    if (known := levels.carried(graph)) or levels.carried(like):
        result.__dict__[levels.ATTRIBUTE] = known
    return result


def _is_of_the_batch(value: Any) -> bool:
    """Whether it has no part for each graph, as a flag that a `collate_fn` added."""
    if isinstance(value, Tensor):
        return not value.dim()
    return type_of(value) in ("number", "object") and not isinstance(value, (list, tuple, np.ndarray))


def _on_pyg_batch(batch: Any, function: Callable[[Packed], Packed]) -> Any:
    batch = copy.copy(batch)
    stores = pyg.mappings(batch)
    names = [name for name, value in stores[None].items() if name != "num_nodes" and _is_of_the_batch(value)]
    shared = {name: stores[None].pop(name) for name in names}
    follow = [name for store in stores.values() for name in store if {f"{name}_batch", f"{name}_ptr"} <= store.keys()]
    packed = function(read_any(batch, None)[0].with_unseen(()))
    result = BatchWriter(packed.schema, follow)(flatten(packed))
    pyg.mappings(result)[None].update(shared)
    return result


def on_each_graph(packed: Packed, transform: Callable[[Any], Any]) -> Packed:
    """The plain path. It works on a copy, since `transform` may write in place."""
    results = []
    for at, graph in enumerate(to_graphs(memory.clone(packed))):
        with numbered([at]):
            results.append(transform(graph))
        if isinstance(results[-1], (tuple, list)):
            raise TypeError(f"{transform!r} runs on each graph of this batch, so it must return one graph")
    return read_any(results, declarations(packed.schema))[0].with_infos(packed.schema.infos) if results else packed
