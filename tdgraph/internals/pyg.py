"""What tdgraph needs of PyG's private names."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.collate import _collate
from torch_geometric.data.separate import _separate
from torch_geometric.data.storage import EdgeStorage, NodeStorage

GRAPH_CLASSES = (Data, HeteroData)  # those whose storages the functions here know
Mappings = dict[Any, dict[str, Any]]  # the fields of each store


def stores(data: Any) -> dict[Any, Any]:
    """The storages of a graph by their keys: None, then node types, then edge types."""
    return {store._key: store for store in data.stores}


def mappings(data: Any) -> Mappings:
    return {store._key: store._mapping for store in data.stores}


def only_mappings(graphs: Sequence[Any]) -> list[dict[str, Any]]:
    """The fields of each homogeneous graph."""
    return list(map(operator.attrgetter("_store._mapping"), graphs))


def node_counts(store: Any) -> list[int] | None:
    """The `num_nodes` of each graph that was collated into `store`, if they had one."""
    return store.__dict__.get("_num_nodes")


def storage(dataset: Any) -> Any:
    """The collated graphs of an `InMemoryDataset`. Its public `data` warns, and drops its cache."""
    return dataset.__dict__.get("_data")


def bookkeeping(batch: Any) -> tuple[int | None, dict[Any, Any], dict[Any, Any]]:
    """The number of graphs, the slices and the increments that `Batch.from_data_list` recorded, if it did."""
    private = batch.stores[0].__dict__
    return private.get("_num_graphs"), private.get("_slice_dict", {}), private.get("_inc_dict", {})


def graph_class(data: Any) -> type:
    """The class of a graph, or of the graphs in a `Batch`."""
    return type(data).__bases__[-1] if isinstance(data, Batch) else type(data)


@functools.lru_cache(maxsize=256)
def template(data_class: type) -> Any:
    """An empty `Batch` of `data_class`. Making one inspects a signature and defines a class, so it is kept."""
    return Batch(_base_cls=data_class)


def _store(kind: type, private: dict[str, Any], parent: Any, mapping: dict[str, Any]) -> Any:
    store: Any = object.__new__(kind)
    store.__dict__.update(private, _mapping=mapping, _parent=parent)
    return store


def build(kind: type, model: Any, fields: Mappings) -> Any:
    """A graph or batch of class `kind` that takes over `fields`, and is otherwise a copy of `model`."""
    data: Any = object.__new__(kind)
    attributes, parent = data.__dict__, weakref.ref(data)
    attributes.update(model.__dict__)
    slot = "_store" if "_store" in attributes else "_global_store"
    attributes[slot] = _store(type(attributes[slot]), attributes[slot].__dict__, parent, fields[None])
    if slot == "_global_store":
        nodes, edges = attributes["_node_store_dict"], attributes["_edge_store_dict"] = {}, {}
        for key, mapping in fields.items():
            if isinstance(key, tuple):
                edges[key] = _store(EdgeStorage, {"_key": key}, parent, mapping)
            elif key is not None:
                nodes[key] = _store(NodeStorage, {"_key": key}, parent, mapping)
    return data


def build_batch(
    data_class: type, fields: Mappings, count: int, slices: Mappings, incs: Mappings, counts: dict[Any, list[int]]
) -> Any:
    """A `Batch` as `Batch.from_data_list` leaves it."""
    model = template(data_class)
    batch = build(type(model), model, fields)
    if "_store" in batch.__dict__:
        root, slice_dict, inc_dict = batch._store, slices[None], incs[None]
    else:
        root = batch._global_store
        slice_dict, inc_dict = ({**by_store.pop(None), **by_store} for by_store in (slices, incs))
    root.__dict__.update(_num_graphs=count, _slice_dict=slice_dict, _inc_dict=inc_dict)
    if counts:
        for key, store in stores(batch).items():
            if key in counts:
                store._num_nodes = counts[key]
    return batch


def collate_values(name: str, values: Sequence[Any], cat_dim: Any, incs: Sequence[Any]) -> tuple[Any, Any, Any]:
    """PyG's own collation of one field: the value, its slices and its increments."""
    graphs = [SimpleNamespace(__cat_dim__=lambda *_: cat_dim, __inc__=lambda *_, inc=inc: inc) for inc in incs]
    return _collate(name, values, graphs, [None] * len(values), True)


def separate_value(name: str, value: Any, at: int, slices: Any, incs: Any, batch: Any, store: Any) -> Any:
    """One graph's share of a collated `value`. With `incs`, it is shifted back."""
    return _separate(name, value, at, slices, incs, batch, store, isinstance(batch, Batch))


def stand_in_storage(key: Any) -> Any:
    """An empty storage for a type, to ask `__cat_dim__` with."""
    return EdgeStorage(_key=key) if isinstance(key, tuple) else NodeStorage(_key=key)


def has_message_hooks(layer: Any) -> bool:
    """Whether anything watches the steps of a `MessagePassing`, which a fused layer would skip."""
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or layer.aggr_module._forward_pre_hooks
        or layer.aggr_module._forward_hooks
    )


def set_attention_weights(layer: Any, weights: Any) -> None:
    """`TransformerConv.forward` reads them back after `propagate`."""
    layer._alpha = weights


def keep_own_propagate(cls: Any) -> None:
    """PyG generates these for each class that does not define them, and swaps `propagate` around an explanation."""
    cls.propagate = cls._orig_propagate = cls._jinja_propagate = cls.propagate
    cls.edge_updater = cls.edge_updater


def set_indices(dataset: Any, indices: Any) -> None:
    """Choose which of its stored graphs a `Dataset` has."""
    dataset._indices = indices


def count_classes(dataset: Any, labels: Any) -> int:
    return dataset._infer_num_classes(labels)
