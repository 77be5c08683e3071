"""Tell what kind of source of graphs something is, and pack it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.data.data import BaseData

from tdgraph.internals import pyg
from tdgraph.packed import memory
from tdgraph.packed.field import Fields, as_field, check_declarations, declared
from tdgraph.packed.indices import check_indices
from tdgraph.packed.keys import GRAPH, NODE
from tdgraph.packed.kinds import FIELD_NOTES, NODE_COUNT
from tdgraph.packed.model import Packed, Role
from tdgraph.packed.roles import Draft
from tdgraph.packed.select import positions, select, wrapped
from tdgraph.pyg import levels
from tdgraph.pyg.assemble import assemble
from tdgraph.pyg.chains import split_chain
from tdgraph.pyg.read_batch import checked_lengths, read_batch
from tdgraph.pyg.read_graphs import as_graph, read_graphs, refuse_chemistry
from tdgraph.pyg.read_storage import Storage
from tdgraph.pyg.snapshot import snapshot

_COLLECTIONS = (Dataset, list, tuple)


def overrides(thing: Any, base: type, *names: str) -> str:
    """The first of the methods `names` that `thing` does not take from `base`, or ""."""
    for name in names:
        if name in getattr(thing, "__dict__", ()) or getattr(type(thing), name, None) is not getattr(base, name, None):
            return name
    return ""


def why_not_packed(dataset: Any, transformed: bool = False) -> str:
    """Why the graphs of `dataset` must be fetched one by one, or "" if its storage says what they are.

    Args:
        transformed: the caller will run a transform that takes whole batches.
    """
    kind = type(dataset).__name__
    if not isinstance(dataset, InMemoryDataset):
        return f"a {kind} is no InMemoryDataset"
    if dataset.transform is not None and (not transformed or split_chain(dataset.transform)[0]):
        return "the data set's transform runs on every access"
    if name := overrides(dataset, InMemoryDataset, "get", "__getitem__", "__getitems__"):
        return f"{kind} has a {name}() of its own"
    data = pyg.storage(dataset)
    if not isinstance(data, pyg.GRAPH_CLASSES) or not dataset.len():
        return f"{kind} stores no Data or HeteroData"
    return ""


def is_one_graph(source: Any) -> bool:
    if isinstance(source, BaseData):
        return not _holds_several(source)
    return isinstance(source, Mapping) or (hasattr(source, "to_dict") and not isinstance(source, _COLLECTIONS))


def _holds_several(data: Any) -> bool:
    return isinstance(data, Batch) or any(isinstance(store.get("batch"), Tensor) for store in data.stores)


def as_pyg(source: Any) -> Any:
    """A mapping, or an object with `to_dict()`, as a PyG object. With a `batch` vector, that holds several graphs."""
    return as_graph(source, 0) if is_one_graph(source) else source


def is_packed(source: Any) -> bool:
    """Whether `source` can be read without visiting its graphs."""
    return isinstance(source, BaseData) or not why_not_packed(source)


def samples(source: Any) -> Iterator[Any]:
    """The items of a data set or of an iterable, each with the values that it had when it was fetched."""
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        return (_snapshot_sample(source[at]) for at in range(len(source)))  # type: ignore[arg-type]
    refuse_chemistry(source, "The source")
    if isinstance(source, (str, Tensor)) or not isinstance(source, Iterable):
        raise TypeError(
            f"Expected Data, HeteroData, a Batch, a data set or a sequence of graphs, not {type(source).__name__}"
        )
    return iter(source) if type(source) in (list, tuple) else map(_snapshot_sample, source)


def _snapshot_sample(sample: Any) -> Any:
    is_record = is_one_graph(sample) and snapshot.dispatch(type(sample)) is snapshot.dispatch(object)
    return snapshot(sample.to_dict() if is_record else sample)


def read(source: Any, fields: Fields | None = None) -> Packed:
    """One graph, something that `is_packed`, or a list of graphs; with the indices checked."""
    if is_one_graph(source):
        packed = read_graphs([as_graph(source, 0)], fields)
    elif isinstance(source, BaseData):
        packed = read_batch(source, fields)
    elif isinstance(source, list):
        packed = read_graphs([as_graph(sample, number) for number, sample in enumerate(source)], fields)
    else:
        packed, chosen = Storage(source, fields, ()).packed, source.indices()
        if not (isinstance(chosen, range) and chosen == range(len(packed))):
            packed = select(packed, wrapped(positions(chosen), len(packed)))
    check_indices(packed)
    return packed


def only_nodes(ptr: Tensor, device: torch.device, counted: bool) -> Packed:
    """Graphs with these nodes and no fields. If `counted`, they get a `num_nodes`."""
    lengths = checked_lengths(ptr)
    drafts = [Draft((None, "num_nodes"), None, Role(kind=NODE_COUNT))] * counted
    return memory.to(assemble(Data, [None], len(lengths), drafts, {NODE: lengths}, None), device, None)


def redeclare(packed: Packed, fields: Fields | None) -> Packed:
    """`packed` with these roles declared. Each graph keeps its own values."""
    check_declarations(fields, packed.schema.roles)
    roles = packed.schema.roles
    wanted = {
        key: field for key in packed.columns if (field := declared(fields, key)) and roles[key].kind is not FIELD_NOTES
    }
    if all(roles[key].declared and as_field(key, roles[key]) == field for key, field in wanted.items()):
        return packed
    drafts = [
        Draft(
            key,
            packed.columns.get(key),
            role._replace(points_to=()),
            packed.lengths(role.set) if role.kind.is_ragged else None,
        )
        for key, role in roles.items()
    ]
    for draft, role in zip(drafts, roles.values()):
        draft.role = draft.role._replace(set=role.set if role.declared else GRAPH, guessed=False, alternatives=())
        draft.targets = tuple(
            key if key[0] == "node" or role.declared else packed.lengths(key) for key in role.points_to
        )
    nodes = {key: packed.lengths(key) for key in packed.segments if key[0] == "node"}
    result = assemble(packed.schema.data_class, packed.schema.stores, len(packed), drafts, nodes, fields)
    check_indices(result)
    result = levels.with_levels(result, levels.levels_of(packed.schema))
    return result.with_unseen(packed.schema.unseen).with_infos(packed.schema.infos)
