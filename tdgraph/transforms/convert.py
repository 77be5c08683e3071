"""Apply a function of packed graphs to whatever holds graphs, and a function of one graph to packed graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data.data import BaseData

from tdgraph.batch import GraphBatch
from tdgraph.batch.convert import read_any
from tdgraph.internals import pyg
from tdgraph.packed import memory
from tdgraph.packed.field import declarations
from tdgraph.packed.indices import flatten
from tdgraph.packed.model import Packed
from tdgraph.pyg.read import is_one_graph
from tdgraph.pyg.rules import type_of
from tdgraph.pyg.write import BatchWriter, to_graphs
from tdgraph.transforms.errors import numbered

SMALL_MATRIX = 9  # one graph's field with more rows than this is not suspected of being a fixed matrix


def is_single_data(data: Any) -> bool:
    return isinstance(data, BaseData) and is_one_graph(data)


def on_graphs(data: Any, function: Callable[[Packed], Packed]) -> Any:
    """The same kind of object, with the graphs that `function` makes. A data set gives a `GraphBatch`."""
    if isinstance(data, GraphBatch):
        return data._like(function(data._current()))
    if is_single_data(data):
        (graph,) = to_graphs(function(_read_one(data)))
        return pyg.build(type(data), data, pyg.mappings(graph))
    if isinstance(data, BaseData):
        return _on_pyg_batch(data, function)
    if type(data) in (list, tuple):
        if all(map(is_single_data, data)):
            return type(data)(to_graphs(function(read_any(data, None)[0])))
        return type(data)(on_graphs(each, function) for each in data)
    packed, single = read_any(data, None)
    return GraphBatch._of(function(packed), single)


def _read_one(data: Any) -> Packed:
    packed = read_any(data, None)[0]
    guessed = {key: role for key, role in packed.schema.roles.items() if role.guessed}
    return packed.updated(
        {key: role._replace(varies=packed.segments[role.set].total > SMALL_MATRIX) for key, role in guessed.items()}
    )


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
    return read_any(results, declarations(packed.schema))[0] if results else packed
