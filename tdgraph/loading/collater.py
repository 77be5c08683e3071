"""Pack separate samples, and make the user's batch of a `PackedBatch`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater as PygCollater
from torch_geometric.transforms import Compose
from torch_geometric.typing import TensorFrame

from tdgraph.batch import GraphBatch
from tdgraph.batch.convert import read_any
from tdgraph.internals import pyg
from tdgraph.loading import ids
from tdgraph.loading.fills import Filler
from tdgraph.loading.packed_batch import PackedBatch
from tdgraph.loading.transformed import Group, Untransformed
from tdgraph.ops.segments import send
from tdgraph.packed.field import Fields, has_fills
from tdgraph.packed.indices import check_indices, named_indices, shift_all
from tdgraph.packed.keys import Store
from tdgraph.packed.model import Flat, Packed, Schema
from tdgraph.packed.pad import Padding, pad
from tdgraph.packed.select import narrow
from tdgraph.pyg.levels import Levels, learn
from tdgraph.pyg.read import is_one_graph
from tdgraph.pyg.read_graphs import as_graph, read_graphs
from tdgraph.pyg.rules import Unsupported
from tdgraph.pyg.write import BatchWriter, numbered_stores, warn_unknown
from tdgraph.transforms.base import run_steps
from tdgraph.transforms.convert import on_graphs
from tdgraph.transforms.errors import numbered


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on each value within dicts, lists and tuples."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        mapped.update({name: map_leaves(function, entry) for name, entry in value.items()})
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, entry) for entry in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_leaves(function, entry) for entry in value))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def _is_same(one: Schema, other: Schema) -> bool:
    return one is other or (one == other and list(one.roles) == list(other.roles))


class Collater:
    """The loader's `collate_fn`: `pack` in a worker, then `deliver` in the main process.

    Attributes:
        has_device: batches go to a device, so transforms wait for that move.
        has_steps: `deliver` will be given transforms, so padding and shifting wait for those.
        with_ids: the loader's argument.
        levels: what earlier batches of separate graphs have shown, for one whose own sizes do not tell.
        filler: only if a field has a `fill`.
    """

    has_device = has_steps = with_ids = False
    filler: Filler | None = None

    def __init__(
        self,
        follow: Collection[str],
        exclude: Collection[str],
        flat: bool,
        fields: Fields | None,
        padding: Padding | None,
    ) -> None:
        self.follow, self.exclude, self.flat, self.fields, self.padding = follow, exclude, flat, fields, padding
        self.levels: Levels = {}
        self._by_pyg = PygCollater(None, list(follow), list(exclude))
        self._writer: BatchWriter | None = None
        self._followed: set[str] | None = set()  # the names seen in the first batch; then None
        self.set_dataset(None)

    def set_dataset(self, dataset: Any) -> None:
        """Say where the samples come from, and forget the shapes of the earlier ones."""
        if self.fields and has_fills(self.fields):
            self.filler = Filler(self.fields, dataset)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.deliver(self.pack(samples), None)

    def numbered(self, packed: Packed) -> list[Store] | None:
        """See `PackedBatch`. Padding gives every node type a mask, from which PyG can tell its size."""
        if not self.flat:
            return None
        if self.padding is not None:
            return [store for level, store in packed.segments if level == "node"]
        return numbered_stores(packed.schema, self.exclude, packed.segments)

    def pack(self, samples: Sequence[Any], numbers: Sequence[int] | None = None) -> Any:
        """What PyG's collate gives, with a `PackedBatch` in place of each `Batch`."""
        if isinstance(samples, GraphBatch):
            samples = [samples]
        first = samples[0]
        if isinstance(first, (GraphBatch, BaseData)) or self._stands_for_graph(first):
            return self._pack_graphs(list(samples), numbers)
        if isinstance(first, Mapping):
            return {name: self.pack([sample[name] for sample in samples], numbers) for name in first}
        if isinstance(first, Sequence) and not isinstance(first, str):
            parts = [self.pack(part, numbers) for part in zip(*samples)]
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        return self._by_pyg(samples)

    def _stands_for_graph(self, sample: Any) -> bool:
        if not isinstance(sample, Mapping):
            return is_one_graph(sample) and not isinstance(sample, TensorFrame)
        return not self.flat and not any(isinstance(value, (BaseData, GraphBatch)) for value in sample.values())

    def _pack_graphs(self, graphs: list[Any], numbers: Sequence[int] | None) -> Any:
        kinds = set(map(type, graphs))
        as_pyg = self.flat and not self.fields and self.padding is None
        unusual = any(issubclass(kind, Batch) or not issubclass(kind, pyg.GRAPH_CLASSES) for kind in kinds)
        if unusual and as_pyg and all(issubclass(kind, BaseData) for kind in kinds):
            return self._by_pyg(graphs)
        if any(issubclass(kind, (Batch, GraphBatch)) for kind in kinds):
            packed = read_any(graphs, self.fields)[0].with_unseen(()).with_infos(())
            packed = packed.updated(without=[key for key in packed.schema.roles if key[1] in self.exclude])
        else:
            if unusual:
                graphs = [as_graph(graph, numbers[at] if numbers else at) for at, graph in enumerate(graphs)]
            try:
                packed = read_graphs(graphs, self.fields, self.exclude, numbers)
            except Unsupported:
                if as_pyg:
                    return self._by_pyg(graphs)
                raise
            check_indices(packed, numbers=numbers)
            packed = learn(packed, self.levels)
        if self.filler is not None:
            packed = self.filler(packed)
        if self.has_steps:
            whole = range(len(packed))
            given = numbers if numbers is not None and len(numbers) == len(packed) else whole
            return Untransformed([Group(PackedBatch(packed, None), (), whole)], given)
        return self._complete(packed)

    def transform(self, batch: Untransformed) -> Untransformed | PackedBatch:
        """Run its transforms here, unless they must wait for the main process."""
        return batch if self.has_device or self.has_steps else self._transformed(batch, None, ())

    def _transformed(self, batch: Untransformed, device: torch.device | None, steps: Sequence[Any]) -> PackedBatch:
        packed = batch.transform(device, self.fields, self.exclude)
        if self.filler is not None:
            packed = self.filler(packed)
        if steps:
            with numbered(batch.numbers):
                packed = run_steps(packed, steps).with_unseen(())
        unchecked = named_indices(packed)
        if unchecked and self.flat and packed.device.type == "cpu":
            check_indices(packed, unchecked, numbers=batch.numbers)
        done = self._complete(packed)
        return done if batch.ids is None else ids.with_graph_ids(done, batch.ids, self.padding is not None)

    def transform_finished(self, steps: Sequence[Any], batch: Any) -> Any:
        """`steps` on the real graphs of a finished batch, which is then padded anew. Any other value stays."""
        if not isinstance(batch, (BaseData, GraphBatch)):
            return batch
        if isinstance(batch, BaseData) and not (
            isinstance(batch, Batch) and any("batch" in store or "ptr" in store for store in batch.stores)
        ):
            return Compose(steps)(batch)  # one graph, or a dense batch

        def run(packed: Packed) -> Packed:
            if self.padding is None or (None, "graph_mask") not in packed.columns:
                return run_steps(packed, steps)
            real = narrow(packed, 0, int(packed.columns[None, "graph_mask"].sum()))
            result = run_steps(real.updated(without=self.padding.masks(real)), steps)
            padded = pad(self.padding.with_earlier_levels(result), self.padding)
            if self.with_ids and ids.KEY in padded.columns:
                padded.columns[ids.KEY][len(result) :] = ids.PADDING
            return padded

        return on_graphs(batch, run)

    def _complete(self, packed: Packed) -> PackedBatch:
        stores = self.numbered(packed)
        if self.padding is not None:
            packed = pad(self.padding.with_earlier_levels(packed), self.padding)
        return PackedBatch(shift_all(packed) if self.flat else packed, stores)

    def deliver(self, fetched: Any, device: torch.device | None, steps: Sequence[Any] = ()) -> Any:
        """The batch, on `device`, from the result of `pack`. The transforms `steps` run before it is padded."""
        if isinstance(fetched, PackedBatch) and not steps:
            result = self._open(fetched, device)
        else:
            result = map_leaves(lambda value: self._open_with(value, device, steps), fetched)
        if self._followed:
            warn_unknown([name for name in self.follow if name not in self.exclude], self._followed)
            self._followed = None
        return result

    def _open_with(self, value: Any, device: torch.device | None, steps: Sequence[Any]) -> Any:
        if isinstance(value, Untransformed):
            done = self._transformed(value, device, steps)
            return self._open(done.pin_memory() if value.is_pinned else done, None)
        return self.transform_finished(steps, self._open(value, device)) if steps else self._open(value, device)

    def _open(self, value: Any, device: torch.device | None) -> Any:
        if not isinstance(value, PackedBatch):
            if device is None or not hasattr(value, "to"):
                return value
            return send(value, device) if isinstance(value, torch.Tensor) else value.to(device)
        packed = value.open(device)
        if self._followed is not None:
            self._followed.update(key[1] for key in packed.schema.roles)
        if value.numbered is None:
            return GraphBatch._of(packed)
        writer = self._writer
        if writer is None or writer.numbered != value.numbered or not _is_same(writer.schema, packed.schema):
            writer = self._writer = BatchWriter(packed.schema, self.follow, (), value.numbered)
        batch = writer(Flat(packed))
        return batch.pin_memory() if value.is_pinned and self.follow else batch
